"""One answer on its way: what restricts its next token, and what is recorded of it."""

import time
from dataclasses import replace
from typing import TYPE_CHECKING

from prefixq_engine.errors import PromptError
from prefixq_engine.numerics import Numerics
from prefixq_engine.request import Completion, Failure, Request, TokenLogprobs
from prefixq_engine.sampling.penalties import Penalties
from prefixq_engine.sampling.sampler import Sampler
from prefixq_engine.scheduling.sequence import Sequence
from prefixq_engine.text.answer_text import AnswerText, FinishReason
from prefixq_engine.text.tokenizers.tokenizer import Tokenizer

if TYPE_CHECKING:  # It needs llguidance, which a bare GPU host may lack.
    from prefixq_engine.text.grammars.constraint import Constraints


class Answer:
    def __init__(
        self, request: Request, index: int, sequence: Sequence, tokenizer: Tokenizer, constraints: "Constraints | None"
    ) -> None:
        """`index` says which of the request's `n` answers it is. `constraints` are needed for a grammar."""
        self.request = request
        self.index = index
        self.sequence = sequence
        self.parent: Answer | None = None
        """The request's first answer, if this is another."""
        self._tokenizer = tokenizer
        self._constraints = constraints
        sampling = request.sampling
        self.sampler = Sampler(sampling if sampling.seed is None else replace(sampling, seed=sampling.seed + index))
        self.penalties = Penalties(sampling, request.prompt)
        self._text = AnswerText(tokenizer, request.max_tokens, request.stop, request.ignore_eos, request.thinking)
        self.constraint = constraints.start(request.grammar, self._text) if constraints and request.grammar else None
        self._logprobs: list[TokenLogprobs] = []
        self._prompt_logprobs: list[TokenLogprobs] = []
        self.started_at = 0.0
        """When it was first in a step, by `time.monotonic`. 0 until then."""
        self._first_token_at = 0.0

    @property
    def unused_rows(self) -> int:
        """The rows that were computed for it and serve nothing: redone, or launched before its end was known."""
        usage = self.sequence.usage
        return usage.recomputed + max(0, usage.decoded - max(0, len(self._text.tokens) - 1))

    def start(self) -> None:
        """Call for each step that it is in."""
        self.started_at = self.started_at or time.monotonic()

    def forks(self) -> list["Answer"]:
        """Makes the request's other answers, if this is its first and has no token yet. Its prompt must be computed."""
        if self.index > 0 or self._text.tokens:
            return []
        forks = []
        for index in range(1, self.request.n):
            sequence = self.sequence.fork(self.request.keys[index])
            fork = Answer(self.request, index, sequence, self._tokenizer, self._constraints)
            fork.parent = self
            fork.started_at = self.started_at
            fork._prompt_logprobs = self._prompt_logprobs
            forks.append(fork)
        return forks

    def add_prompt_logprobs(self, logprobs: list[TokenLogprobs]) -> None:
        """Takes those of the prompt's next tokens."""
        self._prompt_logprobs += logprobs
        self.sequence.note_scored(len(self._prompt_logprobs))

    def take_back_draw(self) -> None:
        """Call if the token that was being chosen is lost, so that a seeded answer stays the same."""
        self.sampler.rewind(len(self._text.tokens))

    def append(self, token: int, logprobs: TokenLogprobs | None) -> FinishReason | None:
        """Returns why the answer ends with this token, if it does. Raises PromptError if the grammar cannot go on."""
        self._first_token_at = self._first_token_at or time.monotonic()
        if self.request.max_tokens == 0:
            return "length"
        if logprobs:
            self._logprobs.append(TokenLogprobs(logprobs.chosen, logprobs.top[: self.request.logprobs]))
        self.penalties.count(token)
        reason = self._text.append(token)
        self.sequence.append(token)
        if self.constraint and self.constraint.advance():
            return "stop"
        return reason

    def completion(self, reason: FinishReason, numerics: Numerics) -> Completion:
        usage = self.sequence.usage
        return Completion(
            key=self.sequence.key,
            request_key=self.request.key,
            index=self.index,
            tokens=self._text.tokens,
            text=self._text.text,
            reasoning=self._text.reasoning,
            reasoning_tokens=self._text.reasoning_tokens,
            finish_reason=reason,
            logprobs=self._logprobs,
            prompt_logprobs=self._prompt_logprobs,
            numerics=numerics.name(inexact=self.sequence.inexact),
            cached_tokens=usage.cached,
            restored_tokens=min(usage.cached, usage.restored),
            missed=usage.missed,
            started_at=self.started_at,
            first_token_at=self._first_token_at,
        )

    def failure(self, error: PromptError) -> Failure:
        return Failure(self.sequence.key, str(error), error.code, request_key=self.request.key, index=self.index)
