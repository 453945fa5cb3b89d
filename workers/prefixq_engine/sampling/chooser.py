"""From a step's logits to its tokens, on the device. The host reads them when it next needs them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from prefixq_engine.errors import PromptError
from prefixq_engine.request import TokenLogprobs
from prefixq_engine.sampling.answer import Answer
from prefixq_engine.sampling.logit_rules import LogitRules, RowMasks
from prefixq_engine.sampling.logprobs import RowLogprobs
from prefixq_engine.sampling.sampler import SamplingBackend
from prefixq_engine.text.tokenizers.tokenizer import Tokenizer

if TYPE_CHECKING:
    from prefixq_engine.text.grammars.constraint import Constraints

NOT_NUMBERS = "The model's logits are not numbers. Its file may be damaged."

NextToken = tuple[int, TokenLogprobs | None, list[float]] | PromptError
"""An answer's token, its logprobs and those of its `candidates`, or why it cannot go on."""


@dataclass(frozen=True)
class Choice:
    """The next token of each of some answers, which the device may still be choosing."""

    answers: list[Answer]
    tokens: Tensor
    """On the device. Negative where the logits are not numbers."""
    read: Callable[[], list[NextToken]]
    """Call only when the device has done all that was asked of it up to this choice."""


@dataclass(frozen=True)
class Masks:
    """What the constraints of some answers allow next."""

    rows: list[int]
    """Those of the answers that have a constraint."""
    bits: NDArray[np.uint8] | None
    """A line for each of `rows`, if there are any."""
    errors: dict[int, PromptError]
    """By row, the grammars that cannot go on."""

    def of_needed_logits(self, answers: list[Answer]) -> RowMasks:
        """The masks of those rows in which only the allowed tokens' logits are read."""
        if self.bits is None:
            return {}
        lines = zip(self.rows, self.bits, strict=True)
        return {row: line for row, line in lines if not answers[row].needs_all_logits}


class Chooser:
    def __init__(self, tokenizer: Tokenizer, backend: SamplingBackend) -> None:
        self._tokenizer = tokenizer
        self._backend = backend
        self._rules = LogitRules(backend, len(tokenizer), list(tokenizer.suppressed))

    @cached_property
    def constraints(self) -> "Constraints":
        from prefixq_engine.text.grammars.constraint import Constraints  # Needs llguidance, which a host may lack.

        return Constraints(self._tokenizer, torch.get_num_threads())

    def masks(self, answers: list[Answer]) -> Masks:
        """Give them to `choose` before asking for the next."""
        constraints = {row: answer.constraint for row, answer in enumerate(answers) if answer.constraint}
        bits = None
        if constraints:
            bits = self._backend.upload_buffer((len(constraints), self.constraints.mask_bytes), np.uint8)
            self.constraints.fill_masks(list(constraints.values()), bits)
        errors = {row: error for row, constraint in constraints.items() if (error := constraint.error())}
        return Masks(list(constraints), bits, errors)

    def choose(self, answers: list[Answer], logits: Tensor, masks: Masks) -> Choice:
        """Takes a row of `logits` for each answer, and their `masks`. It does not wait for the device."""
        penalties = {row: table for row, answer in enumerate(answers) if (table := answer.penalties.table) is not None}
        changed = self._rules.apply(logits, penalties, masks.rows, masks.bits)
        errors = masks.errors  # `read` must not keep the masks' buffer.
        tokens = self._backend.choose(changed, [answer.sampler for answer in answers])
        on_host = self._backend.download(tokens)
        read_logprobs = self._logprobs(answers, logits, tokens)
        read_candidates = self._candidate_logprobs(answers, logits)

        def read() -> list[NextToken]:
            logprobs = read_logprobs()
            candidates = read_candidates()
            chosen = on_host.tolist()
            broken = [row for row, token in enumerate(chosen) if token < 0]
            broken += [row for row, values in candidates.items() if not all(map(math.isfinite, values))]
            failed = dict.fromkeys(broken, PromptError(NOT_NUMBERS, "model_error")) | errors
            return [
                failed.get(row) or (token, logprobs.get(row), candidates.get(row, []))
                for row, token in enumerate(chosen)
            ]

        return Choice(answers, tokens, read)

    def _logprobs(
        self, answers: list[Answer], logits: Tensor, tokens: Tensor
    ) -> Callable[[], dict[int, TokenLogprobs]]:
        """Starts computing those of the answers that report them. Returns the way to read them, by row."""
        rows = [row for row, answer in enumerate(answers) if answer.request.logprobs is not None]
        if not rows:
            return dict
        indices = self._backend.upload(np.array(rows))
        chosen = tokens.index_select(0, indices).clamp_(min=0)
        alternatives = max(answers[row].request.logprobs or 0 for row in rows)
        found = RowLogprobs.of(self._backend, logits.index_select(0, indices), chosen, alternatives)
        return lambda: dict(zip(rows, found.read(), strict=True))

    def _candidate_logprobs(self, answers: list[Answer], logits: Tensor) -> Callable[[], dict[int, list[float]]]:
        """Starts fetching those of the answers that weigh their choices. Returns the way to read them, by row."""
        by_row = {row: tokens for row, answer in enumerate(answers) if (tokens := answer.candidates())}
        if not by_row:
            return dict
        logprobs = self._backend.log_softmax(logits.index_select(0, self._backend.upload(np.array(list(by_row)))))
        places = [row * logits.shape[1] + token for row, tokens in enumerate(by_row.values()) for token in tokens]
        fetched = self._backend.download(logprobs.reshape(-1).index_select(0, self._backend.upload(np.array(places))))

        def read() -> dict[int, list[float]]:
            values = iter(fetched.tolist())
            return {row: list(islice(values, len(tokens))) for row, tokens in by_row.items()}

        return read
