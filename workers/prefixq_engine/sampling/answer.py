"""One answer on its way: what restricts its next token, and what is recorded of it."""

import time
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from prefixq_engine.errors import PromptError
from prefixq_engine.numerics import Numerics
from prefixq_engine.request import Completion, Failure, Request, TokenLogprobs
from prefixq_engine.sampling.penalties import Penalties
from prefixq_engine.sampling.pooling import Embedding, PooledRows
from prefixq_engine.sampling.sampler import Sampler
from prefixq_engine.sampling.weighing import Weighing
from prefixq_engine.scheduling.sequence import Sequence
from prefixq_engine.text.answer_text import FinishReason
from prefixq_engine.text.answers.kinds import start_answer
from prefixq_engine.text.grammars.choices import Branch, ChoiceMatcher, ChoiceWeights
from prefixq_engine.text.tokenizers.tokenizer import Tokenizer

if TYPE_CHECKING:  # It needs llguidance, which a bare GPU host may lack.
    from prefixq_engine.text.grammars.constraint import Constraint, Constraints


class Answer:
    def __init__(
        self, request: Request, index: int, sequence: Sequence, tokenizer: Tokenizer, constraints: "Constraints | None"
    ) -> None:
        """`index` says which of the request's `n` answers it is. `constraints` are needed if it `is_constrained`."""
        self.request = request
        self.index = index
        self.sequence = sequence
        self.parent: Answer | None = None
        """The request's first answer, if this is another."""
        self.owner = self
        """The answer whose choices it weighs, if this is only a probe."""
        self._tokenizer = tokenizer
        self._constraints = constraints
        sampling = request.sampling
        self.sampler = Sampler(sampling if sampling.seed is None else replace(sampling, seed=sampling.seed + index))
        self.penalties = Penalties(sampling, request.prompt)
        self._text = start_answer(
            tokenizer,
            request.max_tokens,
            request.stop,
            request.ignore_eos,
            request.thinking,
            is_constrained=request.is_constrained,
        )
        self._choice = ChoiceMatcher(Branch(request.choices)) if request.choices else None
        self.constraint = self._start_constraint(constraints) if constraints else None
        self._weighing: Weighing | None = None
        if self._choice and request.weigh_choices and (index == 0 or request.thinking):
            weights = ChoiceWeights(self._choice.branch, tokenizer.end_tokens, by_mean=request.weigh_by_mean)
            self._weighing = Weighing(weights)
        self._logprobs: list[TokenLogprobs] = []
        self._scored_prompt = sequence.scored
        self._embedding: Embedding | None = None
        if request.pooling:
            self._embedding = Embedding(request.pooling, len(request.prompt), request.dimensions)
        self._finish_reason: FinishReason = "length"
        self.started_at = 0.0
        """When it was first in a step, by `time.monotonic`. 0 until then."""
        self._first_token_at = 0.0

    @property
    def key(self) -> int:
        """The caller's name for it, or for its owner."""
        return self.request.key + self.index

    @property
    def unused_rows(self) -> int:
        """The rows that were computed for it and serve nothing: redone, or launched before its end was known."""
        usage = self.sequence.usage
        return usage.recomputed + max(0, usage.decoded - max(0, len(self._text.tokens) - 1))

    @property
    def used_rows(self) -> int:
        """The other rows that were computed for it and its probes. Ask once it has ended."""
        probed = self._weighing.computed_tokens if self._weighing else 0
        return self.sequence.usage.prefilled + max(0, len(self._text.tokens) - 1) + probed

    @property
    def needs_all_logits(self) -> bool:
        """Whether it takes logprobs from its next row. Those depend on the tokens that are not allowed, too."""
        return self.request.logprobs is not None or bool(self.candidates())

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
            fork._scored_prompt = self._scored_prompt
            forks.append(fork)
        return forks

    def take_back_draw(self) -> None:
        """Call if the token that was being chosen is lost, so that a seeded answer stays the same."""
        self.sampler.rewind(len(self._text.tokens))

    def append(self, token: int, logprobs: TokenLogprobs | None, candidate_logprobs: list[float]) -> bool:
        """Returns whether the answer ends with this token. Raises PromptError if the grammar cannot go on."""
        self._first_token_at = self._first_token_at or time.monotonic()
        if self._weighing and (branch := self._weighed_branch()):
            self._weighing.note_row(len(self.sequence.tokens), branch, candidate_logprobs)
        if self.request.max_tokens == 0:
            return self._end("length")
        if logprobs:
            self._logprobs.append(TokenLogprobs(logprobs.chosen, logprobs.top[: self.request.logprobs]))
        self.penalties.count(token)
        reason = self._text.append(token)
        self.sequence.append(token)
        if self.constraint and self.constraint.advance():
            reason = "stop"
        return reason is not None and self._end(reason)

    def pool(self, rows: PooledRows) -> bool:
        """Returns whether its embedding is complete with these rows. Raises PromptError if they are not numbers."""
        assert self._embedding is not None
        self._first_token_at = time.monotonic()
        return self._embedding.add(rows)

    def completion(self, numerics: Numerics) -> Completion:
        """Call when it has ended, and `is_probing` no more."""
        usage = self.sequence.usage
        weighing = self._weighing
        return Completion(
            key=self.key,
            request_key=self.request.key,
            index=self.index,
            tokens=self._text.tokens,
            text=self._text.text,
            reasoning=self._text.reasoning,
            reasoning_tokens=self._text.reasoning_tokens,
            finish_reason=self._finish_reason,
            logprobs=self._logprobs,
            prompt_logprobs=self._scored_prompt.logprobs() if self._scored_prompt else [],
            choice_logprobs=weighing.weights.logprobs() if weighing else [],
            choice_tokens=weighing.weights.tokens if weighing else 0,
            computed_choice_tokens=weighing.computed_tokens if weighing else 0,
            embedding=self._embedding.vector() if self._embedding else (),
            numerics=numerics.name(inexact=self.sequence.inexact),
            cached_tokens=usage.cached,
            restored_tokens=min(usage.cached, usage.restored),
            missed=usage.missed,
            started_at=self.started_at,
            first_token_at=self._first_token_at,
        )

    def failure(self, error: PromptError) -> Failure:
        return Failure(self.key, str(error), error.code, request_key=self.request.key, index=self.index)

    # Weighing its choices.

    def candidates(self) -> list[int]:
        """The tokens whose logprobs `append` needs of the next row."""
        if self._weighing and (branch := self._weighed_branch()):
            return self._weighing.weights.candidates(branch)
        return []

    @property
    def may_be_probed_here(self) -> bool:
        """Whether its choice may begin with the next token, and probes would then go on from the present state."""
        if self._weighing is None or not self._weighing.deepest:
            return False
        branch = self._weighed_branch()
        return branch is not None and branch.depth == 0

    @property
    def is_probing(self) -> bool:
        """Whether it has ended, and waits for probes."""
        return self._weighing is not None and self._weighing.is_probing

    def new_probes(self, keys: Iterator[int]) -> list["Answer"]:
        """Makes those that can start now. Each is an answer that ends with its first row, and weighs that."""
        weighing = self._weighing
        if weighing is None or weighing.start is None:
            return []
        probes = []
        for branch in weighing.take_branches():
            sequence = self.sequence.probe(next(keys), weighing.start, branch.tokens)
            request = Request(self.request.key, sequence.tokens, max_tokens=0)
            probe = Answer(request, self.index, sequence, self._tokenizer, None)
            probe.owner = self
            probe._choice = ChoiceMatcher(branch)
            probe._weighing = weighing
            probes.append(probe)
        return probes

    def _weighed_branch(self) -> Branch | None:
        """Where it stands among its choices, unless it is thinking."""
        is_thinking = self.constraint is not None and not self.constraint.has_reached_answer
        return None if is_thinking or self._choice is None else self._choice.branch

    def _end(self, reason: FinishReason) -> bool:
        self._finish_reason = reason
        if self._weighing is None:
            return True
        if self.owner is not self:
            self._weighing.note_probed(self.sequence.usage.prefilled)
        elif self._reaches_every_parting(self._weighing):
            self._weighing.begin_probing()
        else:
            self._weighing = None
        return True

    def _reaches_every_parting(self, weighing: Weighing) -> bool:
        """Whether it has begun a choice, and `max_tokens` would have let it tell any choice from the others."""
        if self.request.max_tokens == 0:
            return True
        branch = self._weighed_branch()
        if weighing.start is None or branch is None or branch.depth == 0:
            return False
        return weighing.start + weighing.deepest <= self.sequence.most_slots

    def _start_constraint(self, constraints: "Constraints") -> "Constraint":
        if self._choice:
            return constraints.follow(self._choice, self._text, self.request.grammar)
        return constraints.start(self.request.grammar or "", self._text)
