"""State that cannot be rewound: a sliding window's last keys and values, or a recurrent layer's matrix.

Both are a few slots of one pool, which a sequence trades for new ones as it moves on. A fork or a snapshot only
counts another reference, and whoever moves on from shared slots writes to fresh ones.
"""

from collections.abc import Collection

import numpy as np

from prefixq_engine.cache.budget import MemoryNeeds
from prefixq_engine.cache.prefix_tree import Node
from prefixq_engine.cache.prompt_trie import PromptTrie
from prefixq_engine.cache.slots import NO_SLOTS, SlotPool, Slots, TaggedPool
from prefixq_engine.cache.snapshots import Snapshots, deepest_snapshot
from prefixq_engine.scheduling.sequence import Sequence, Stage

RUNNING_SHARE = 3 / 4
CHUNK_SHARE = 1 / 8
"""Running sequences, and a chunk of prefill, take more of the pool than this only if no snapshot has to go for it."""


class RollingCache:
    def __init__(self, capacity: int, needs: MemoryNeeds, expected: PromptTrie) -> None:
        self._window = needs.window
        self.reach = needs.reach
        self.pool = TaggedPool(capacity)
        self.snapshots = Snapshots(self.pool, expected)
        # The references of running sequences and of the planned step, apart from those of snapshots.
        self._running = SlotPool(capacity)
        self._left_behind: list[Slots] = []

    def resume(self, sequence: Sequence, node: Node) -> int:
        """Give a sequence the latest state that there is on the way to `node`. Returns where its last snapshot is."""
        position, slots, snapshot_at = self.latest(node)
        self.pool.retain(slots)
        self._running.retain(slots)
        sequence.rolling, sequence.position, sequence.own_from = slots, position, position
        return snapshot_at

    def latest(self, node: Node) -> tuple[int, Slots, int]:
        """The position and slots of the last state on the way to `node`, and the position of the last snapshot."""
        kept = deepest_snapshot(node)
        snapshot_at = kept.stop if kept else 0
        position, slots = snapshot_at, self.snapshots.by_node[kept].slots if kept else NO_SLOTS
        if position < node.stop:
            # Slots that nothing keeps any more serve as well, as long as they have not been written again.
            first = max(0, position - self.reach)
            tags = node.tags_from(first)
            stops = np.arange(first, node.stop) + 1
            intact_from = np.maximum.accumulate(np.where(self.pool.current(tags), first, stops))
            usable = stops[intact_from <= np.maximum(0, stops - self.reach)]
            if len(usable) and usable[-1] > position:
                position = int(usable[-1])
                slots = self.pool.slots(tags[: position - first][-self.reach :])
        return position, slots, snapshot_at

    def reserve(self, sequence: Sequence, running: Collection[Sequence]) -> bool:
        """Give a sequence unwritten slots for the state at its end."""
        count = min(self.reach, len(sequence.tokens))
        if not (self.has_room(running, count) if running else self._free(count, awaited_too=True)):
            return False
        sequence.rolling = self._allocate(count)
        return True

    def has_room(self, sequences: Collection[Sequence], more: int = 0) -> bool:
        """Make room for these to run to their ends together, without giving up what waiting prompts need."""
        # One slot more lets a sequence move on from a state that a snapshot keeps.
        wanted = 1 + more + sum(map(self._growth, sequences))
        limit = self._running.free - self.pool.capacity * (1 - RUNNING_SHARE)
        return self.pool.free >= wanted or (wanted <= limit and self._free(wanted, awaited_too=False))

    def advance(self, sequence: Sequence, rows: int, *, urgent: bool) -> Stage | None:
        """Find slots for up to `rows` more tokens. If `urgent`, even a snapshot that is awaited may go for them."""
        source = sequence.rolling
        if self._window:
            self._free(min(rows, int(self.pool.capacity * CHUNK_SHARE), self._running.free), awaited_too=False)
            if not self._free(1, awaited_too=urgent):
                return None
            rows = min(rows, self.pool.free)
            target = self._allocate(rows)
        else:
            # Giving up the snapshot of this very state helps too, since that spares the copy.
            own = source[self._running.references[source] == 1]
            while not (in_place := 1 in self.pool.references[source]) and not self.pool.free:
                if not self.snapshots.thin(lambda slots: self._idle(slots) or slots[0] in own, awaited_too=urgent):
                    return None
            if in_place:
                self.pool.rewrite(source)
                return Stage(rows, source, source)
            target = self._allocate(1)
        slots = np.concatenate([source, target])
        sequence.rolling = slots[-self.reach :].copy()
        self._left_behind.append(slots[: -self.reach])
        return Stage(rows, source, target)

    def settle(self) -> None:
        """The planned step has run, so the slots that it moved on from may be written again."""
        for slots in self._left_behind:
            self._release(slots)
        self._left_behind.clear()

    def release(self, sequence: Sequence) -> None:
        self._release(sequence.rolling)
        sequence.rolling = NO_SLOTS

    def _growth(self, sequence: Sequence) -> int:
        """The slots that it will take before those that it leaves behind are its own, and so come free."""
        own = sequence.position - sequence.own_from
        return min(sequence.most_slots - sequence.position, max(0, self.reach - own))

    def _free(self, count: int, *, awaited_too: bool) -> bool:
        while self.pool.free < count:
            if count > self._running.free or not self.snapshots.thin(self._idle, awaited_too=awaited_too):
                return False
        return True

    def _idle(self, slots: Slots) -> bool:
        return not self._running.references[slots].all()

    def _allocate(self, count: int) -> Slots:
        slots = self.pool.allocate(count)
        self._running.retain(slots)
        return slots

    def _release(self, slots: Slots) -> None:
        self.pool.release(slots)
        self._running.release(slots)
