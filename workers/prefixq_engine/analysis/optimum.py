"""The optimum: the number of nodes in the prompts' token trie, which is the least that any engine can compute."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from itertools import pairwise

import numpy as np

from prefixq_engine.tokens import Tokens, common_length

BLOCK = 256
MOST_BLOCKS = 500_000


def optimum_tokens(prompts: Iterable[tuple[str | None, Tokens]]) -> int | None:
    """Takes each prompt with its salt. Memory grows with the distinct text, so it gives up beyond `MOST_BLOCKS`."""
    # A trie of whole blocks first; the blocks that follow one prefix then share their beginnings.
    following: dict[Hashable, dict[bytes, int]] = defaultdict(dict)
    unshared = nodes = 0
    for salt, tokens in prompts:
        if salt is None:
            unshared += len(tokens)
            continue
        node: Hashable = salt
        for start in range(0, len(tokens), BLOCK):
            node = following[node].setdefault(tokens[start : start + BLOCK].tobytes(), nodes + 1)
            nodes += node == nodes + 1
        if nodes > MOST_BLOCKS:
            return None
    total = unshared
    for blocks in following.values():
        ordered = [np.frombuffer(block, np.int32) for block in sorted(blocks)]
        total += sum(map(len, ordered)) - sum(common_length(a, b) for a, b in pairwise(ordered))
    return total
