"""Finds text that many prompts have in common and that is computed for each, because they differ before it."""

import random
from collections import defaultdict
from dataclasses import dataclass
from statistics import median

import numpy as np
from numpy.typing import NDArray

from prefixq_engine.planning.prompt_trie import Entry, PromptTrie
from prefixq_engine.tokens import Tokens, common_length

SHINGLE = 24
"""Runs of so many tokens are compared. Shorter matches are chance."""
SKETCH = 8
SAMPLE = 400
LEAST_SHARED = 48
SAME_PLACE = 32
LEAST_SAVING = 0.02
_BASE = 0x9E3779B97F4A7C15


@dataclass(frozen=True)
class Repeat:
    position: int
    """Where the prompts first differ."""
    shared: int
    """The tokens that they have in common after that, typically."""
    saving: int
    """An estimate of the tokens that would not be computed if what differs came last."""
    example: Tokens
    rejoins: int
    """Where the example's common text starts again."""


def find_repeats(trie: PromptTrie) -> list[Repeat]:
    """Each node is computed once, so text that stands in several is computed again. The largest saving comes first.

    Nodes with the same smallest hashes have much in common. A sample of them is then compared token by token.
    """
    nodes = [node for node in trie.entries() if len(node.tokens) >= LEAST_SHARED]
    sketches = [np.partition(_shingles(node.tokens), SKETCH)[:SKETCH].tolist() for node in nodes]
    holders: dict[tuple[object, int], list[Entry]] = defaultdict(list)
    for node, sketch in zip(nodes, sketches, strict=True):
        for value in set(sketch):
            holders[node.salt, value].append(node)

    rng, found = random.Random(0), []
    sample = rng.sample(range(len(nodes)), min(SAMPLE, len(nodes)))
    for index in sample:
        node = nodes[index]
        groups = [group for value in sketches[index] if len(group := holders[node.salt, value]) > 1]
        partners = [
            (next(other for other in rng.sample(group, 2) if other is not node), len(group)) for group in groups
        ]
        compared = (_compare(node, other, (1 - 1 / size) * len(nodes) / len(sample)) for other, size in partners)
        if best := max(filter(None, compared), key=lambda repeat: repeat.saving, default=None):
            found.append(best)

    places: list[list[Repeat]] = []
    for repeat in sorted(found, key=lambda repeat: repeat.position):
        if not places or repeat.position > places[-1][-1].position + SAME_PLACE:
            places.append([])
        places[-1].append(repeat)
    merged = [
        Repeat(
            first.position,
            int(median(r.shared for r in place)),
            sum(r.saving for r in place),
            first.example,
            first.rejoins,
        )
        for place in places
        for first in place[:1]
    ]
    return sorted((each for each in merged if each.saving >= LEAST_SAVING * trie.size), key=lambda each: -each.saving)


def _compare(node: Entry, other: Entry, weight: float) -> Repeat | None:
    own, theirs = node.prefix(), other.prefix()
    position, start = common_length(own, theirs), len(own) - len(node.tokens)
    matches = np.isin(_shingles(node.tokens), _shingles(other.tokens))
    shared = int(np.count_nonzero(np.convolve(matches, np.ones(SHINGLE, bool))))
    if shared < LEAST_SHARED or position >= min(len(own), len(theirs)):  # Or one prompt merely repeats itself.
        return None
    rejoins = start + int(matches.argmax())
    moved = (rejoins - position) * (node.passing - 1)  # At the end, each of this node's prompts computes it.
    return Repeat(position, shared, round((shared - moved) * weight), own, rejoins)


def _shingles(tokens: Tokens) -> NDArray[np.uint64]:
    """A hash of each run of `SHINGLE` tokens, from those of runs of 1, 2, 4, 8 and 16."""
    hashes = {1: tokens.astype(np.uint64) + np.uint64(1)}
    for left, right in ((1, 1), (2, 2), (4, 4), (8, 8), (16, 8)):
        shifted = hashes[left][:-right] * np.uint64(pow(_BASE, right, 1 << 64))
        hashes[left + right] = shifted + hashes[right][left:]
    return hashes[SHINGLE] * np.uint64(_BASE)
