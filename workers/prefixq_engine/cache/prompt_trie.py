"""A multiset of prompts that tells where they part from any other. It holds tokens only, and no state."""

from collections.abc import Hashable, Iterator
from typing import NamedTuple

import numpy as np

from prefixq_engine.tokens import Tokens, as_tokens, common_length


class Fork(NamedTuple):
    position: int
    prompts: int
    """So many prompts share exactly the tokens before `position`."""
    diverging: int
    """Those of them that go on with another token. The others end here."""


class Entry:
    """A node, and the handle of the prompts that end with it."""

    __slots__ = ("children", "ending", "parent", "passing", "salt", "tokens")

    def __init__(self, parent: "Entry | None", salt: Hashable, tokens: Tokens) -> None:
        self.parent = parent
        self.salt = salt
        self.tokens = tokens
        self.children: dict[int, Entry] = {}
        self.passing = 0
        """The prompts that have all of this node's tokens."""
        self.ending = 0
        """Those of them that have no more."""

    def prefix(self) -> Tokens:
        """All tokens from the root to this node's end."""
        parts = [self.tokens]
        node = self
        while node.parent is not None:
            node = node.parent
            parts.append(node.tokens)
        return np.concatenate(parts[::-1])

    def split(self, length: int) -> "Entry":
        """Gives its first `length` tokens to a new parent, and returns that."""
        upper = Entry(self.parent, self.salt, self.tokens[:length].copy())
        upper.passing = self.passing
        upper.children = {int(self.tokens[length]): self}
        self.parent = upper
        self.tokens = self.tokens[length:].copy()
        return upper

    def absorb_parent(self) -> None:
        """Undoes `split`."""
        assert self.parent is not None
        self.tokens = np.concatenate([self.parent.tokens, self.tokens])
        self.parent = self.parent.parent


class PromptTrie:
    def __init__(self) -> None:
        self._roots: dict[Hashable, Entry] = {}
        self.size = 0
        """Distinct tokens."""

    def __bool__(self) -> bool:
        return bool(self._roots)

    def add(self, salt: Hashable, tokens: Tokens) -> Entry:
        """Returns the handle with which to remove the prompt."""
        node = self._roots.setdefault(salt, Entry(None, salt, as_tokens([])))
        node.passing += 1
        while len(tokens):
            child = node.children.get(int(tokens[0]))
            if child is None:
                child = node.children[int(tokens[0])] = Entry(node, salt, tokens.copy())
                self.size += len(tokens)
            elif (length := common_length(child.tokens, tokens)) < len(child.tokens):
                child = node.children[int(tokens[0])] = child.split(length)
            node = child
            tokens = tokens[len(child.tokens) :]
            node.passing += 1
        node.ending += 1
        return node

    def remove(self, entry: Entry) -> None:
        entry.ending -= 1
        node = entry
        while (parent := node.parent) is not None:
            node.passing -= 1
            if not node.passing:
                del parent.children[int(node.tokens[0])]
                self.size -= len(node.tokens)
            elif not node.ending and len(node.children) == 1:
                (child,) = node.children.values()
                child.absorb_parent()
                parent.children[int(node.tokens[0])] = child
            node = parent
        node.passing -= 1
        if not node.passing:
            del self._roots[node.salt]

    def entries(self) -> Iterator[Entry]:
        """Each comes before its children."""
        pending = list(self._roots.values())
        while pending:
            node = pending.pop()
            pending += node.children.values()
            yield node

    def forks(self, salt: Hashable, tokens: Tokens) -> Iterator[Fork]:
        """Every prompt with this salt is counted in one fork. They come in order of position."""
        node = self._roots.get(salt)
        position = 0
        while node is not None:
            length = common_length(node.tokens, tokens[position:])
            position += length
            if length < len(node.tokens):
                yield Fork(position, node.passing, node.passing)
                return
            child = node.children.get(int(tokens[position])) if position < len(tokens) else None
            if leaving := node.passing - (child.passing if child else 0):
                yield Fork(position, leaving, leaving - node.ending)
            node = child

    def beginning_with(self, salt: Hashable, prefix: Tokens) -> int:
        """How many of the prompts begin with `prefix`."""
        return sum(fork.prompts for fork in self.forks(salt, prefix) if fork.position == len(prefix))
