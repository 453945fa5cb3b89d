"""Copies a checkpoint between the pools and a store, in background threads, while the engine goes on."""

import threading
import time
from collections.abc import Iterator
from concurrent.futures import Executor

from prefixq_engine.cache.slots import Slots
from prefixq_engine.checkpoints.format import DTYPES, Shapes, decode, encode, encoded_size
from prefixq_engine.checkpoints.prefixes import PrefixSlots
from prefixq_engine.checkpoints.store import Content, Part, Store
from prefixq_engine.numerics import Numerics
from prefixq_engine.state.memory import Overwritten, PoolView
from prefixq_engine.state.pools import ModelState

STALL_SECONDS = 30
SLOWEST_BYTES_A_SECOND = 2 << 20


class _Transfer:
    def __init__(
        self, store: Store, state: ModelState, prefix: PrefixSlots, parts: list[Part], numerics: Numerics
    ) -> None:
        """`numerics` are those of the parts, which may have another precision than the pools."""
        self._store = store
        self._state = state
        self._prefix = prefix
        self.parts = parts
        self.bytes = 0
        self.started = self.progressed = time.monotonic()
        self._mark = state.memory.mark()
        self._waited = 0.0
        self._dtypes = dict.fromkeys(state.kv_names(), DTYPES[numerics.precision])
        self._largest_bytes = max(self._size(parts[0]), self._size(parts[-1]))

    @property
    def stalled(self) -> bool:
        """Whether no part has been done for far longer than the slowest store would need."""
        return time.monotonic() > self.progressed + STALL_SECONDS + self._largest_bytes / SLOWEST_BYTES_A_SECOND

    @property
    def store_seconds(self) -> float:
        """Its time so far, less the wait for the device's steps, which says nothing about the store."""
        return self.progressed - self.started - self._waited

    def _wait_for_steps(self) -> None:
        """Those that had been launched when the transfer was made. Threads wait side by side, so the longest counts."""
        start = time.monotonic()
        self._mark()
        seconds = time.monotonic() - start
        self._waited = max(self._waited, seconds)

    def _views(self, part: Part) -> Iterator[tuple[str, PoolView, Slots]]:
        """Each tensor of a part, with the slots that hold it."""
        for name, view in self._state.views().items():
            if not view.rolls:
                yield name, view, self._prefix.slots[part.start : part.stop]
            elif part.resumes:
                yield name, view, self._prefix.rolling

    def _shapes(self, part: Part) -> Shapes:
        return {name: view.shape(len(slots)) for name, view, slots in self._views(part)}

    def _size(self, part: Part) -> int:
        return encoded_size(part, self._shapes(part), self._dtypes)


class Write(_Transfer):
    """Holds no slot, so it never keeps the engine waiting. After each copy it checks that none was given away."""

    def run(self) -> None:
        """Raises Overwritten if the engine needed a slot first, and whatever the store raises."""
        self.started = self.progressed = time.monotonic()
        *blocks, resume = self.parts
        # The resume object goes first, because rolling state is the first to be overwritten.
        self._store.write({part: self._size(part) for part in (resume, *blocks)}, self._content)
        self.progressed = time.monotonic()

    def _content(self, part: Part) -> Content:
        self._wait_for_steps()
        arrays = {name: view.export(slots) for name, view, slots in self._views(part)}
        if not self._prefix.intact(part.start, part.stop, rolling=part.resumes):
            raise Overwritten
        content = encode(part, arrays)
        self.bytes += sum(map(len, content))
        self.progressed = time.monotonic()
        return content


class Read(_Transfer):
    """Starts at once. It fills slots that nothing else can reach, so a failure leaves no trace."""

    def __init__(
        self,
        store: Store,
        state: ModelState,
        prefix: PrefixSlots,
        parts: list[Part],
        numerics: Numerics,
        threads: Executor,
    ) -> None:
        super().__init__(store, state, prefix, parts, numerics)
        self._copying = {part: threading.Lock() for part in parts}
        self._abandoned = False
        self.loaded: set[Part] = set()
        self.futures = [threads.submit(self._load, part) for part in parts]

    def abandon(self) -> None:
        """Once this returns, no thread writes to the slots."""
        self._abandoned = True
        for lock in self._copying.values():
            with lock:
                pass

    def _load(self, part: Part) -> None:
        if self._abandoned:
            return
        content = self._store.read(part)
        arrays = decode(content, part, self._shapes(part), self._dtypes)
        self._wait_for_steps()  # One of them may still read the slots for their last owner.
        # The first positions may be in the tree already, where others read them.
        in_tree = max(0, self._prefix.cached - part.start)
        with self._copying[part]:
            if self._abandoned:
                return
            for name, view, slots in self._views(part):
                view.restore(slots, arrays[name], skip=0 if view.rolls else in_tree)
            self.bytes += len(content)
            self.progressed = time.monotonic()
            self.loaded.add(part)
