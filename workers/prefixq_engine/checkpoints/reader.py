"""Finds the checkpoints of waiting sequences, and loads them into the prefix tree ahead of their turn."""

import logging
import time
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from functools import cache
from itertools import takewhile
from typing import Any, NamedTuple

from prefixq_engine.checkpoints.format import Damaged
from prefixq_engine.checkpoints.keys import Chain, FoundParts, PartIndex
from prefixq_engine.checkpoints.payoff import Payoff
from prefixq_engine.checkpoints.prefixes import Reservation, bytes_beyond, cached_length, reserve
from prefixq_engine.checkpoints.stats import TransferStats
from prefixq_engine.checkpoints.store import Part, Store
from prefixq_engine.checkpoints.stored import StoredPrefixes
from prefixq_engine.checkpoints.transfer import Read
from prefixq_engine.numerics import Numerics
from prefixq_engine.scheduling.scheduler import Scheduler
from prefixq_engine.scheduling.sequence import Sequence
from prefixq_engine.state.pools import ModelState

log = logging.getLogger(__name__)

LEAST_GAIN = 32
"""A checkpoint is read only if it reaches so many tokens further than memory does."""
READ_AHEAD = 3
"""So many checkpoints may be in memory, or on their way there, before their first sequence starts."""
LOOKUP_SECONDS = 10
SLOW_FAILURE_SECONDS = 2
"""A store that takes longer than this to fail is left alone for a while."""
NO_ANSWER = "the store does not answer"


class _Lookup(NamedTuple):
    parts: Future[list[Part]]
    wanted_by: list[StoredPrefixes]
    started: float


class _Reading(NamedTuple):
    read: Read
    reservation: Reservation
    wanted_by: StoredPrefixes
    gain: int
    """The tokens that it adds to those in memory."""


class CheckpointReader:
    """It reads one checkpoint at a time, with its parts side by side."""

    def __init__(
        self,
        store: Store,
        scheduler: Scheduler,
        by_key: Mapping[int, StoredPrefixes],
        stats: TransferStats,
        payoff: Payoff,
        inexact: bool,
    ) -> None:
        self._store = store
        self._scheduler = scheduler
        self._by_key = by_key
        self._stats = stats
        self._payoff = payoff
        self._inexact = inexact
        self.passed_over = False
        """Whether a checkpoint was left unread because of its numerics."""
        self._index_thread = ThreadPoolExecutor(1)
        self._read_threads = ThreadPoolExecutor(4)
        self._lookups: deque[_Lookup] = deque()
        self._reading: _Reading | None = None
        self._worth_reading: dict[Part, bool] = {}
        """Remembered for one plan."""

    def look_up(self, wanted_by: list[StoredPrefixes]) -> None:
        keys = {key for stored in wanted_by for chain in stored.chains for key in chain.edges}
        if self._stats.paused:
            self._learn(wanted_by, [])
        elif keys:
            parts = self._index_thread.submit(self._store.find, keys)
            self._lookups.append(_Lookup(parts, wanted_by, time.monotonic()))

    def is_ready(self, sequence: Sequence) -> bool:
        """Whether a waiting sequence may start: nothing that is stored would take it much further than memory."""
        stored = self._by_key.get(sequence.key)
        if stored is None:
            return True
        if stored.best is None:
            return stored.looked_up
        # Asking also marks the prefix as used, which keeps one that was read ahead.
        if stored.best not in self._worth_reading:
            self._worth_reading[stored.best] = self._gain(sequence, stored.best) >= LEAST_GAIN
        return stored.loaded or not self._worth_reading[stored.best]

    def advance(self, state: ModelState) -> bool:
        """Call before each plan. Returns False while the first in line lacks the memory for its checkpoint."""
        self._worth_reading.clear()
        self._finish_lookups()
        self._finish_read()
        in_memory: set[Part] = set()
        skipped: set[Part] = set()
        for place, sequence in enumerate(self._scheduler.waiting.copy()):
            stored = self._by_key.get(sequence.key)
            if stored is None or stored.best is None or stored.best in in_memory:
                continue
            if self._stats.paused or stored.best in skipped:
                stored.give_up_reading()
            elif self.is_ready(sequence):
                in_memory.add(stored.best)
                if len(in_memory) == READ_AHEAD:
                    break
            elif self._reading is None and self._skips(sequence, stored.best):
                skipped.add(stored.best)
                stored.give_up_reading()
            else:
                if self._reading is None:
                    self._start_read(state, stored, stored.best, first_in_line=place == 0)
                return self._reading is not None or place > 0
        return True

    def wait(self, seconds: float) -> None:
        """Returns as soon as any lookup or part is done."""
        futures: list[Future[Any]] = [lookup.parts for lookup in self._lookups]
        if self._reading:
            futures += [future for future in self._reading.read.futures if not future.done()]
        wait(futures, seconds, FIRST_COMPLETED)

    def index_updated(self) -> Future[None]:
        """Done when the store has been told of all the damage that is known by now."""
        return self._index_thread.submit(lambda: None)

    def abandon(self) -> None:
        """Gives up the read under way, and its memory."""
        if self._reading:
            self._reading.read.abandon()
            self._reading.reservation.release()
            self._reading = None

    def _finish_lookups(self) -> None:
        while self._lookups:
            parts, wanted_by, started = self._lookups[0]
            seconds = time.monotonic() - started
            if not parts.done() and seconds < LOOKUP_SECONDS:
                return
            self._lookups.popleft()
            error = parts.exception() if parts.done() else NO_ANSWER
            if error:
                self._stats.count("read", "failed", error)
                if seconds > SLOW_FAILURE_SECONDS:
                    self._stats.pause()
            self._learn(wanted_by, [] if error else parts.result())

    def _learn(self, wanted_by: list[StoredPrefixes], found: list[Part]) -> None:
        index = PartIndex(found)
        find = cache(lambda chain: chain.find(index))  # Many prompts have the same foreign chains.
        useful = set()
        for stored in wanted_by:
            if self._by_key.get(stored.sequence.key) is not stored:  # It was cancelled meanwhile.
                continue
            own = find(stored.chain)
            candidates = self._choose_numerics(stored, own, find)
            stored.note_lookup((part.stop for part in own.resumes), candidates)
            useful |= {part.key for part in candidates}
        if useful:
            self._index_thread.submit(self._store.touch, useful)

    def _choose_numerics(
        self, stored: StoredPrefixes, own: FoundParts, find: Callable[[Chain], FoundParts]
    ) -> list[Part]:
        """The candidates of the engine's own numerics or, if that is allowed, of others that reach well further."""
        sequence = stored.sequence
        candidates = self._candidates(sequence, own)
        for chain in stored.foreign:
            found = find(chain)
            if not self._inexact:
                if found and not own:
                    self._pass_over(chain.numerics)
                continue
            foreign = self._candidates(sequence, found)
            if _length(foreign) >= _length(candidates) + LEAST_GAIN:
                candidates = foreign
                if not sequence.inexact:
                    self._scheduler.make_inexact(sequence)
        return candidates

    def _candidates(self, sequence: Sequence, found: FoundParts) -> list[Part]:
        """The last parts of the stored prefixes that a sequence could start behind, the longest last."""
        if self._scheduler.cache.rolling:  # It needs a resume object, and cannot go back for the prompt's last token.
            return [part for part in found.resumes if part.stop < sequence.prompt_length]
        return sorted([*found.resumes, *found.blocks[-1:]], key=lambda part: part.stop)

    def _pass_over(self, numerics: Numerics) -> None:
        if not self.passed_over:
            self.passed_over = True
            log.warning(
                "the store has checkpoints of other numerics (%s). They are not restored, since a cold run would give "
                "other state, and their prefixes are computed again; --inexact-checkpoints would restore them",
                numerics.name(),
            )

    def _gain(self, sequence: Sequence, last: Part) -> int:
        return last.stop - cached_length(self._scheduler.cache, sequence.salt, sequence.tokens[: last.stop])

    def _skips(self, sequence: Sequence, last: Part) -> bool:
        """Whether prefill is faster than reading the prefix that ends with `last`. If so, that is counted."""
        gain = self._gain(sequence, last)
        size = bytes_beyond(self._scheduler.cache, last.stop - gain, last.stop)
        if self._payoff.should_read(gain, size):
            return False
        self._stats.count_skipped("read", self._payoff.describe(gain, size))
        return True

    def _start_read(self, state: ModelState, stored: StoredPrefixes, last: Part, *, first_in_line: bool) -> None:
        """Does nothing if there is no memory for the prefix that ends with `last`."""
        sequence = stored.sequence
        gain = self._gain(sequence, last)
        reservation = reserve(self._scheduler, sequence, last.stop, first_in_line=first_in_line)
        if reservation is None:
            return
        chain = next(chain for chain in stored.chains if last.parent in chain.edges)
        parts = [part for part in chain.blocks(last.stop) if part.stop > reservation.slots.cached]
        if last.resumes:
            parts.append(last)
        read = Read(self._store, state, reservation.slots, parts, chain.numerics, self._read_threads)
        self._reading = _Reading(read, reservation, stored, gain)

    def _finish_read(self) -> None:
        if self._reading is None:
            return
        read, reservation, stored, gain = self._reading
        # The parts before a bad one are waited for, so that a shorter checkpoint among them stays usable.
        error = next(filter(None, (future.exception() for future in takewhile(Future.done, read.futures))), None)
        if len(read.loaded) == len(read.parts):
            reservation.publish()
            self._reading = None
            stored.note_loaded()
            stored.sequence.usage.note_restored(gain)
            self._stats.count("read", "ok", None, read.bytes, read.progressed - read.started)
            self._payoff.reads.count(read.bytes, read.store_seconds)
        elif error or read.stalled:
            self.abandon()
            self._fail(read, error or NO_ANSWER)

    def _fail(self, read: Read, cause: object) -> None:
        damaged = isinstance(cause, Damaged | OSError) and not isinstance(cause, TimeoutError | ConnectionError)
        seconds = time.monotonic() - read.started
        self._stats.count("read", "rejected" if damaged else "failed", cause, read.bytes, seconds)
        # What was not read may be damaged too, and one write should repair it all.
        suspects = [part for part in read.parts if part not in read.loaded] or read.parts
        if damaged:
            self._index_thread.submit(self._store.reject, suspects)
        elif seconds > SLOW_FAILURE_SECONDS:
            self._stats.pause()
        last = read.parts[-1]
        for stored in self._by_key.values():
            if stored.best == last:
                stored.sequence.usage.note_unreadable(last.stop)
                if damaged:
                    stored.note_damaged(suspects[0].stop)
                else:
                    stored.give_up_reading()


def _length(candidates: list[Part]) -> int:
    return candidates[-1].stop if candidates else 0
