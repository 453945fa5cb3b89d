"""Copying a checkpoint between the pools and a store, in background threads, while the engine goes on."""

import threading
import time
from collections.abc import Iterator
from concurrent.futures import Executor
from dataclasses import dataclass

from prefixq_engine.backends.step import ModelState
from prefixq_engine.cache.prefix_state import PrefixState
from prefixq_engine.cache.slots import Slots
from prefixq_engine.checkpoints.format import DTYPES, Shapes, decode, encode, encoded_size
from prefixq_engine.checkpoints.store import Content, Part, Store
from prefixq_engine.numerics import Numerics
from prefixq_engine.state.memory import Overwritten as Overwritten
from prefixq_engine.state.memory import PoolView

STALL_SECONDS = 30
SLOWEST_BYTES_A_SECOND = 2 << 20


@dataclass
class _Transfer:
    store: Store
    state: ModelState
    prefix: PrefixState
    parts: list[Part]
    numerics: Numerics
    """Of the parts. Those that are read may have another precision than the pools."""

    def __post_init__(self) -> None:
        self.started = self.progressed = time.monotonic()
        self.bytes = 0
        self._wait_for_steps = self.state.backend.memory.mark()
        self._dtypes = {
            f"{layer}.{name}": DTYPES[self.numerics.precision]
            for layer, pool in self.state.key_values.items()
            for name in pool.views
        }
        self._largest = max(
            encoded_size(part, self._shapes(part), self._dtypes) for part in (self.parts[0], self.parts[-1])
        )

    @property
    def stalled(self) -> bool:
        return time.monotonic() > self.progressed + STALL_SECONDS + self._largest / SLOWEST_BYTES_A_SECOND

    def _views(self, part: Part) -> Iterator[tuple[str, PoolView, Slots]]:
        for name, view in self.state.views().items():
            if part.resumes or not view.rolls:
                yield name, view, self.prefix.rolling if view.rolls else self.prefix.slots[part.start : part.stop]

    def _shapes(self, part: Part) -> Shapes:
        return {name: view.shape(len(slots)) for name, view, slots in self._views(part)}


class Write(_Transfer):
    """Holds no slot, so it never keeps the engine waiting. After each copy it checks that none was given away."""

    def run(self) -> None:
        self.started = self.progressed = time.monotonic()
        # The resume object goes first, because rolling state is the first to be overwritten.
        parts = [self.parts[-1], *self.parts[:-1]]
        self.store.write({part: encoded_size(part, self._shapes(part), self._dtypes) for part in parts}, self._content)
        self.progressed = time.monotonic()

    def _content(self, part: Part) -> Content:
        self._wait_for_steps()
        arrays = {name: view.export(slots) for name, view, slots in self._views(part)}
        if not self.prefix.intact(part.start, part.stop, rolling=part.resumes):
            raise Overwritten
        content = encode(part, arrays)
        self.bytes += sum(map(len, content))
        self.progressed = time.monotonic()
        return content


class Read(_Transfer):
    """Fills slots that are reserved for it and that nothing else can reach, so a failure leaves no trace."""

    def start(self, threads: Executor) -> None:
        self._copying = {part: threading.Lock() for part in self.parts}
        self._abandoned = False
        self.loaded: set[Part] = set()
        self.futures = [threads.submit(self._load, part) for part in self.parts]

    def abandon(self) -> None:
        """Once this returns, no thread writes to the slots."""
        self._abandoned = True
        for lock in self._copying.values():
            with lock:
                pass

    def _load(self, part: Part) -> None:
        if self._abandoned:
            return
        content = self.store.read(part)
        arrays = decode(content, part, self._shapes(part), self._dtypes)
        self._wait_for_steps()  # One of them may still read the slots for their last owner.
        with self._copying[part]:
            if self._abandoned:
                return
            for name, view, slots in self._views(part):
                # The first positions may be in the tree already, where others read them.
                view.restore(slots, arrays[name], skip=0 if view.rolls else max(0, self.prefix.cached - part.start))
            self.bytes, self.progressed = self.bytes + len(content), time.monotonic()
            self.loaded.add(part)
