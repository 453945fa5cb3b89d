"""Rolling state, which cannot be rewound: a sliding window's last keys and values, or a recurrent layer's matrix.

Both are a few slots of one pool, which a sequence trades for new ones as it moves on. A fork or a snapshot only
counts another reference, and whoever moves on from shared slots writes to fresh ones.
"""

from typing import NamedTuple

import numpy as np

from prefixq_engine.cache.budget import MemoryNeeds
from prefixq_engine.cache.prefix_tree import Node
from prefixq_engine.cache.prompt_trie import PromptTrie
from prefixq_engine.cache.slots import NO_SLOTS, SlotPool, Slots, TaggedPool
from prefixq_engine.cache.snapshots import Snapshots, deepest_snapshot

RUNNING_SHARE = 3 / 4
"""Running sequences take more of the pool than this only if no snapshot has to go for it."""
CHUNK_SHARE = 1 / 8
"""Likewise for one chunk of prefill."""


class Stage(NamedTuple):
    """Rows that take rolling state from some slots to others. A piece is cut into stages at its snapshots."""

    rows: int
    source: Slots
    """The window before the first row, or the one recurrent slot. Empty at the start of a sequence."""
    target: Slots
    """A window slot for each row, or the recurrent slot that gets the state after the last. That may be the source."""


class RollingState(NamedTuple):
    position: int
    slots: Slots
    snapshot_position: int
    """That of the last snapshot up to `position`, or 0."""


class RollingCache:
    def __init__(self, capacity: int, needs: MemoryNeeds, expected: PromptTrie) -> None:
        self._window = needs.window
        self._reach = needs.reach
        self.pool = TaggedPool(capacity)
        self.snapshots = Snapshots(self.pool, expected)
        self._running = SlotPool(capacity)
        """The references of running sequences and of the planned step, without those of snapshots."""
        self._left_behind: list[Slots] = []

    def latest(self, node: Node) -> RollingState:
        """The last state that there is on the way to `node`. Call `hold` to keep it."""
        kept = deepest_snapshot(node)
        state = RollingState(0, NO_SLOTS, 0)
        if kept is not None:
            state = RollingState(kept.stop, self.snapshots.by_node[kept].slots, kept.stop)
        if state.position == node.stop:
            return state

        # Slots that nothing keeps any more serve as well, as long as they have not been written again.
        first = max(0, state.position - self._reach)
        tags = node.tags_from(first)
        stops = np.arange(first, node.stop) + 1
        intact_from = np.maximum.accumulate(np.where(self.pool.current(tags), first, stops))
        usable = stops[intact_from <= np.maximum(0, stops - self._reach)]
        if len(usable) == 0 or usable[-1] <= state.position:
            return state
        position = int(usable[-1])
        slots = self.pool.slots(tags[: position - first][-self._reach :])
        return RollingState(position, slots, state.snapshot_position)

    def tag(self, node: Node, stop: int, slots: Slots) -> None:
        """Notes in the tree that the positions just before `stop` are in these slots, so that `latest` finds them."""
        node.tag(stop - len(slots), self.pool.tags(slots))

    def hold(self, slots: Slots) -> None:
        """Keeps slots for a running sequence, until `release`."""
        self.pool.retain(slots)
        self._running.retain(slots)

    def allocate(self, count: int) -> Slots:
        """Holds so many free slots."""
        slots = self.pool.allocate(count)
        self._running.retain(slots)
        return slots

    def release(self, slots: Slots) -> None:
        self.pool.release(slots)
        self._running.release(slots)

    def make_room(self, count: int) -> bool:
        """Frees `count` slots if it can, without giving up a snapshot that a waiting prompt needs."""
        wanted = count + 1  # One more lets a sequence move on from a state that a snapshot keeps.
        if self.pool.free >= wanted:
            return True
        limit = self._running.free - self.pool.capacity * (1 - RUNNING_SHARE)
        return wanted <= limit and self.free_up(wanted, awaited_too=False)

    def free_up(self, count: int, *, awaited_too: bool) -> bool:
        """Gives up snapshots until `count` slots are free. Returns whether that was possible."""
        while self.pool.free < count:
            if count > self._running.free or not self.snapshots.evict(self._frees_any, awaited_too=awaited_too):
                return False
        return True

    def advance(self, source: Slots, rows: int, *, urgent: bool) -> tuple[Stage, Slots] | None:
        """Finds slots for up to `rows` tokens behind the held state `source`, or returns None.

        Returns the stage, and the state after it, which is held in place of `source`. If `urgent`, even a snapshot
        that a waiting prompt needs may go for them.
        """
        if self._window:
            self.free_up(min(rows, int(self.pool.capacity * CHUNK_SHARE), self._running.free), awaited_too=False)
            if not self.free_up(1, awaited_too=urgent):
                return None
            rows = min(rows, self.pool.free)
            target = self.allocate(rows)
        elif self._is_only_holder(source) or self._make_room_to_write(source, urgent):
            self.pool.rewrite(source)
            return Stage(rows, source, source), source
        elif self.pool.free:
            target = self.allocate(1)
        else:
            return None
        slots = np.concatenate([source, target])
        self._left_behind.append(slots[: -self._reach])
        return Stage(rows, source, target), slots[-self._reach :].copy()

    def settle(self) -> None:
        """Releases the slots that the planned step moved on from. Call when it has run."""
        for slots in self._left_behind:
            self.release(slots)
        self._left_behind.clear()

    def _make_room_to_write(self, source: Slots, urgent: bool) -> bool:
        """Gives up snapshots until a slot is free, or this recurrent state is unshared. Returns whether it is that."""
        unshared = source[self._running.references[source] == 1]

        def helps(slots: Slots) -> bool:  # Giving up the snapshot of this very state spares the copy.
            return self._frees_any(slots) or slots[0] in unshared

        while not self._is_only_holder(source) and not self.pool.free:
            if not self.snapshots.evict(helps, awaited_too=urgent):
                break
        return self._is_only_holder(source)

    def _is_only_holder(self, source: Slots) -> bool:
        return len(source) == 1 and self.pool.references[source[0]] == 1

    def _frees_any(self, snapshot_slots: Slots) -> bool:
        return not self._running.references[snapshot_slots].all()
