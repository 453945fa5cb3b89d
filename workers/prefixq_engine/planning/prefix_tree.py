"""The radix tree of the prefixes whose keys and values are cached, exact to the token."""

from collections import OrderedDict
from collections.abc import Hashable, Iterator

import numpy as np

from prefixq_engine.planning.slots import NO_SLOTS, SlotPool, Slots
from prefixq_engine.tokens import Tokens, as_tokens, common_length


class Node:
    """The tokens at positions `start` to `stop` of every prefix that passes through here, and their slots."""

    __slots__ = ("children", "parent", "pins", "salt", "slots", "start", "tokens")

    def __init__(self, parent: "Node | None", salt: Hashable, start: int, tokens: Tokens, slots: Slots) -> None:
        self.parent = parent
        self.salt = salt
        self.start = start
        self.tokens = tokens
        self.slots = slots
        self.children: dict[int, Node] = {}
        self.pins = 0
        """How many running sequences stand at this node or below it."""

    @property
    def stop(self) -> int:
        return self.start + len(self.tokens)

    def upwards(self) -> Iterator["Node"]:
        node: Node | None = self
        while node is not None:
            yield node
            node = node.parent


class PrefixTree:
    """A sequence enters at a root, moves down, and leaves. Its path is pinned meanwhile; the rest may be evicted."""

    def __init__(self, pool: SlotPool) -> None:
        self._pool = pool
        self._roots: dict[Hashable, Node] = {}
        # Least recently used first. A path is unpinned from its end, so the first entry is always a leaf.
        self._idle: OrderedDict[Node, None] = OrderedDict()
        self.evictable = 0

    def enter(self, salt: Hashable) -> Node:
        """Prefixes under different salts never meet."""
        if salt not in self._roots:
            self._roots[salt] = Node(None, salt, 0, as_tokens([]), NO_SLOTS)
        self._pin(self._roots[salt])
        return self._roots[salt]

    def descend(self, node: Node, tokens: Tokens) -> tuple[Node, Slots]:
        """Follow the whole sequence `tokens` from `node` as far as it is cached. Also returns the slots passed."""
        passed = [NO_SLOTS]
        while node.stop < len(tokens) and (child := node.children.get(int(tokens[node.stop]))):
            length = common_length(child.tokens, tokens[node.stop :])
            node = child if length == len(child.tokens) else self._split(child, length)
            self._pin(node)
            passed.append(node.slots)
        return node, np.concatenate(passed)

    def extend(self, node: Node, tokens: Tokens, slots: Slots) -> Node:
        """Add tokens behind `node`, where `descend` stopped. The tree takes over their slots."""
        if not len(tokens):
            return node
        if node.parent is not None and node.pins == 1 and not node.children:
            node.tokens, node.slots = np.concatenate([node.tokens, tokens]), np.concatenate([node.slots, slots])
            return node
        child = node.children[int(tokens[0])] = Node(node, node.salt, node.stop, tokens.copy(), slots.copy())
        self._pin(child)
        return child

    def leave(self, node: Node, *, keep: bool) -> None:
        """Unpin a path. Without `keep`, drop whatever of it nothing else leads through."""
        for step in node.upwards():
            step.pins -= 1
            if step.pins:
                continue
            if step.children or (keep and step.parent is not None):
                self._idle[step] = None
                self.evictable += len(step.tokens)
            else:
                self._remove(step)

    def evict(self, count: int) -> None:
        """Free `count` slots, if so many are evictable, from the ends of the least recently used prefixes."""
        while self._idle:
            node = next(iter(self._idle))
            taken = min(max(count, 0), len(node.tokens))
            count -= taken
            self.evictable -= taken
            if kept := len(node.tokens) - taken:
                self._pool.release(node.slots[kept:])
                node.tokens, node.slots = node.tokens[:kept], node.slots[:kept]
                return
            del self._idle[node]
            self._remove(node)

    def nodes(self) -> Iterator[Node]:
        pending = list(self._roots.values())
        while pending:
            node = pending.pop()
            pending += node.children.values()
            yield node

    def _pin(self, node: Node) -> None:
        node.pins += 1
        if node in self._idle:
            del self._idle[node]
            self.evictable -= len(node.tokens)

    def _split(self, node: Node, length: int) -> Node:
        """Returns the new upper part. `node` remains the lower one, since sequences may stand at its end."""
        assert node.parent is not None
        upper = Node(node.parent, node.salt, node.start, node.tokens[:length].copy(), node.slots[:length].copy())
        upper.pins = node.pins
        node.parent.children[int(node.tokens[0])] = upper
        upper.children[int(node.tokens[length])] = node
        node.parent, node.start, node.tokens, node.slots = upper, upper.stop, node.tokens[length:], node.slots[length:]
        if not node.pins:
            self._idle[upper] = None
        return upper

    def _remove(self, node: Node) -> None:
        assert not node.children
        self._pool.release(node.slots)
        if node.parent is None:
            del self._roots[node.salt]
        else:
            del node.parent.children[int(node.tokens[0])]
