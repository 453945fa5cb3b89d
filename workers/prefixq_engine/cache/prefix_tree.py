"""The radix tree of the prefixes whose keys and values are cached, exact to the token."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from prefixq_engine.cache.slots import NO_SLOTS, NO_TAG, SlotPool, Slots, Tags
from prefixq_engine.tokens import Tokens, as_tokens, common_length


class Ancestor(NamedTuple):
    """A node, as it was at some time. Plans hold these in place of the nodes themselves."""

    identity: int
    """Equal for two sequences at one time if they pass through the same node."""
    stop: int


class Node:
    """The tokens at positions `start` to `stop` of every prefix that passes through here, and their slots."""

    __slots__ = "children has_snapshot lost_snapshot mark parent pins salt slots start stop tags tokens".split()

    def __init__(self, parent: "Node | None", salt: Hashable, start: int, tokens: Tokens, slots: Slots) -> None:
        self.parent = parent
        self.salt = salt
        self.start = start
        self._set_stop(start + len(tokens))
        self.tokens = tokens
        self.slots = slots
        self.tags: Tags = np.full(len(tokens), NO_TAG)
        """By token: the rolling slot that it was written to, which may have been given to another since."""
        self.has_snapshot = False
        self.lost_snapshot = False
        """Whether the snapshot at its end was given up for lack of memory."""
        self.children: dict[int, Node] = {}
        self.pins = 0
        """How many running sequences stand at this node or below it."""

    def ancestors(self) -> tuple[Ancestor, ...]:
        """From the root to this node."""
        marks = [self.mark]
        node = self.parent
        while node is not None:
            marks.append(node.mark)
            node = node.parent
        return tuple(marks[::-1])

    def upwards(self) -> Iterator["Node"]:
        """This node, then its ancestors up to the root."""
        node: Node | None = self
        while node is not None:
            yield node
            node = node.parent

    def prefix(self) -> Tokens:
        """All tokens from the root to this node's end."""
        return np.concatenate([node.tokens for node in self.upwards()][::-1])

    def tags_from(self, start: int) -> Tags:
        """The tags of the positions from `start` to this node's end."""
        return np.concatenate([node.tags[max(0, start - node.start) :] for node in self._back_to(start)][::-1])

    def tag(self, start: int, tags: Tags) -> None:
        """Set the tags of the positions from `start` on, on the way to this node."""
        for node in self._back_to(start):
            first = max(start, node.start)
            stop = min(start + len(tags), node.stop)
            if first < stop:
                node.tags[first - node.start : stop - node.start] = tags[first - start : stop - start]

    def append(self, tokens: Tokens, slots: Slots) -> None:
        self._set_stop(self.stop + len(tokens))
        self.tokens = np.concatenate([self.tokens, tokens])
        self.slots = np.concatenate([self.slots, slots])
        self.tags = np.concatenate([self.tags, np.full(len(tokens), NO_TAG)])

    def truncate(self, length: int) -> None:
        self._set_stop(self.start + length)
        self.tokens = self.tokens[:length]
        self.slots = self.slots[:length]
        self.tags = self.tags[:length]
        self.lost_snapshot = False

    def split(self, length: int) -> "Node":
        """Gives its first `length` tokens to a new parent, and returns that. Sequences may stand at this one's end."""
        assert self.parent is not None
        upper = Node(self.parent, self.salt, self.start, self.tokens[:length].copy(), self.slots[:length].copy())
        upper.tags = self.tags[:length].copy()
        upper.pins = self.pins
        upper.children[int(self.tokens[length])] = self
        self.parent.children[int(self.tokens[0])] = upper
        self.parent = upper
        self.start = upper.stop
        self.tokens = self.tokens[length:]
        self.slots = self.slots[length:]
        self.tags = self.tags[length:]
        return upper

    def note_snapshot(self) -> None:
        self.has_snapshot = True
        self.lost_snapshot = False

    def note_snapshot_dropped(self, *, for_memory: bool) -> None:
        self.has_snapshot = False
        self.lost_snapshot = for_memory

    def _set_stop(self, stop: int) -> None:
        self.stop = stop
        self.mark = Ancestor(id(self), stop)

    def _back_to(self, position: int) -> Iterator["Node"]:
        return takewhile(lambda node: node.stop > position, self.upwards())


class PrefixTree:
    """A sequence enters at a root, moves down, and leaves. Its path is pinned meanwhile; the rest may be evicted."""

    def __init__(self, pool: SlotPool, drop_snapshot: Callable[[Node], None]) -> None:
        self.pool = pool
        self._drop_snapshot = drop_snapshot
        self._roots: dict[Hashable, Node] = {}
        # Least recently used first. A path is unpinned from its end, so the first entry is always a leaf.
        self._idle: OrderedDict[Node, None] = OrderedDict()
        self.evictable = 0
        """The slots of nodes that nothing pins."""

    @property
    def available(self) -> int:
        """The most slots that `allocate` can give."""
        return self.pool.free + self.evictable

    def allocate(self, count: int) -> Slots:
        """Takes free slots, and evicts for them if it must."""
        self.evict(count - self.pool.free)
        return self.pool.allocate(count)

    def enter(self, salt: Hashable) -> Node:
        """Pins and returns the root of a salt. Prefixes under different salts never meet."""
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
        ends_here = node.children or node.has_snapshot or node.lost_snapshot or node.pins > 1
        if node.parent and not ends_here:
            node.append(tokens, slots)
            return node
        child = node.children[int(tokens[0])] = Node(node, node.salt, node.stop, tokens.copy(), slots.copy())
        self._pin(child)
        return child

    def cut(self, node: Node, position: int) -> Node:
        """The node that ends at `position`, on the way to `node`."""
        node = next(step for step in node.upwards() if step.start < position)
        return node if node.stop == position else self._split(node, position - node.start)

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
        while self._idle and (count > 0 or not len(next(iter(self._idle)).tokens)):
            node = next(iter(self._idle))
            taken = min(max(count, 0), len(node.tokens))
            if node.has_snapshot:
                self._drop_snapshot(node)
            count -= taken
            self.evictable -= taken
            if kept := len(node.tokens) - taken:
                self.pool.release(node.slots[kept:])
                node.truncate(kept)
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
        upper = node.split(length)
        if not node.pins:
            self._idle[upper] = None
        return upper

    def _remove(self, node: Node) -> None:
        assert not node.children
        self.pool.release(node.slots)
        if node.parent is None:
            del self._roots[node.salt]
        else:
            del node.parent.children[int(node.tokens[0])]
