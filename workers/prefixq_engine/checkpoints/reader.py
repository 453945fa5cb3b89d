"""Finds the checkpoints of waiting sequences, and loads them into the prefix tree ahead of their turn."""

import logging
import time
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from prefixq_engine.backends.step import ModelState
from prefixq_engine.cache.prefix_cache import PrefixCache
from prefixq_engine.checkpoints.format import Damaged
from prefixq_engine.checkpoints.keys import Chain
from prefixq_engine.checkpoints.stats import TransferStats
from prefixq_engine.checkpoints.store import Part, Store
from prefixq_engine.checkpoints.transfer import Read
from prefixq_engine.numerics import Numerics
from prefixq_engine.scheduling.sequence import Sequence

log = logging.getLogger(__name__)

LEAST_GAIN = 32
"""A checkpoint is read only if it reaches so many tokens further than memory does."""
AHEAD = 3
"""So many checkpoints may be in memory, or on their way there, before their first job starts."""
LOOKUP_SECONDS = 10
SLOW_FAILURE_SECONDS = 2


@dataclass
class Known:
    """What the store has of one sequence's prompt."""

    chain: Chain
    foreign: list[Chain]
    """The chains of other numerics."""
    checkpoints: set[int] = field(default_factory=set)
    """Their positions. Those that are being written count too."""
    looked_up: bool = False
    choices: list[Part] = field(default_factory=list)
    """The last parts of the prefixes that the sequence could start behind, the longest last."""
    loaded: bool = False
    """It has had its one read. With more, a tight cache could evict and read a checkpoint for ever."""

    @property
    def chains(self) -> list[Chain]:
        return [self.chain, *self.foreign]

    @property
    def best(self) -> Part | None:
        return self.choices[-1] if self.choices else None


class Restoring:
    def __init__(
        self, store: Store, cache: PrefixCache, known: dict[Sequence, Known], stats: TransferStats, inexact: bool
    ) -> None:
        self._inexact = inexact
        self.passed_over = False
        """Whether a checkpoint was left unread because of its numerics."""
        self._store, self._cache, self._known, self._stats = store, cache, known, stats
        self._index_thread, self._read_threads = ThreadPoolExecutor(1), ThreadPoolExecutor(4)
        self._lookups: list[tuple[Future[list[Part]], list[Sequence], float]] = []
        self._reading: tuple[Read, Sequence, Sequence] | None = None
        self._gain = 0
        self._wanted: dict[Part, bool] = {}

    def look_up(self, sequences: list[Sequence]) -> None:
        keys = {key for sequence in sequences for chain in self._known[sequence].chains for key in chain.edges}
        if self._stats.paused:
            self._learn(sequences, [])
        elif keys:
            self._lookups.append((self._index_thread.submit(self._store.find, keys), sequences, time.monotonic()))

    def ready(self, sequence: Sequence) -> bool:
        """Whether a waiting sequence may start: nothing that is stored would take it much further than memory."""
        known = self._known.get(sequence)
        if known is None or known.best is None:
            return known is None or known.looked_up
        if known.best not in self._wanted:  # Asking also marks the prefix as used, which keeps one that was read ahead.
            gain = known.best.stop - self._cache.reach(self._prefix(sequence, known.best))
            self._wanted[known.best] = gain >= LEAST_GAIN
        return known.loaded or not self._wanted[known.best]

    def advance(self, state: ModelState, waiting: list[Sequence], running: list[Sequence]) -> bool:
        """Call before each step. Returns False while the first in line lacks the memory for its checkpoint."""
        self._wanted.clear()
        self._finish_lookups()
        self._finish_read()
        seen: set[Part] = set()
        for sequence in waiting:
            if (known := self._known.get(sequence)) and known.best and known.best not in seen:
                if self._stats.paused:
                    known.choices.clear()
                elif not self.ready(sequence):
                    first = sequence is waiting[0]
                    return (
                        bool(self._reading)
                        or self._start_read(state, sequence, known.best, running, first)
                        or not first
                    )
                else:
                    seen.add(known.best)
                    if len(seen) == AHEAD:
                        break
        return True

    def wait(self, seconds: float) -> None:
        """For an engine that has nothing else to do."""
        futures: list[Future[Any]] = [future for future, _, _ in self._lookups]
        futures += [future for future in self._reading[0].futures if not future.done()] if self._reading else []
        wait(futures, seconds, FIRST_COMPLETED)

    def after_index(self) -> Future[None]:
        """Done when the store has been told all that is known by now."""
        return self._index_thread.submit(lambda: None)

    def abandon(self) -> None:
        """Give up the read under way, and its memory."""
        if self._reading:
            self._reading[0].abandon()
            self._cache.withdraw(self._reading[1])
            self._reading = None

    def _finish_lookups(self) -> None:
        while self._lookups:
            future, sequences, started = self._lookups[0]
            if not future.done() and time.monotonic() < started + LOOKUP_SECONDS:
                return
            del self._lookups[0]
            error = future.exception() if future.done() else "the store does not answer"
            if error:
                self._stats.count("read", "failed", error)
                if time.monotonic() > started + SLOW_FAILURE_SECONDS:
                    self._stats.pause()
            self._learn(sequences, [] if error else future.result())

    def _learn(self, sequences: Iterable[Sequence], found: list[Part]) -> None:
        blocks, children = {part.key for part in found if not part.resumes}, defaultdict(set)
        for part in found:
            if part.resumes:
                children[part.parent].add(part)
        useful = set()
        for sequence in sequences:
            if (known := self._known.get(sequence)) is None:  # It was cancelled meanwhile.
                continue
            known.looked_up = True
            in_blocks, positions = known.chain.stored(children, blocks)
            known.checkpoints.update(positions)
            known.choices = self._starts(sequence, known.chain, in_blocks, positions)
            for chain in known.foreign:
                foreign = chain.stored(children, blocks)
                if self._inexact:
                    self._prefer_if_longer(sequence, self._starts(sequence, chain, *foreign))
                elif any(foreign) and not (in_blocks or positions):
                    self._pass_over(chain.numerics)
            useful |= {part.key for part in known.choices}
        if useful:
            self._index_thread.submit(self._store.touch, useful)

    def _starts(self, sequence: Sequence, chain: Chain, in_blocks: int, positions: list[int]) -> list[Part]:
        """The last parts of the stored prefixes that a sequence could start behind, the longest last."""
        if self._cache.rolling:  # It cannot go back for the prompt's last token.
            return [chain.resume(position) for position in positions if position < sequence.prompt_length]
        return sorted([*map(chain.resume, positions), *chain.blocks(in_blocks)[-1:]], key=lambda part: part.stop)

    def _prefer_if_longer(self, sequence: Sequence, foreign: list[Part]) -> None:
        known = self._known[sequence]
        if foreign and foreign[-1].stop >= LEAST_GAIN + (known.best.stop if known.best else 0):
            known.choices = foreign
            if not sequence.inexact:
                self._cache.make_inexact(sequence)

    def _pass_over(self, numerics: Numerics) -> None:
        if not self.passed_over:
            self.passed_over = True
            log.warning(
                "the store has checkpoints of other numerics (%s). They are not restored, so that answers stay "
                "repeatable, and their prefixes are computed again; --inexact-checkpoints would restore them",
                numerics.name(),
            )

    def _start_read(self, state: ModelState, job: Sequence, last: Part, running: list[Sequence], first: bool) -> bool:
        prefix = self._prefix(job, last)
        gain = last.stop - self._cache.reach(prefix)
        if (reserved := self._cache.reserve(prefix, running, first=first)) is None:
            return False
        known = self._known[job]
        chain = next(chain for chain in known.chains if last.parent in chain.edges)
        parts = [part for part in chain.blocks(last.stop) if part.stop > reserved.cached]
        read = Read(self._store, state, reserved, [*parts, last] if last.resumes else parts, chain.numerics)
        read.start(self._read_threads)
        self._reading, self._gain = (read, prefix, job), gain
        return True

    def _finish_read(self) -> None:
        if self._reading is None:
            return
        read, prefix, job = self._reading
        # The parts before a bad one are waited for, so that a shorter checkpoint among them stays usable.
        errors = [error for future in takewhile(Future.done, read.futures) if (error := future.exception())]
        if len(read.loaded) == len(read.parts):
            self._cache.publish_restored(prefix)
            self._reading, job.restored = None, self._gain
            self._stats.count("read", "ok", None, read.bytes, read.progressed - read.started)
            if job in self._known:
                self._known[job].loaded = True
        elif errors or read.stalled:
            self.abandon()
            self._fail(read, errors[0] if errors else "the store does not answer")

    def _fail(self, read: Read, cause: object) -> None:
        rejected = isinstance(cause, Damaged | OSError) and not isinstance(cause, TimeoutError | ConnectionError)
        seconds = time.monotonic() - read.started
        self._stats.count("read", "rejected" if rejected else "failed", cause, read.bytes, seconds)
        # What was not read may be damaged too, and one write should repair it all.
        suspects = [part for part in read.parts if part not in read.loaded] or read.parts
        if rejected:
            self._index_thread.submit(self._store.reject, suspects)
        elif seconds > SLOW_FAILURE_SECONDS:
            self._stats.pause()
        for sequence, known in self._known.items():
            if known.best == read.parts[-1]:
                sequence.unreadable = max(sequence.unreadable, read.parts[-1].stop)
                known.choices = [part for part in known.choices if rejected and part.stop < suspects[0].stop]
                if rejected:
                    known.checkpoints = {position for position in known.checkpoints if position < suspects[0].stop}

    @staticmethod
    def _prefix(sequence: Sequence, last: Part) -> Sequence:
        return Sequence(sequence.key, sequence.tokens[: last.stop], 1, salt=sequence.salt)
