"""The memory of running sequences: what each takes from the tree, adds to it and holds alone."""

from collections.abc import Collection

import numpy as np

from prefixq_engine.cache.budget import MemoryNeeds, PoolSizes
from prefixq_engine.cache.history import History, Miss
from prefixq_engine.cache.placement import Place, Placement
from prefixq_engine.cache.prefix_state import PrefixState
from prefixq_engine.cache.prefix_tree import Node, PrefixTree
from prefixq_engine.cache.prompt_trie import PromptTrie
from prefixq_engine.cache.rolling import RollingCache
from prefixq_engine.cache.slots import NO_SLOTS, Slots, TaggedPool
from prefixq_engine.scheduling.sequence import Piece, Sequence, Stage

ANSWER_ROOM = 64
"""Slots for an answer are taken so many at a time. Reserving all of `max_tokens` would mostly waste them."""


class PrefixCache:
    def __init__(self, needs: MemoryNeeds, sizes: PoolSizes) -> None:
        self._needs = needs
        self.expected = PromptTrie()
        """The prompts that wait, here or in the queue, each without its last token."""
        self.history = History()
        self.reset(sizes)

    def reset(self, sizes: PoolSizes) -> None:
        """Start over with empty pools. Nothing may be running."""
        self.sizes = sizes
        self.pool = TaggedPool(sizes.tokens)
        self.rolling = RollingCache(sizes.rolling, self._needs, self.expected) if sizes.rolling else None
        self.tree = PrefixTree(self.pool, self.rolling.snapshots.drop if self.rolling else lambda _: None)

    def admit(self, sequence: Sequence, running: Collection[Sequence]) -> bool:
        """Start a sequence behind the longest prefix that it can go on from, if there is room for the rest of it."""
        # The last token always runs, because logits are not cached.
        node = self._enter(sequence, len(sequence.tokens) - 1)
        sequence.shared = sequence.position = node.stop
        self._follow(sequence, len(sequence.tokens))
        wanted = min(len(sequence.tokens) + ANSWER_ROOM, sequence.most_slots) - len(sequence.slots)
        fits, snapshot_at = wanted <= self._available, 0
        if fits and self.rolling:
            snapshot_at = self.rolling.resume(sequence, node)
            fits = not running or self.rolling.has_room([*running, sequence])
        if not fits:
            self.withdraw(sequence)
            return False
        self._allocate(sequence, wanted)
        earlier = self.history.forks(sequence.salt, sequence.tokens[:-1])
        if not sequence.furthest:
            sequence.missed = _explain(sequence, node, earlier[-1].position if earlier else 0)
        if self.rolling and sequence.salt is not None:
            self.rolling.snapshots.visit(node)
            guesses = sorted({*sequence.messages, sequence.unreadable})
            sequence.placement = Placement(sequence.prompt_length, guesses, earlier, node.stop, snapshot_at)
        return True

    def prefill(self, sequence: Sequence, most: int, *, alone: bool) -> Piece | None:
        """Plan up to `most` tokens. They join the tree now, so that later pieces of the same step share them."""
        stored = self._follow(sequence, len(sequence.tokens))
        if self.rolling is None:
            sequence.position = max(sequence.position, min(stored, len(sequence.tokens) - 1))
        start, stop = sequence.position, min(sequence.position + most, len(sequence.tokens))
        if sequence.placement:
            sequence.placement.expect(self.expected.forks(sequence.salt, sequence.tokens))
        stages: list[Stage] = []
        while True:
            place = sequence.placement.next(sequence.position, stop) if sequence.placement else None
            goal = place.position if place else stop
            if goal > sequence.position:
                if not self._advance(sequence, goal, stages, urgent=alone and not stages):
                    break
                self._publish(sequence, stages[-1].target if stages else NO_SLOTS)
            if place is None or sequence.position < goal:
                break
            self._snapshot(sequence, place)
        stop = sequence.position
        return Piece(sequence, start, stop, sequence.slots[:stop], stored, stages) if stop > start else None

    def decode(self, sequence: Sequence) -> Piece | None:
        """Plan the newest token, if there is room for it."""
        start = sequence.position
        if sequence.placement and sequence.placement.rung_at(start):
            self._publish(sequence, sequence.rolling)
            self._snapshot(sequence, Place(start))
        if start == len(sequence.slots):
            if not self._available:
                return None
            self._allocate(sequence, min(ANSWER_ROOM, sequence.most_slots - start, self._available))
        stages: list[Stage] = []
        if not self._advance(sequence, start + 1, stages, urgent=True):
            return None
        assert sequence.node is not None
        return Piece(sequence, start, start + 1, sequence.slots[: start + 1], sequence.node.stop, stages)

    def keep_state(self, sequence: Sequence) -> None:
        """Others will go on from exactly where a running sequence stands."""
        self._snapshot(sequence, Place(sequence.position))

    def settle(self) -> None:
        """Call when the planned pieces have run."""
        if self.rolling:
            self.rolling.settle()

    def release(self, sequence: Sequence) -> None:
        """Stop a sequence. What it computed stays cached, for its next turn or for its own return."""
        self._publish(sequence, sequence.rolling)
        if sequence.placement and sequence.position and not sequence.placement.in_ticket(sequence.position):
            self._snapshot(sequence, Place(sequence.position, end=True))
        if sequence.salt is not None:
            self.history.add(sequence.salt, sequence.tokens[: sequence.position])
        self.withdraw(sequence)

    def make_inexact(self, sequence: Sequence) -> None:
        """Move a waiting sequence to the tree of inexact state, which no exact sequence ever reads."""
        assert sequence.entry is not None
        self.expected.remove(sequence.entry)
        sequence.inexact = True
        sequence.salt = f"\0inexact {sequence.salt}"
        sequence.entry = self.expected.add(sequence.salt, sequence.tokens[:-1])

    def reach(self, prefix: Sequence) -> int:
        """How much of a prefix memory can give."""
        node = self._enter(prefix, len(prefix.tokens))
        prefix.position = node.stop
        if self.rolling:
            self.rolling.resume(prefix, node)
        position = prefix.position
        self.withdraw(prefix)
        return position

    def reserve(self, prefix: Sequence, running: Collection[Sequence], *, first: bool) -> PrefixState | None:
        """Take slots to restore a prefix into. Then call `publish_restored` or `withdraw`.

        Unless its job is the `first` in line, it leaves half of the room to those before it.
        """
        cached = self._enter(prefix, len(prefix.tokens)).stop
        wanted = len(prefix.tokens) - cached
        if wanted > self._available // (1 if first else 2) or not (
            self.rolling is None or ((first or running) and self.rolling.reserve(prefix, running))
        ):
            self.withdraw(prefix)
            return None
        self._allocate(prefix, wanted)
        return self._state(prefix.slots, prefix.rolling, cached)

    def publish_restored(self, prefix: Sequence) -> None:
        prefix.position = len(prefix.tokens)
        self._publish(prefix, prefix.rolling)
        if self.rolling and prefix.node:
            self.rolling.snapshots.take(prefix.node, prefix.rolling, end=True)
        self.withdraw(prefix)

    def forks(self, sequence: Sequence) -> set[int]:
        """The positions at which others, past or waiting, part from a running sequence."""
        assert sequence.node is not None
        expected = (fork.position for fork in self.expected.forks(sequence.salt, sequence.tokens))
        found = 0 if sequence.restored else sequence.shared
        return {found, *expected, *(node.stop for node in sequence.node.upwards() if len(node.children) > 1)}

    def state_before(self, sequence: Sequence, position: int) -> PrefixState:
        """The longest prefix of a running sequence, up to `position`, whose whole state is in memory."""
        assert sequence.node is not None
        rolling = NO_SLOTS
        if self.rolling:
            position, rolling, _ = self.rolling.latest(self.tree.cut(sequence.node, position))
        return self._state(sequence.slots[:position], rolling)

    def _state(self, slots: Slots, rolling: Slots, cached: int = 0) -> PrefixState:
        return PrefixState(self.pool, slots, self.rolling.pool if self.rolling else self.pool, rolling, cached)

    def _enter(self, sequence: Sequence, limit: int) -> Node:
        sequence.node = self.tree.enter(sequence if sequence.salt is None else sequence.salt)
        self._follow(sequence, limit)
        return sequence.node

    @property
    def _available(self) -> int:
        return self.pool.free + self.tree.evictable

    def _allocate(self, sequence: Sequence, count: int) -> None:
        self.tree.evict(count - self.pool.free)
        sequence.slots = np.concatenate([sequence.slots, self.pool.allocate(count)])

    def _advance(self, sequence: Sequence, goal: int, stages: list[Stage], *, urgent: bool) -> bool:
        """Move towards `goal`, as far as there are rolling slots for it. Returns whether there were any."""
        if self.rolling:
            if (stage := self.rolling.advance(sequence, goal - sequence.position, urgent=urgent)) is None:
                return False
            stages.append(stage)
            goal = sequence.position + stage.rows
        sequence.advance(goal)
        return True

    def _follow(self, sequence: Sequence, limit: int) -> int:
        """Move down the tree as far as it has the first `limit` tokens, trading own slots for the tree's."""
        assert sequence.node is not None
        start = sequence.node.stop
        sequence.node, shared = self.tree.descend(sequence.node, sequence.tokens[:limit])
        stop = sequence.node.stop
        if stop > start:
            self.pool.release(sequence.slots[start:stop])
            sequence.slots = np.concatenate([sequence.slots[:start], shared, sequence.slots[stop:]])
        return stop

    def _publish(self, sequence: Sequence, latest: Slots) -> None:
        """Put all that is computed into the tree, and tag the last positions with the `latest` rolling slots."""
        self._follow(sequence, sequence.position)
        assert sequence.node is not None
        new = slice(sequence.node.stop, sequence.position)
        sequence.node = self.tree.extend(sequence.node, sequence.tokens[new], sequence.slots[new])
        if self.rolling:
            sequence.node.tag(sequence.position - len(latest), self.rolling.pool.tags(latest))

    def _snapshot(self, sequence: Sequence, place: Place) -> None:
        if self.rolling and sequence.node and sequence.placement:
            self.rolling.snapshots.take(self.tree.cut(sequence.node, place.position), sequence.rolling, end=place.end)
            sequence.placement.taken(place.position)
            sequence.own_from = place.position

    def withdraw(self, sequence: Sequence) -> None:
        """Take back all that a sequence holds, and add nothing to the tree."""
        assert sequence.node is not None
        if self.rolling:
            self.rolling.release(sequence)
        self.pool.release(sequence.slots[sequence.node.stop :])
        self.tree.leave(sequence.node, keep=sequence.salt is not None)
        sequence.node, sequence.slots, sequence.position, sequence.placement = None, NO_SLOTS, 0, None


def _explain(sequence: Sequence, cached: Node, computed: int) -> dict[Miss, int]:
    """The tree has a starting sequence up to `cached`, and earlier work had it up to `computed`."""
    start, stored = sequence.position, min(sequence.unreadable, sequence.prompt_length - 1)
    lost = max([start, *(node.stop for node in cached.upwards() if node.lost_snapshot)])
    tokens = {
        Miss.OVER_BUDGET: lost - start,
        Miss.NO_SNAPSHOT: cached.stop - lost,
        Miss.EVICTED: computed - cached.stop,
        Miss.CHECKPOINT_FAILED: stored - max(computed, cached.stop),
    }
    return {reason: count for reason, count in tokens.items() if count > 0}
