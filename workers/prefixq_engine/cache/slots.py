"""Which slots of a pool are in use. A slot holds one unit of state, in every layer of its kind."""

import numpy as np
from numpy.typing import NDArray

Slots = NDArray[np.int64]
NO_SLOTS: Slots = np.empty(0, np.int64)

Tags = NDArray[np.int64]
"""A tag names a slot with what it holds now. It keeps nothing alive, and expires when the slot is rewritten."""
NO_TAG = -1


class SlotPool:
    """Counts references to `capacity` slots.

    Slots are handed out around a ring. Eviction frees them in nearly the same order, so a prompt usually gets
    consecutive slots, which attention reads in place, and fragmentation does not build up over a long batch.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.free = capacity
        self.references = np.zeros(capacity, np.int32)
        self._next = 0

    @property
    def used(self) -> int:
        return self.capacity - self.free

    def allocate(self, count: int) -> Slots:
        """Returns so many free slots, each with one reference."""
        assert count <= self.free
        parts = [NO_SLOTS]
        self.free -= count
        while count:
            stop = min(self.capacity, self._next + max(2 * count, 4096))
            found = np.flatnonzero(self.references[self._next : stop] == 0)[:count] + self._next
            self.references[found] = 1
            parts.append(found)
            count -= len(found)
            self._next = (stop if count else int(found[-1]) + 1) % self.capacity
        return np.concatenate(parts)

    def retain(self, slots: Slots) -> None:
        """Adds a reference to each of these distinct slots."""
        before = self.references[slots]
        self.references[slots] = before + 1
        self.free -= len(slots) - int(np.count_nonzero(before))

    def release(self, slots: Slots) -> None:
        """Takes a reference from each. A slot without any is free."""
        left = self.references[slots] - 1
        assert (left >= 0).all()
        self.references[slots] = left
        self.free += len(slots) - int(np.count_nonzero(left))


class TaggedPool(SlotPool):
    """A released slot keeps its contents until the ring comes round to it. Until then, its tag can take it back."""

    def __init__(self, capacity: int) -> None:
        super().__init__(capacity)
        self._writes = np.zeros(capacity, np.int64)

    def allocate(self, count: int) -> Slots:
        slots = super().allocate(count)
        self.rewrite(slots)
        return slots

    def rewrite(self, slots: Slots) -> None:
        """Expires their tags. Call before their contents change."""
        self._writes[slots] += 1

    def tags(self, slots: Slots) -> Tags:
        return self._writes[slots] * self.capacity + slots

    def slots(self, tags: Tags) -> Slots:
        return tags % self.capacity

    def current(self, tags: Tags) -> NDArray[np.bool_]:
        """For each tag, whether its slot still holds what it held then."""
        return np.equal(self.tags(self.slots(tags)), tags)
