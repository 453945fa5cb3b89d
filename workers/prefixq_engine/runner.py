"""The model and its pools: sizes them, runs planned steps on them, and recovers when memory runs out."""

import logging
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import numpy as np
from torch import Tensor

from prefixq_engine.backends.interface import Backend
from prefixq_engine.backends.step import LastTokens, Step
from prefixq_engine.cache.budget import Budget, MemoryNeeds
from prefixq_engine.cache.prefix_cache import PrefixCache
from prefixq_engine.cache.snapshots import MOST_SNAPSHOTS
from prefixq_engine.checkpoints.checkpoints import Checkpoints
from prefixq_engine.errors import ModelError, is_out_of_memory
from prefixq_engine.machine import format_bytes
from prefixq_engine.models.loading import load_model
from prefixq_engine.request import Pooling
from prefixq_engine.sampling.logprobs import PromptLogprobs, RowLogprobs
from prefixq_engine.sampling.open_answers import DeferredLogits
from prefixq_engine.sampling.pooling import PooledRows
from prefixq_engine.scheduling.layout import Layout
from prefixq_engine.scheduling.piece import Piece
from prefixq_engine.scheduling.scheduler import Scheduler
from prefixq_engine.scheduling.sequence import Sequence
from prefixq_engine.settings import DefaultLimits, EngineSettings, StepLimits
from prefixq_engine.state.pools import ModelState
from prefixq_engine.weights.gguf_file import GGUFFile

log = logging.getLogger(__name__)

SCORED_ROWS = 64
"""Logits are large, so a prompt's are computed for so many rows at a time."""
LIKELY_ANSWER = 256
"""Clients often allow far longer answers than they get, so the pools are sized for answers of this length."""
REMEMBERED_LENGTHS = 1024
"""The pools stay sized for a very long request until so many others have come."""


ResultT = TypeVar("ResultT")


@dataclass(frozen=True)
class LaunchedStep:
    """A step's results, as tensors that the device may still be computing."""

    sampled_keys: list[int]
    logits: Tensor | DeferredLogits
    """A row for each of `sampled_keys`."""
    prompt_logprobs: list[PromptLogprobs]
    pooled: list[PooledRows]


class Runner:
    """The scheduler's cache and the pools' tensors always have the same sizes, and are emptied together."""

    def __init__(self, file: GGUFFile, backend: Backend, settings: EngineSettings) -> None:
        """Loads the model. Raises ModelError if that leaves no memory for a step or for the cache."""
        self._backend = backend
        self.limits = backend.limits if settings.limits in (DefaultLimits(), StepLimits()) else settings.limits
        try:
            self.model = load_model(file, backend)
            usual_bytes, most_bytes = backend.cache_room(self.model, self.limits)
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            problem = f"{file.paths[0]} leaves no memory for a step on {backend.name}"
            raise ModelError(f"{problem}; use a smaller model") from None
        memory = settings.cache_memory or max(0, usual_bytes)
        self.budget = Budget(memory, self.model.needs, most_states=self.limits.sequences + MOST_SNAPSHOTS)
        if self.budget.capacity < 2 or memory > most_bytes:
            raise _no_cache_fits(memory, self.model.needs, most_bytes)

        self._wanted_sizes = self.budget.divide()
        self._recent_lengths: deque[int] = deque(maxlen=REMEMBERED_LENGTHS)
        self.scheduler = Scheduler(PrefixCache(self.model.needs, self._wanted_sizes), self.limits)
        self._allocate()
        self._last_layout: Layout | None = None
        self.checkpoints: Checkpoints | None = None
        self.computed_tokens = 0
        self.decoded_tokens = 0
        self.steps = 0
        self.graph_steps = 0

    def attach(self, checkpoints: Checkpoints) -> None:
        """From now on, steps wait for checkpoints that are being restored, and offer their prompts to be written."""
        self.checkpoints = checkpoints

    def fit(self, new: Iterable[Sequence]) -> None:
        """Chooses pool sizes for these waiting sequences and all others. They take effect when none as urgent runs."""
        self._recent_lengths.extend(map(_likely_length, new))
        present = map(_likely_length, [*self.scheduler.running, *self.scheduler.waiting])
        self._wanted_sizes = self.budget.divide(max([0, *self._recent_lengths, *present]))

    def plan(self) -> tuple[Piece, ...]:
        """The next step, which is empty if nothing can run yet. It must be launched before the next is planned."""
        scheduler = self.scheduler
        scheduler.cache.settle()
        if scheduler.waiting and _likely_length(scheduler.waiting[0]) > self._wanted_sizes.tokens:
            self.fit(scheduler.waiting[:1])  # Its answer has grown.
        if self._wanted_sizes != scheduler.cache.sizes:
            urgency = self._urgency_of_division()
            if any(sequence.priority >= urgency for sequence in scheduler.running):
                return scheduler.plan(may_start=self._may_delay_division(urgency))
            scheduler.preempt_all()
            log.info("dividing the cache anew, for %s tokens", f"{self._wanted_sizes.tokens:,}")
            self.empty_cache()
        if self.checkpoints is None:
            return scheduler.plan()
        return scheduler.plan(may_start=self.checkpoints.restore(self.state))

    def launch(
        self, pieces: tuple[Piece, ...], last: LastTokens | None, poolings: Mapping[int, Pooling]
    ) -> LaunchedStep | None:
        """Starts a planned step, or returns None if memory ran out. `last` has the tokens that are pending in it.

        `poolings` has the keys of the pieces that are embedded. They get no logits.
        """
        layout = self._last_layout = Layout(pieces, self._last_layout, all_rows=Pooling.MEAN in poolings.values())
        self.computed_tokens += layout.rows
        self.decoded_tokens += sum([piece.decodes for piece in pieces])
        launched = self.within_memory(lambda: self._run(layout, last, poolings))
        if launched is None:
            return None
        self.steps += 1
        self.scheduler.step_size.count_step()
        if self.checkpoints:
            self.checkpoints.persist(self.state, [piece.key for piece in pieces if piece.samples and not piece.decodes])
        return launched

    def within_memory(self, work: Callable[[], ResultT]) -> ResultT | None:
        """Does a part of a step. If memory runs out, it returns None, and all sequences start over in smaller steps."""
        try:
            return work()
        except (MemoryError, RuntimeError) as error:
            if not (is_out_of_memory(error) and self.scheduler.step_size.shrink()):
                raise
        # Only here is the error dropped, and with it the memory that the step held.
        log.warning("a step ran out of memory; the next ones are smaller. A smaller --cache-memory may help")
        self.scheduler.rewind()
        self.empty_cache()
        return None

    def empty_cache(self) -> None:
        """Replaces the pools by empty ones of the wanted sizes. Nothing may be running."""
        if self.checkpoints:
            self.checkpoints.abandon_read()
        self.state.release()
        del self.state, self._graphs
        self._backend.memory.tidy()
        self._allocate()
        self.scheduler.cache.reset(self._wanted_sizes)

    def _urgency_of_division(self) -> float:
        """The highest priority of a waiting sequence for which the present pools are too small."""
        slots = self.scheduler.cache.sizes.tokens
        too_long = (sequence for sequence in self.scheduler.waiting if _likely_length(sequence) > slots)
        return max((sequence.priority for sequence in too_long), default=-math.inf)

    def _may_delay_division(self, urgency: float) -> Callable[[Sequence], bool]:
        """While the running sequences end, only those start that outrank both the division and one of them."""
        bar = max(urgency, min(sequence.priority for sequence in self.scheduler.running))
        return lambda sequence: sequence.priority > bar

    def _allocate(self) -> None:
        self.state = ModelState(self.model.state_kinds, self._wanted_sizes, self._backend.memory)
        self._graphs = self._backend.capture_steps(self.model, self.state, self.limits)
        self.scheduler.step_size.pad_to(self._graphs.sizes if self._graphs else ())

    def _run(self, layout: Layout, last: LastTokens | None, poolings: Mapping[int, Pooling]) -> LaunchedStep:
        hidden = self._graphs.run(layout, last) if self._graphs else None
        if hidden is None:
            hidden = self.model.hidden(Step(self._backend, self.state, layout, last))
        else:
            self.graph_steps += 1
        if not (layout.all_rows or poolings):
            return LaunchedStep(layout.sampled_keys, self._logits(hidden), [], [])

        rows = layout.sampled_rows.tolist() if layout.all_rows else range(len(hidden))
        row_by_key = dict(zip(layout.sampled_keys, rows, strict=True))
        scores = list(self._score(layout, hidden))
        pooled = self._pool(layout, hidden, row_by_key, poolings)
        keys = [key for key in layout.sampled_keys if key not in poolings]
        sampled = self._select(hidden, [row_by_key[key] for key in keys])
        return LaunchedStep(keys, self._logits(sampled), scores, pooled)

    def _logits(self, hidden: Tensor) -> Tensor | DeferredLogits:
        """An asynchronous device computes them while the host makes the masks. Any other waits for the masks."""
        return self.model.logits(hidden) if self._backend.asynchronous else partial(self.model.logits, hidden)

    def _select(self, hidden: Tensor, rows: list[int]) -> Tensor:
        return hidden.index_select(0, self._backend.upload(np.array(rows, np.int64)))

    def _pool(
        self, layout: Layout, hidden: Tensor, row_by_key: Mapping[int, int], poolings: Mapping[int, Pooling]
    ) -> list[PooledRows]:
        """Starts fetching the rows that embeddings are made of. `row_by_key` finds the sampled ones in `hidden`."""
        positions: dict[int, range] = {}
        rows: list[int] = []
        for piece, first_row in zip(layout.pieces, layout.first_rows.tolist(), strict=True):
            if poolings.get(piece.key) == Pooling.MEAN:
                positions[piece.key] = range(piece.start, piece.stop)
                rows += range(first_row, first_row + piece.rows)
            elif piece.key in poolings and piece.samples:
                positions[piece.key] = range(piece.stop - 1, piece.stop)
                rows.append(row_by_key[piece.key])
        if not rows:
            return []
        states = self._backend.download(self.model.final_states(self._select(hidden, rows)))
        by_piece = states.split_with_sizes([len(each) for each in positions.values()])
        return [PooledRows(key, positions[key], own) for key, own in zip(positions, by_piece, strict=True)]

    def _score(self, layout: Layout, hidden: Tensor) -> Iterator[PromptLogprobs]:
        for scoring, first_row in layout.scored:
            rows = hidden[first_row : first_row + len(scoring.positions)]
            next_tokens = self._backend.upload(scoring.next_tokens.astype(np.int64))
            for start in range(0, len(rows), SCORED_ROWS):
                some = slice(start, start + SCORED_ROWS)
                logits = self.model.logits(rows[some])
                logprobs = RowLogprobs.of(self._backend, logits, next_tokens[some], scoring.alternatives)
                yield PromptLogprobs(logprobs, scoring.scores[some])


def _likely_length(sequence: Sequence) -> int:
    return min(sequence.most_slots, len(sequence.tokens) + LIKELY_ANSWER)


def _no_cache_fits(memory: int, needs: MemoryNeeds, most_bytes: int) -> ModelError:
    needed = f"{format_bytes(needs.token_bytes)} per token"
    if needs.rolling_bytes:
        needed += f" and up to {format_bytes(needs.reach * needs.rolling_bytes)} per job"
    return ModelError(
        f"--cache-memory is {format_bytes(memory)}; this model needs {needed}, and there are {format_bytes(most_bytes)}"
    )
