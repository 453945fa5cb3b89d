"""The answers that an engine has yet to finish, and their way from a step's logits to their ends."""

import secrets
from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from prefixq_engine.errors import PromptError
from prefixq_engine.request import Completion, Failure, Request, TokenLogprobs
from prefixq_engine.sampling.answer import Answer
from prefixq_engine.sampling.logprobs import RowLogprobs
from prefixq_engine.sampling.sampler import SamplingBackend
from prefixq_engine.scheduling.scheduler import Scheduler
from prefixq_engine.scheduling.sequence import Sequence
from prefixq_engine.text.chat.messages import MessageStarts
from prefixq_engine.text.tokenizers.tokenizer import Tokenizer
from prefixq_engine.tokens import as_tokens

if TYPE_CHECKING:
    from prefixq_engine.text.grammars.constraint import Constraints

NOT_NUMBERS = "The model's logits are not numbers. Its file may be damaged."


class OpenAnswers:
    """Keeps the scheduler in step: it has a sequence for exactly the answers that are here."""

    def __init__(self, tokenizer: Tokenizer, backend: SamplingBackend, scheduler: Scheduler, most_rows: int) -> None:
        """`most_rows` bounds the logits that are copied at once for a request's further answers."""
        self._tokenizer = tokenizer
        self._backend = backend
        self._scheduler = scheduler
        self._most_rows = most_rows
        self._message_starts = MessageStarts(tokenizer)
        self._suppressed = backend.upload(np.array(tokenizer.suppressed, np.int64))
        self.by_key: dict[int, Answer] = {}
        self.discarded_tokens = 0
        """Computed tokens that no completion accounts for: redone after a preemption, or cancelled."""

    @cached_property
    def constraints(self) -> "Constraints":
        from prefixq_engine.text.grammars.constraint import Constraints  # Needs llguidance, which a host may lack.

        return Constraints(self._tokenizer)

    def add(self, requests: Iterable[Request]) -> list[Sequence]:
        """Opens each request's first answer, and returns their sequences. Raises PromptError for a bad grammar."""
        answers = [self._first_answer(request) for request in requests]
        self.by_key |= {answer.sequence.key: answer for answer in answers}
        sequences = [answer.sequence for answer in answers]
        self._scheduler.add(sequences)
        return sequences

    def cancel(self, keys: Iterable[int]) -> None:
        """Ignores keys that are not open."""
        for key in self.by_key.keys() & keys:
            usage = self.by_key[key].sequence.usage
            self.discarded_tokens += usage.prefilled + usage.decoded
            self._remove(key)

    def discard(self, request: Request, completion: Completion) -> None:
        """Counts a finished answer's tokens as computed in vain."""
        prefilled = len(request.prompt) - completion.cached_tokens
        self.discarded_tokens += prefilled + max(0, len(completion.tokens) - 1)

    def sample(self, keys: list[int], logits: Tensor) -> list[Completion | Failure]:
        """Gives each of these answers a token from its row of `logits`, and returns those that end.

        A request with several answers forks here, and they all draw their first token from its row.
        """
        answers = [self.by_key[key] for key in keys]
        forks: list[Answer] = []
        fork_rows: list[int] = []
        for row, answer in enumerate(answers):
            if own_forks := answer.forks():
                self._scheduler.running[answer.sequence].snapshot()
                forks += own_forks
                fork_rows += [row] * len(own_forks)
        self.by_key |= {fork.sequence.key: fork for fork in forks}

        ended = self._advance(answers, logits) if answers else []
        for first in range(0, len(forks), self._most_rows):
            some = slice(first, first + self._most_rows)
            ended += self._advance(forks[some], logits[fork_rows[some]])
        self._scheduler.add_forks([fork.sequence for fork in forks if fork.sequence.key in self.by_key])
        return ended

    def _first_answer(self, request: Request) -> Answer:
        salt = request.salt if request.shares_prefixes else None
        if salt is None and request.n > 1:  # Its answers find their prompt in a tree that nobody else can name.
            salt = f"\0{secrets.token_hex(16)}"
        sequence = Sequence(
            key=request.key,
            prompt=request.prompt,
            max_tokens=max(1, request.max_tokens),
            priority=request.priority,
            salt=salt,
            message_starts=self._message_starts(request.prompt),
            scored_alternatives=(request.logprobs or 0) if request.score_prompt else None,
        )
        return Answer(request, 0, sequence, self._tokenizer, self.constraints if request.grammar else None)

    def _advance(self, answers: list[Answer], logits: Tensor) -> list[Completion | Failure]:
        changed, errors = self._changed_logits(answers, logits)
        tokens = self._backend.choose(changed, [answer.sampler for answer in answers])
        logprobs = self._logprobs(answers, logits, tokens)
        ended: list[Completion | Failure] = []
        for row, (answer, token) in enumerate(zip(answers, tokens, strict=True)):
            if row in errors or token is None:
                ended.append(self._fail(answer, errors.get(row) or PromptError(NOT_NUMBERS, "model_error")))
            elif outcome := self._append(answer, token, logprobs.get(row)):
                ended.append(outcome)
        return ended

    def _changed_logits(self, answers: list[Answer], logits: Tensor) -> tuple[Tensor, dict[int, PromptError]]:
        """The logits to choose from, and by row the grammars that cannot go on. `logits` stay as they are."""
        if len(self._suppressed) == 0 and not any(answer.changes_logits for answer in answers):
            return logits, {}
        changed = logits.index_fill(1, self._suppressed, -torch.inf)
        errors = {}
        for row, answer in enumerate(answers):
            try:
                answer.change_logits_(changed[row])
            except PromptError as error:
                errors[row] = error
        return changed, errors

    def _logprobs(self, answers: list[Answer], logits: Tensor, tokens: list[int | None]) -> dict[int, TokenLogprobs]:
        """By row, for the answers that report them."""
        rows = [row for row, answer in enumerate(answers) if answer.request.logprobs is not None]
        if not rows:
            return {}
        chosen = as_tokens(tokens[row] or 0 for row in rows)
        alternatives = max(answers[row].request.logprobs or 0 for row in rows)
        found = RowLogprobs.of(self._backend, logits[rows], chosen, alternatives).read()
        return dict(zip(rows, found, strict=True))

    def _append(self, answer: Answer, token: int, logprobs: TokenLogprobs | None) -> Completion | Failure | None:
        try:
            reason = answer.append(token, logprobs)
        except PromptError as error:
            return self._fail(answer, error)
        if reason is None:
            return None
        self._remove(answer.sequence.key)
        return answer.completion(reason, self._backend.numerics)

    def _fail(self, answer: Answer, error: PromptError) -> Failure:
        self.cancel([answer.sequence.key])
        return answer.failure(error)

    def _remove(self, key: int) -> None:
        sequence = self.by_key.pop(key).sequence
        self._scheduler.remove(sequence)
        self.discarded_tokens += sequence.usage.recomputed
