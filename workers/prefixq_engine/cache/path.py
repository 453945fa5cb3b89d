"""A pinned way through the prefix tree, with the KV slots along it."""

import numpy as np

from prefixq_engine.cache.prefix_tree import PrefixTree
from prefixq_engine.cache.slots import NO_SLOTS
from prefixq_engine.tokens import Tokens


class TreePath:
    """Starts at the root of a salt. Nothing on it can be evicted until `leave` is called."""

    def __init__(self, tree: PrefixTree, salt: str | None) -> None:
        """Without a salt, the path has a root of its own, and nothing of it is kept."""
        self._tree = tree
        self._keeps = salt is not None
        self.node = tree.enter(self if salt is None else salt)
        """Where the path ends in the tree."""
        self.slots = NO_SLOTS
        """By position. Those before `node.stop` are the tree's, and the rest are the path's own."""

    def follow(self, tokens: Tokens) -> int:
        """Moves down as far as the tree has `tokens`, and trades own slots for the tree's. Returns that position."""
        start = self.node.stop
        self.node, shared = self._tree.descend(self.node, tokens)
        stop = self.node.stop
        if stop > start:
            self._tree.pool.release(self.slots[start:stop])
            self.slots = np.concatenate([self.slots[:start], shared, self.slots[stop:]])
        return stop

    def allocate(self, count: int) -> None:
        """Takes slots for `count` more positions. The tree must have so many available."""
        self.slots = np.concatenate([self.slots, self._tree.allocate(count)])

    def publish(self, tokens: Tokens) -> None:
        """Gives the tree those of `tokens` that it lacks, with their slots, so that other sequences find them."""
        new = slice(self.follow(tokens), len(tokens))
        self.node = self._tree.extend(self.node, tokens[new], self.slots[new])

    def leave(self) -> None:
        """Frees the path's own slots and unpins the rest. The path may not be used afterwards."""
        self._tree.pool.release(self.slots[self.node.stop :])
        self._tree.leave(self.node, keep=self._keeps)
