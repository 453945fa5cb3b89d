"""The engine's one loop: plan a step, run the model, sample, and hand back what has finished."""

import logging
import secrets
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from prefixq_engine import machine
from prefixq_engine.backends.selection import choose_backend
from prefixq_engine.backends.step import ModelState, Step
from prefixq_engine.cache.budget import Budget
from prefixq_engine.cache.history import History
from prefixq_engine.cache.prefix_cache import PrefixCache
from prefixq_engine.cache.snapshots import MOST_SNAPSHOTS
from prefixq_engine.checkpoints.checkpoints import Checkpoints
from prefixq_engine.checkpoints.store import Store
from prefixq_engine.errors import ModelError, PromptError
from prefixq_engine.health import Probe
from prefixq_engine.models.registry import check_supported, load_model
from prefixq_engine.request import Completion, Failure, Request, TokenLogprobs
from prefixq_engine.sampling.answer import Generation
from prefixq_engine.sampling.sampler import token_logprobs
from prefixq_engine.scheduling import sequence as planned
from prefixq_engine.scheduling.scheduler import Scheduler
from prefixq_engine.settings import EngineSettings, StepLimits
from prefixq_engine.state.kinds import total_needs
from prefixq_engine.text.chat.messages import MessageStarts
from prefixq_engine.text.tokenizers.tokenizer import Tokenizer
from prefixq_engine.tokens import Tokens, as_tokens
from prefixq_engine.weights.gguf_file import GGUFFile

if TYPE_CHECKING:
    from prefixq_engine.text.grammars.constraint import Constraints

log = logging.getLogger(__name__)

LIKELY_ANSWER = 256
SCORED_ROWS = 64
"""Logits are large, so a prompt's are computed a few at a time."""
REMEMBERED_LENGTHS = 1024
"""The cache stays divided for a very long job until so many others have come."""


class Engine:
    """Not thread-safe. After `step` raises, the cache may name state that was never written: call `reset`."""

    def __init__(self, file: GGUFFile, settings: EngineSettings) -> None:
        check_supported(file)
        self.backend = choose_backend(file, settings)
        self.tokenizer = Tokenizer(file.metadata)
        self._suppressed = torch.tensor(self.tokenizer.suppressed, dtype=torch.long, device=self.backend.device)
        self._message_starts = MessageStarts(self.tokenizer)
        self._reuse = settings.reuse
        limits = self._limits = self.backend.limits if settings.limits == StepLimits() else settings.limits
        try:
            self._model = load_model(file, self.backend)
            usual, most = self.backend.cache_room(self._model, limits)
        except torch.OutOfMemoryError:
            raise ModelError(
                f"{file.paths[0]} leaves no memory for a step on {self.backend.name}; use a smaller model"
            ) from None

        memory = settings.cache_memory or max(0, usual)
        needs = self._needs = total_needs(self._model.state_kinds.values(), self.backend.memory.key_dtype.itemsize)
        self._budget = Budget(memory, needs, most_states=limits.sequences + MOST_SNAPSHOTS)
        self.capacity = self._budget.capacity
        """The most tokens, prompt and answer together, that one request may have."""
        if self.capacity < 2 or memory > most:
            rolling = machine.format_bytes(needs.reach * needs.rolling_bytes)
            raise ModelError(
                f"--cache-memory is {machine.format_bytes(memory)}; this model needs "
                f"{machine.format_bytes(needs.token_bytes)} per token"
                f"{f' and up to {rolling} per job' if needs.rolling_bytes else ''}, and there are "
                f"{machine.format_bytes(most)}"
            )
        self._sizes = self._budget.divide()
        self._recent_lengths: deque[int] = deque(maxlen=REMEMBERED_LENGTHS)
        self._allocate()
        self.cache = PrefixCache(needs, self._sizes)
        self._scheduler = Scheduler(self.cache, limits)
        self._jobs: dict[int, Generation] = {}
        self._probe = Probe(self._model, needs)
        self.checkpoints: Checkpoints | None = None

        self.computed_tokens = 0
        """Rows that went through the model."""
        self.decoded_tokens = 0
        """Those of them that were an answer's newest token."""
        self.discarded_tokens = 0
        """Those that no completion accounts for: redone after a preemption, or cancelled."""

    def use_store(self, store: Store, fingerprint: str, least_tokens: int = 512, *, inexact: bool = False) -> None:
        """Keep checkpoints of the prefixes that save `least_tokens` or more. `fingerprint` is the model's.

        With `inexact`, checkpoints of other numerics are restored too. What descends from them is never stored.
        """
        self.checkpoints = Checkpoints(store, self.cache, fingerprint, self.backend.numerics, least_tokens, inexact)
        self._scheduler.ready = self.checkpoints.restoring.ready

    def flush(self, alive: Callable[[], None] = lambda: None) -> None:
        """Wait until pending checkpoints are written. Calls `alive` every second meanwhile."""
        if self.checkpoints:
            self.checkpoints.persisting.flush(alive)

    def __len__(self) -> int:
        return len(self._jobs)

    @property
    def running(self) -> int:
        return len(self._scheduler.running)

    @property
    def started(self) -> list[int]:
        """The keys of the answers that have been in a step."""
        return [key for key, job in self._jobs.items() if job.started_at]

    @property
    def started_requests(self) -> set[int]:
        """The keys of the unfinished requests of which any answer has been in a step."""
        return {job.request.key for job in self._jobs.values() if job.started_at}

    def waiting_requests(self, priority: int) -> list[int]:
        """For each answer that would start before a new request of this priority, in order: its request's key."""
        return [self._jobs[key].request.key for key in self.waiting_at(priority)]

    def cancel_requests(self, request_keys: Iterable[int]) -> None:
        """Cancel all unfinished answers of these requests. Unknown keys are ignored."""
        cancelled = set(request_keys)
        self.cancel([key for key, job in self._jobs.items() if job.request.key in cancelled])

    def waiting_at(self, priority: int) -> list[int]:
        """The keys of the requests that would start before a new one of this priority, in their order."""
        return [sequence.key for sequence in self._scheduler.waiting if sequence.priority >= priority]

    def memory_use(self) -> dict[str, tuple[int, int]]:
        """For each kind of state: the bytes in use, and the bytes that there are. Any thread may ask."""
        needs, rolling = self._needs, self.cache.rolling
        pools = {"full": (self.cache.pool, needs.token_bytes)}
        if rolling:
            pools["window" if needs.window else "recurrent"] = (rolling.pool, needs.rolling_bytes)
        return {
            kind: ((pool.capacity - pool.free) * size, pool.capacity * size) for kind, (pool, size) in pools.items()
        }

    def healthy(self) -> bool:
        """Whether the model answers a fixed prompt with numbers, and with the same as the first time.

        If its numerics are repeatable, they must be the same bits, also when the prompt is cut into several steps.
        """
        return self._probe.passes()

    def rehearse(self) -> bool:
        """Whether an idle engine gets through steps of full size, with made-up requests."""
        before, length = self.computed_tokens, min(300, self.capacity // 2)
        prompts = [as_tokens(token % 7 + key for token in range(length)) for key in range(2)]
        self.submit(
            [Request(key, prompt, min(3, length), ignore_eos=True, salt=None) for key, prompt in enumerate(prompts)]
        )
        outcomes = []
        while self._jobs:
            outcomes += self.step()
        self.discarded_tokens += self.computed_tokens - before
        return not any(isinstance(outcome, Failure) for outcome in outcomes)

    def reset(self) -> None:
        """Forget all requests, and all that is cached."""
        self._scheduler.rewind()
        self.cancel(list(self._jobs))
        self.cache.history = History()
        self._empty_cache()

    def submit(self, requests: Sequence[Request], queued: Iterable[tuple[str, Tokens]] = ()) -> None:
        """Requests submitted together are run in the order of their prefix tree.

        `queued` are salts and prompts of related jobs that will come later, so that their forks get snapshots now.
        """
        for request in requests:
            least = 0 if request.score_prompt else 1
            if not (len(request.prompt) and least <= request.max_tokens <= self.capacity - len(request.prompt)):
                raise ValueError(f"request {request.key} is empty, or exceeds {self.capacity} tokens")
        generations = [self._generation(request, self._sequence(request)) for request in requests]
        self._jobs |= {generation.sequence.key: generation for generation in generations}
        sequences = [generation.sequence for generation in generations]
        for sequence in sequences:
            sequence.messages = self._message_starts(sequence.tokens)
        self._scheduler.add(sequences)
        if self.checkpoints:
            self.checkpoints.add(job.sequence for job in generations if self._shares(job.request))
        if sequences:
            self._scheduler.announce(queued, until=sequences)
        self._make_room_for(sequences)

    def cancel(self, keys: Iterable[int]) -> None:
        """Keys of answers that have ended, or have not yet forked, are passed over."""
        for key in self._jobs.keys() & keys:
            job = self._remove(key)
            self.discarded_tokens += job.sequence.prefilled + max(0, job.sequence.furthest - job.sequence.prompt_length)

    def discard(self, request: Request, completion: Completion) -> None:
        """Count an answer that nobody will get as work in vain."""
        self.discarded_tokens += len(request.prompt) - completion.cached_tokens + max(0, len(completion.tokens) - 1)

    @torch.inference_mode()
    def step(self) -> list[Completion | Failure]:
        pieces = self._plan()
        if not pieces:
            return []
        for piece in pieces:
            self._jobs[piece.sequence.key].started_at = self._jobs[piece.sequence.key].started_at or time.monotonic()
        self.computed_tokens += sum(piece.rows for piece in pieces)
        self.decoded_tokens += sum(piece.rows == 1 and piece.start >= piece.sequence.prompt_length for piece in pieces)
        if (ran := self._run(pieces)) is None:
            log.warning("a step ran out of memory; going on with smaller steps. A smaller --cache-memory may help")
            self._scheduler.rewind()
            self._empty_cache()
            return []
        step, logits = ran
        for sequence in step.sampled_sequences:
            if self.checkpoints and len(sequence.tokens) == sequence.prompt_length:
                self.checkpoints.persisting.consider(self._state, sequence)
        return self._sample([self._jobs[sequence.key] for sequence in step.sampled_sequences], logits)

    def check(self, request: Request) -> None:
        """Raises PromptError if `submit` would."""
        if request.grammar:
            self._constraints.check(request.grammar)

    @cached_property
    def _constraints(self) -> "Constraints":
        from prefixq_engine.text.grammars.constraint import (
            Constraints,  # MemoryNeeds llguidance, which a bare host may lack.
        )

        return Constraints(self.tokenizer)

    def _shares(self, request: Request) -> bool:
        return self._reuse and request.salt is not None and not request.score_prompt

    def _sequence(self, request: Request) -> planned.Sequence:
        salt = request.salt if self._shares(request) else None
        if salt is None and request.n > 1:  # Its answers find their prompt in a tree that nobody else can name.
            salt = f"\0{secrets.token_hex(16)}"
        sequence = planned.Sequence(request.key, request.prompt, max(1, request.max_tokens), request.priority, salt)
        sequence.scored = 0 if request.score_prompt else None
        return sequence

    def _generation(self, request: Request, sequence: planned.Sequence) -> Generation:
        return Generation(request, sequence, self.tokenizer, self._constraints if request.grammar else None)

    def _run(self, pieces: list[planned.Piece]) -> tuple[Step, Tensor] | None:
        """None if it ran out of memory. The error is dropped here, and with it what the step had taken."""
        try:
            return (self._runner and self._runner(pieces)) or self._forward(Step(self._state, pieces))
        except (MemoryError, RuntimeError) as error:
            if not (_out_of_memory(error) and self._scheduler.shrink()):
                raise
            return None

    def _forward(self, step: Step) -> tuple[Step, Tensor]:
        """Scores what the step scores, and returns it with the logits of its sampled rows."""
        if not step.scored:
            return step, self._model(step)
        hidden = self._model.hidden(step)
        for piece, row in step.scored:
            job, positions = self._jobs[piece.sequence.key], piece.scores
            for start in range(0, len(positions), SCORED_ROWS):
                some = positions[start : start + SCORED_ROWS]
                logits = self._model.logits(hidden[row + start : row + start + len(some)])
                following = piece.sequence.tokens[some.start + 1 : some.stop + 1].tolist()
                job.prompt_logprobs += token_logprobs(self.backend, logits, following, job.request.logprobs or 0)
                piece.sequence.scored = some.stop
        return step, self._model.logits(hidden[step.sampled_rows])

    def _sample(self, jobs: list[Generation], logits: Tensor) -> list[Completion | Failure]:
        """Each job has a row of `logits`. One that is to have several answers forks here, and they share its row."""
        forks = [(row, fork) for row, job in enumerate(jobs) for fork in self._forks(job)]
        ended = self._advance(jobs, logits) if jobs else []
        for first in range(0, len(forks), self._limits.sequences):  # A step's worth at a time, as logits are large.
            some = forks[first : first + self._limits.sequences]
            ended += self._advance([fork for _, fork in some], logits[[row for row, _ in some]])
        self._scheduler.add_forks([fork.sequence for _, fork in forks if fork.sequence.key in self._jobs])
        return ended

    def _advance(self, jobs: list[Generation], logits: Tensor) -> list[Completion | Failure]:
        allowed, errors = logits, {}
        if len(self._suppressed) or any(job.shapes_logits for job in jobs):
            allowed = logits.index_fill(1, self._suppressed, -torch.inf)
            for row, job in enumerate(jobs):
                try:
                    job.shape_(allowed[row])
                except PromptError as error:
                    errors[row] = error
        tokens = self.backend.choose(allowed, [job.sampler for job in jobs])
        self._record_logprobs(jobs, logits, tokens)
        ended = [self._append(job, errors.get(row) or tokens[row]) for row, job in enumerate(jobs)]
        return [outcome for outcome in ended if outcome is not None]

    def _forks(self, job: Generation) -> list[Generation]:
        if job.request.n == 1 or job.answer.tokens:
            return []
        self.cache.keep_state(job.sequence)
        forks = [self._generation(job.request, job.sequence.fork(key)) for key in job.request.keys[1:]]
        for fork in forks:
            fork.started_at, fork.prompt_logprobs = job.started_at, job.prompt_logprobs
            self._jobs[fork.sequence.key] = fork
        return forks

    def _record_logprobs(self, jobs: list[Generation], logits: Tensor, tokens: list[int | None]) -> None:
        wanted = {row: count for row, job in enumerate(jobs) if (count := job.request.logprobs) is not None}
        if wanted:
            chosen = [tokens[row] or 0 for row in wanted]
            found = token_logprobs(self.backend, logits[list(wanted)], chosen, max(wanted.values()))
            for (row, count), entry in zip(wanted.items(), found, strict=True):
                jobs[row].logprobs.append(TokenLogprobs(entry.chosen, entry.top[:count]))

    def _plan(self) -> list[planned.Piece]:
        scheduler = self._scheduler
        self.cache.settle()
        if scheduler.waiting and _likely_length(scheduler.waiting[0]) > self._sizes.tokens:  # Its answer has grown.
            self._make_room_for(scheduler.waiting[:1])
        if self._sizes != self.cache.sizes and not scheduler.running:
            # A job is too long for the pools as they are, or the last such job is long gone.
            log.info("dividing the cache anew, for %s tokens", f"{self._sizes.tokens:,}")
            self._empty_cache()
        scheduler.admitting = self._sizes == self.cache.sizes
        if self.checkpoints and scheduler.admitting:
            scheduler.admitting = self.checkpoints.restoring.advance(self._state, scheduler.waiting, scheduler.running)
        pieces = scheduler.plan()
        if self.checkpoints and not pieces:
            self.checkpoints.restoring.wait(0.05)
        return pieces

    def _make_room_for(self, sequences: list[planned.Sequence]) -> None:
        self._recent_lengths.extend(map(_likely_length, sequences))
        present = (_likely_length(job.sequence) for job in self._jobs.values())
        self._sizes = self._budget.divide(max([0, *self._recent_lengths, *present]))

    def _empty_cache(self) -> None:
        if self.checkpoints:
            self.checkpoints.restoring.abandon()
        self._state.release()
        del self._state, self._runner
        self.backend.memory.tidy()
        self._allocate()
        self.cache.reset(self._sizes)

    def _allocate(self) -> None:
        self._state = ModelState(self._model.state_kinds, self._sizes, self.backend)
        self._runner = self.backend.runner(self._model, self._state, self._limits)

    def _append(self, job: Generation, token: int | PromptError | None) -> Completion | Failure | None:
        key = job.sequence.key
        try:
            if not isinstance(token, int):
                raise token or PromptError(
                    "The model's logits are not numbers. Its file may be damaged.", "model_error"
                )
            reason = job.append(token)
        except PromptError as error:
            self.cancel([key])
            return Failure(key, str(error), error.code, job.request.key, job.index)
        if reason is None:
            job.sequence.append(token)
            return None
        self._remove(key)
        return job.completion(reason, self.backend.numerics)

    def _remove(self, key: int) -> Generation:
        job = self._jobs.pop(key)
        self._scheduler.remove(job.sequence)
        if self.checkpoints:
            self.checkpoints.remove(job.sequence)
        self.discarded_tokens += job.sequence.recomputed
        return job


def _likely_length(sequence: planned.Sequence) -> int:
    """Clients often allow far longer answers than they get."""
    return min(sequence.most_slots, len(sequence.tokens) + LIKELY_ANSWER)


def _out_of_memory(error: Exception) -> bool:
    """On the CPU, torch and oneDNN raise plain RuntimeErrors."""
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in str(error)
