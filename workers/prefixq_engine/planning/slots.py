"""Which slots of a pool are in use. A slot holds one token's keys and values, in every layer."""

import numpy as np
from numpy.typing import NDArray

Slots = NDArray[np.int64]
NO_SLOTS: Slots = np.empty(0, np.int64)


class SlotPool:
    """Counts references to `capacity` slots.

    Slots are handed out around a ring. Eviction frees them in nearly the same order, so a prompt usually gets
    consecutive slots, which attention reads in place, and fragmentation does not build up over a long batch.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.free = capacity
        self.references = np.zeros(capacity, np.int32)
        self._cursor = 0

    def allocate(self, count: int) -> Slots:
        assert count <= self.free
        parts = [NO_SLOTS]
        self.free -= count
        while count:
            stop = min(self.capacity, self._cursor + max(2 * count, 4096))
            found = np.flatnonzero(self.references[self._cursor : stop] == 0)[:count] + self._cursor
            self.references[found] = 1
            parts.append(found)
            count -= len(found)
            self._cursor = (stop if count else int(found[-1]) + 1) % self.capacity
        return np.concatenate(parts)

    def release(self, slots: Slots) -> None:
        left = self.references[slots] - 1
        assert (left >= 0).all()
        self.references[slots] = left
        self.free += int((left == 0).sum())
