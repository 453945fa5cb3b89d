"""The optimum: the number of nodes in the prompts' token trie, which is the least that any engine can compute."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable
from itertools import pairwise

import numpy as np

from prefixq_engine.tokens import Tokens, common_length

BLOCK = 256
"""In tokens."""
MOST_BLOCKS = 500_000
NODE_BYTES = 300
"""About what the trie takes for a block, beside its tokens."""


def optimum_tokens(prompts: Iterable[tuple[str | None, Tokens]], most_bytes: float = math.inf) -> int | None:
    """Takes each prompt after its salt. Only prompts of one salt share tokens, and those with None share none.

    Memory grows with the distinct text, so it returns None beyond `MOST_BLOCKS` distinct blocks or `most_bytes`.
    """
    # A trie of whole blocks. A root is known by its salt, and any other node by a number.
    children: dict[Hashable, dict[bytes, int]] = defaultdict(dict)
    nodes = 0
    held_bytes = 0
    unshared = 0
    for salt, tokens in prompts:
        if salt is None:
            unshared += len(tokens)
            continue
        node: Hashable = salt
        for start in range(0, len(tokens), BLOCK):
            block = tokens[start : start + BLOCK].tobytes()
            siblings = children[node]
            if block not in siblings:
                nodes += 1
                held_bytes += len(block) + NODE_BYTES
                siblings[block] = nodes
            node = siblings[block]
        if nodes > MOST_BLOCKS or held_bytes > most_bytes:
            return None
    return unshared + sum(map(_distinct_tokens, children.values()))


def _distinct_tokens(blocks: Iterable[bytes]) -> int:
    """The size of the blocks' own trie. Once they are sorted, each shares the most with the one before it."""
    ordered = [np.frombuffer(block, np.int32) for block in sorted(blocks)]
    shared = sum(common_length(before, block) for before, block in pairwise(ordered))
    return sum(map(len, ordered)) - shared
