"""The memory of running sequences: what each takes from the tree, adds to it and holds alone."""

from collections.abc import Collection

import numpy as np

from prefixq_engine.planning.budget import Needs, PoolSizes
from prefixq_engine.planning.history import History, Miss
from prefixq_engine.planning.placement import Place, Placement
from prefixq_engine.planning.prefix_tree import Node, PrefixTree
from prefixq_engine.planning.prompt_trie import PromptTrie
from prefixq_engine.planning.rolling import RollingCache
from prefixq_engine.planning.sequence import Piece, Sequence, Stage
from prefixq_engine.planning.slots import NO_SLOTS, SlotPool, Slots

ANSWER_ROOM = 64
"""Slots for an answer are taken so many at a time. Reserving all of `max_tokens` would mostly waste them."""


class PrefixCache:
    def __init__(self, needs: Needs, sizes: PoolSizes) -> None:
        self._needs = needs
        self.expected = PromptTrie()
        """The prompts that wait, here or in the queue, each without its last token."""
        self._history = History()
        self.reset(sizes)

    def reset(self, sizes: PoolSizes) -> None:
        """Start over with empty pools. Nothing may be running."""
        self.sizes = sizes
        self.pool = SlotPool(sizes.tokens)
        self.rolling = RollingCache(sizes.rolling, self._needs, self.expected) if sizes.rolling else None
        self.tree = PrefixTree(self.pool, self.rolling.snapshots.drop if self.rolling else lambda _: None)

    def admit(self, sequence: Sequence, running: Collection[Sequence]) -> bool:
        """Start a sequence behind the longest prefix that it can go on from, if there is room for the rest of it."""
        sequence.node = self.tree.enter(sequence if sequence.salt is None else sequence.salt)
        # The last token always runs, because logits are not cached.
        shared = sequence.position = self._follow(sequence, len(sequence.tokens) - 1)
        node = sequence.node
        self._follow(sequence, len(sequence.tokens))
        wanted = min(len(sequence.tokens) + ANSWER_ROOM, sequence.most_slots) - len(sequence.slots)
        fits, snapshot_at = wanted <= self._available, 0
        if fits and self.rolling:
            snapshot_at = self.rolling.resume(sequence, node)
            fits = not running or self.rolling.has_room([*running, sequence])
        if not fits:
            self._leave(sequence)
            return False
        self._allocate(sequence, wanted)
        earlier = self._history.forks(sequence.salt, sequence.tokens[:-1])
        if not sequence.furthest:
            sequence.missed = _explain(sequence.position, node, earlier[-1].position if earlier else 0)
        if self.rolling and sequence.salt is not None:
            self.rolling.snapshots.visit(node)
            sequence.placement = Placement(sequence.prompt_length, sequence.messages, earlier, shared, snapshot_at)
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
            self._history.add(sequence.salt, sequence.tokens[: sequence.position])
        self._leave(sequence)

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

    def _leave(self, sequence: Sequence) -> None:
        assert sequence.node is not None
        if self.rolling:
            self.rolling.release(sequence)
        self.pool.release(sequence.slots[sequence.node.stop :])
        self.tree.leave(sequence.node, keep=sequence.salt is not None)
        sequence.node, sequence.slots, sequence.position, sequence.placement = None, NO_SLOTS, 0, None


def _explain(start: int, cached: Node, computed: int) -> dict[Miss, int]:
    """A sequence starts at `start`, the tree has it up to `cached`, and earlier work had it up to `computed`."""
    lost = max([start, *(node.stop for node in cached.upwards() if node.lost_snapshot)])
    tokens = {
        Miss.OVER_BUDGET: lost - start,
        Miss.NO_SNAPSHOT: cached.stop - lost,
        Miss.EVICTED: computed - cached.stop,
    }
    return {reason: count for reason, count in tokens.items() if count > 0}
