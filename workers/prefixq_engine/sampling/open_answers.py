"""The answers that an engine has yet to finish, and their way from a step's logits to their ends."""

import secrets
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import count

import numpy as np
from torch import Tensor

from prefixq_engine.errors import PromptError
from prefixq_engine.request import Completion, Failure, Request
from prefixq_engine.sampling.answer import Answer
from prefixq_engine.sampling.chooser import Choice, Chooser, NextToken
from prefixq_engine.sampling.logit_rules import RowMasks
from prefixq_engine.sampling.logprobs import PromptLogprobs
from prefixq_engine.sampling.pooling import PooledRows
from prefixq_engine.sampling.sampler import SamplingBackend
from prefixq_engine.scheduling.scheduler import Scheduler
from prefixq_engine.scheduling.sequence import Sequence
from prefixq_engine.text.chat.messages import MessageStarts
from prefixq_engine.text.tokenizers.tokenizer import Tokenizer

FIRST_PROBE_KEY = 1 << 80
"""Far beyond any key of a caller's."""

DeferredLogits = Callable[[RowMasks], Tensor]
"""Computes a step's logits. In a row that has a mask, only those of the allowed tokens mean anything."""


@dataclass(frozen=True)
class StepOutput:
    """A step's results, as tensors that the device may still be computing."""

    answers: list[Answer]
    """Those that sample."""
    logits: Tensor | DeferredLogits
    """A row for each of `answers`."""
    prompt_logprobs: list[PromptLogprobs]
    pooled: list[tuple[Answer, PooledRows]]


@dataclass(frozen=True)
class SampledStep:
    """What a step adds to the answers, on its way from the device."""

    choice: Choice | None
    """None if no answer samples."""
    forks: list[Choice]
    """The first tokens of requests' further answers."""
    prompt_logprobs: list[PromptLogprobs]
    pooled: list[tuple[Answer, PooledRows]]
    wait: Callable[[], None]


class OpenAnswers:
    """Keeps the scheduler in step: it has a sequence for exactly the answers that are here."""

    def __init__(self, tokenizer: Tokenizer, backend: SamplingBackend, scheduler: Scheduler, most_rows: int) -> None:
        """`most_rows` bounds the logits that are copied at once for a request's further answers."""
        self._tokenizer = tokenizer
        self._backend = backend
        self._scheduler = scheduler
        self._most_rows = most_rows
        self._message_starts = MessageStarts(tokenizer)
        self._chooser = Chooser(tokenizer, backend)
        self.by_key: dict[int, Answer] = {}
        """By the key of its sequence. An answer that has ended and still weighs its choices is here as its probes."""
        self._probe_keys = count(FIRST_PROBE_KEY)
        self.discarded_tokens = 0
        """Computed tokens that no completion accounts for: redone, cancelled, or launched behind an answer's end."""

    def check(self, grammar: str) -> None:
        """Raises PromptError if the grammar cannot be enforced."""
        self._chooser.constraints.check(grammar)

    def add(self, requests: Iterable[Request]) -> list[Sequence]:
        """Opens each request's first answer, and returns their sequences. Raises PromptError for a bad grammar."""
        answers = [self._first_answer(request) for request in requests]
        self.by_key |= {answer.sequence.key: answer for answer in answers}
        sequences = [answer.sequence for answer in answers]
        self._scheduler.add(sequences)
        return sequences

    def cancel(self, keys: Iterable[int]) -> None:
        """Ignores keys that are not open."""
        keys = set(keys)
        cancelled = [answer for answer in self.by_key.values() if answer.key in keys]
        for answer in cancelled:
            usage = self._remove(answer).usage
            self.discarded_tokens += usage.prefilled + usage.decoded + usage.recomputed
        for owner in {answer.owner for answer in cancelled if answer.owner is not answer}:
            self.discarded_tokens += owner.used_rows

    def discard(self, request: Request, completion: Completion) -> None:
        """Counts a finished answer's tokens as computed in vain."""
        prefilled = len(request.prompt) - completion.cached_tokens + completion.computed_choice_tokens
        self.discarded_tokens += prefilled + max(0, len(completion.tokens) - 1)

    def sample(self, output: StepOutput) -> SampledStep:
        """Starts choosing the step's tokens. Call it after the step before is finished, and before the next is planned.

        A request with several answers forks here, and they all draw their first token from its row.
        """
        forks: list[Answer] = []
        fork_rows: list[int] = []
        for row, answer in enumerate(output.answers):
            own_forks = answer.forks() if answer.request.n > 1 else []
            if (own_forks or answer.may_be_probed_here) and self._is_open(answer):
                self._scheduler.running[answer.sequence].keep_state(answer.sequence.tokens)
                forks += own_forks
                fork_rows += [row] * len(own_forks)

        if not output.answers:
            return SampledStep(None, [], output.prompt_logprobs, output.pooled, self._backend.mark())

        masks = self._chooser.masks(output.answers)
        logits = output.logits
        if not isinstance(logits, Tensor):
            logits = logits(masks.of_needed_logits(output.answers))
        choice = self._chooser.choose(output.answers, logits, masks)
        fork_choices = []  # A fork has the constraint of its parent, and so needs no other logits.
        for first in range(0, len(forks), self._most_rows):
            some = slice(first, first + self._most_rows)
            own_logits = logits.index_select(0, self._backend.upload(np.array(fork_rows[some])))
            fork_choices.append(self._chooser.choose(forks[some], own_logits, self._chooser.masks(forks[some])))
        return SampledStep(choice, fork_choices, output.prompt_logprobs, output.pooled, self._backend.mark())

    def finish(self, step: SampledStep) -> list[Completion | Failure]:
        """Gives the answers their tokens, and returns those that end. The step's `wait` must have returned.

        Answers that have ended or were cancelled since the step's launch are passed over.
        """
        for logprobs in step.prompt_logprobs:
            logprobs.deliver()
        forks = [fork for choice in step.forks for fork in choice.answers if fork.parent and self._is_open(fork.parent)]
        self.by_key |= {fork.sequence.key: fork for fork in forks}

        ended = list(self._finish_embeddings(step.pooled))
        probes = []
        for choice in filter(None, [step.choice, *step.forks]):
            for answer, token in zip(choice.answers, choice.read(), strict=True):
                try:
                    if not (self._is_open(answer) and self._append(answer, token)):
                        continue
                except PromptError as error:
                    self.cancel([answer.key])
                    ended.append(answer.failure(error))
                    continue
                if answer.owner.is_probing:
                    probes += self._open_probes(answer.owner)
                else:
                    ended.append(answer.owner.completion(self._backend.numerics))
        if forks or probes:
            self._scheduler.add_forks([each.sequence for each in [*forks, *probes] if self._is_open(each)])
        return ended

    def _finish_embeddings(self, pooled: list[tuple[Answer, PooledRows]]) -> Iterator[Completion | Failure]:
        for answer, rows in pooled:
            try:
                if self._is_open(answer) and answer.pool(rows):
                    self._remove(answer)
                    self.discarded_tokens += answer.unused_rows
                    yield answer.completion(self._backend.numerics)
            except PromptError as error:
                self.cancel([answer.key])
                yield answer.failure(error)

    def _is_open(self, answer: Answer) -> bool:
        """Its key alone does not tell, since a later request may have it."""
        return self.by_key.get(answer.sequence.key) is answer

    def _first_answer(self, request: Request) -> Answer:
        salt = request.salt if request.shares_prefixes else None
        if salt is None and (request.n > 1 or request.weigh_choices):
            # Its answers and probes find their prompt in a tree that nobody else can name.
            salt = f"\0{secrets.token_hex(16)}"
        sequence = Sequence(
            key=request.key,
            prompt=request.prompt,
            max_tokens=max(1, request.max_tokens),
            priority=request.priority,
            salt=salt,
            message_starts=self._message_starts(request.prompt),
            scored_alternatives=(request.logprobs or 0) if request.score_prompt else None,
            tenant=request.tenant,
        )
        constraints = self._chooser.constraints if request.is_constrained else None
        return Answer(request, 0, sequence, self._tokenizer, constraints)

    def _append(self, answer: Answer, token: NextToken) -> bool:
        """Returns whether the answer has ended, and is removed. Raises PromptError if it cannot go on."""
        if isinstance(token, PromptError):
            raise token
        if not answer.append(*token):
            return False
        self._remove(answer)
        self.discarded_tokens += answer.unused_rows
        return True

    def _open_probes(self, owner: Answer) -> list[Answer]:
        probes = owner.new_probes(self._probe_keys)
        self.by_key |= {probe.sequence.key: probe for probe in probes}
        return probes

    def _remove(self, answer: Answer) -> Sequence:
        del self.by_key[answer.sequence.key]
        self._scheduler.remove(answer.sequence)
        return answer.sequence
