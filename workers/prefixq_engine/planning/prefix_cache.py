"""The memory of running sequences: what each takes from the tree, adds to it and holds alone."""

import numpy as np

from prefixq_engine.planning.prefix_tree import PrefixTree
from prefixq_engine.planning.sequence import Piece, Sequence
from prefixq_engine.planning.slots import NO_SLOTS, SlotPool

ANSWER_ROOM = 64
"""Slots for an answer are taken so many at a time. Reserving all of `max_tokens` would mostly waste them."""


class PrefixCache:
    def __init__(self, capacity: int) -> None:
        self.pool = SlotPool(capacity)
        self.tree = PrefixTree(self.pool)

    def admit(self, sequence: Sequence) -> bool:
        """Start a sequence behind its longest cached prefix, if there is room for the rest of it."""
        sequence.node = self.tree.enter(sequence if sequence.salt is None else sequence.salt)
        self._follow(sequence, len(sequence.tokens))
        wanted = min(len(sequence.tokens) + ANSWER_ROOM, sequence.most_slots) - len(sequence.slots)
        if wanted > self._available:
            self.release(sequence)
            return False
        self._allocate(sequence, wanted)
        return True

    def prefill(self, sequence: Sequence, most: int) -> Piece:
        """Plan up to `most` tokens. They join the tree now, so that later pieces of the same step share them."""
        stored = self._follow(sequence, len(sequence.tokens))
        # The last token always runs, because logits are not cached.
        start = sequence.position = max(sequence.position, min(stored, len(sequence.tokens) - 1))
        sequence.advance(min(start + most, len(sequence.tokens)))
        self._publish(sequence)
        return Piece(sequence, start, sequence.position, sequence.slots[: sequence.position], stored)

    def decode(self, sequence: Sequence) -> Piece | None:
        """Plan the newest token, if there is room for it."""
        assert sequence.node is not None
        start = sequence.position
        if start == len(sequence.slots):
            if not self._available:
                return None
            self._allocate(sequence, min(ANSWER_ROOM, sequence.most_slots - start, self._available))
        sequence.advance(start + 1)
        return Piece(sequence, start, start + 1, sequence.slots[: start + 1], sequence.node.stop)

    def release(self, sequence: Sequence) -> None:
        """Stop a sequence. What it computed stays cached, for its next turn or for its own return."""
        self._follow(sequence, sequence.position)
        self._publish(sequence)
        assert sequence.node is not None
        self.pool.release(sequence.slots[sequence.node.stop :])
        self.tree.leave(sequence.node, keep=sequence.salt is not None)
        sequence.node, sequence.slots, sequence.position = None, NO_SLOTS, 0

    @property
    def _available(self) -> int:
        return self.pool.free + self.tree.evictable

    def _allocate(self, sequence: Sequence, count: int) -> None:
        self.tree.evict(count - self.pool.free)
        sequence.slots = np.concatenate([sequence.slots, self.pool.allocate(count)])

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

    def _publish(self, sequence: Sequence) -> None:
        assert sequence.node is not None
        new = slice(sequence.node.stop, sequence.position)
        sequence.node = self.tree.extend(sequence.node, sequence.tokens[new], sequence.slots[new])
