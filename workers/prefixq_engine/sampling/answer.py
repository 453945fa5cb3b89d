"""One answer on its way: what shapes its next token, and what is recorded of it."""

import time
from collections import Counter
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from prefixq_engine.numerics import Numerics
from prefixq_engine.request import Completion, Request, TokenLogprobs
from prefixq_engine.sampling.sampler import Sampler
from prefixq_engine.scheduling.sequence import Sequence
from prefixq_engine.text.answer_text import AnswerText, FinishReason
from prefixq_engine.text.tokenizers.tokenizer import Tokenizer

if TYPE_CHECKING:
    from prefixq_engine.text.grammars.constraint import Constraints


class Generation:
    def __init__(
        self, request: Request, sequence: Sequence, tokenizer: Tokenizer, constraints: "Constraints | None"
    ) -> None:
        self.request, self.sequence = request, sequence
        sampling, index = request.sampling, sequence.key - request.key
        self.index = index
        self.sampler = Sampler(sampling if sampling.seed is None else replace(sampling, seed=sampling.seed + index))
        self.answer = AnswerText(tokenizer, request.max_tokens, request.stop, request.ignore_eos, request.thinking)
        self._constraint = constraints.start(request.grammar, self.answer) if constraints and request.grammar else None
        self._counts: Counter[int] = Counter()
        self._penalised = bool(sampling.presence_penalty or sampling.frequency_penalty)
        self._seen = np.unique(request.prompt) if sampling.repetition_penalty != 1 else None
        self.shapes_logits = bool(self._constraint or sampling.logit_bias or self._penalised or self._seen is not None)
        self.logprobs: list[TokenLogprobs] = []
        self.prompt_logprobs: list[TokenLogprobs] = []
        self.started_at = self.first_token_at = 0.0

    def shape_(self, logits: Tensor) -> None:
        """Apply bias, penalties and grammar in place. Raises PromptError if the grammar cannot go on."""
        sampling, device = self.request.sampling, logits.device

        def add(amounts: dict[int, float]) -> None:
            tokens = torch.tensor(list(amounts), dtype=torch.long, device=device)
            logits[tokens] += torch.tensor(list(amounts.values()), dtype=logits.dtype, device=device)

        if sampling.logit_bias:
            add(dict(sampling.logit_bias))
        if self._seen is not None:
            seen, penalty = torch.from_numpy(self._seen).to(device, torch.long), sampling.repetition_penalty
            logits[seen] = torch.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
        if self._penalised:
            add(
                {
                    token: -sampling.presence_penalty - sampling.frequency_penalty * n
                    for token, n in self._counts.items()
                }
            )
        if self._constraint:
            allowed = self._constraint.allowed()[: len(logits)]
            logits[: len(allowed)].masked_fill_(torch.from_numpy(~allowed).to(device), -torch.inf)
            logits[len(allowed) :] = -torch.inf

    def append(self, token: int) -> FinishReason | None:
        """Raises PromptError if the grammar cannot go on."""
        self.first_token_at = self.first_token_at or time.monotonic()
        if not self.request.max_tokens:
            return "length"
        if self._seen is not None and token not in self._counts:
            self._seen = np.union1d(self._seen, np.int32(token))
        self._counts[token] += 1
        reason = self.answer.append(token)
        return "stop" if self._constraint and self._constraint.advance() else reason

    def completion(self, reason: FinishReason, numerics: Numerics) -> Completion:
        sequence, answer = self.sequence, self.answer
        cached = sequence.prompt_length - sequence.prefilled
        return Completion(
            sequence.key,
            answer.tokens,
            answer.text,
            reason,
            self.logprobs[: len(answer.tokens)],
            cached,
            min(cached, sequence.restored),
            sequence.missed,
            self.started_at,
            self.first_token_at,
            answer.reasoning,
            answer.reasoning_tokens,
            self.prompt_logprobs,
            self.request.key,
            self.index,
            numerics.name(inexact=sequence.inexact),
        )
