"""The optimum: the number of nodes in the prompts' token trie, which is the least that any engine can compute."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from itertools import pairwise

import numpy as np

from prefixq_engine.tokens import Tokens, common_length

BLOCK = 256


def optimum_tokens(prompts: Iterable[tuple[str | None, Tokens]]) -> int:
    """Takes each prompt with its salt. Memory grows with the distinct text only, not with the repeats."""
    # A trie of whole blocks first; the blocks that follow one prefix then share their beginnings.
    following: dict[Hashable, dict[bytes, int]] = defaultdict(dict)
    unshared = nodes = 0
    for salt, tokens in prompts:
        if salt is None:
            unshared += len(tokens)
            continue
        node: Hashable = salt
        for start in range(0, len(tokens), BLOCK):
            nodes += 1
            node = following[node].setdefault(tokens[start : start + BLOCK].tobytes(), nodes)
    total = unshared
    for blocks in following.values():
        ordered = [np.frombuffer(block, np.int32) for block in sorted(blocks)]
        total += sum(map(len, ordered)) - sum(common_length(a, b) for a, b in pairwise(ordered))
    return total
