"""Finds text that many prompts have in common and that is computed for each, because they differ before it."""

import random
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from prefixq_engine.cache.prompt_trie import Entry, PromptTrie
from prefixq_engine.tokens import Tokens, common_length

SHINGLE = 24
"""Runs of so many tokens are hashed."""
INDEXED_ONE_IN = 32
SAMPLE = 400
PARTNERS = 6
LEAST_SHARED = 48
SAME_PLACE = 32
LEAST_SAVING = 0.02
_BASE = 0x9E3779B97F4A7C15


@dataclass(frozen=True)
class Repeat:
    position: int
    """Where the prompts first differ."""
    rejoins: int
    shared: int
    """The tokens that they then have in common, up to `again`."""
    again: int
    saving: float
    """An estimate of the tokens that would not be computed if the first difference came last."""
    whole_saving: float
    """And if all differences did."""
    example: Tokens


def find_repeats(trie: PromptTrie) -> list[Repeat]:
    """Each node is computed once, so text that stands in several is computed again. The largest saving comes first.

    Some hashes of each node are indexed. Nodes are sampled by their length, and each is compared token by token with
    a few that have one of its hashes.
    """
    nodes = [node for node in trie.entries() if len(node.tokens) >= LEAST_SHARED]
    if not nodes:
        return []
    marks = [_marks(node.tokens) for node in nodes]
    hashes = np.concatenate(marks)
    order = hashes.argsort()
    hashes, owners = hashes[order], np.repeat(np.arange(len(nodes)), list(map(len, marks)))[order]

    rng, lengths, found = random.Random(0), [len(node.tokens) for node in nodes], []
    # At even steps through all their tokens, which errs less than drawing at random.
    step = sum(lengths) / SAMPLE
    drawn = np.searchsorted(np.cumsum(lengths), (np.arange(SAMPLE) + 0.5) * step)
    for index, times in Counter(drawn.tolist()).items():
        ranges = zip(*(np.searchsorted(hashes, marks[index], side).tolist() for side in ("left", "right")), strict=True)
        groups, compared = [(low, high) for low, high in ranges if high - low > 1], []
        for low, high in rng.sample(groups, min(PARTNERS, len(groups))):
            other = next(int(owners[at]) for at in rng.sample(range(low, high), 2) if owners[at] != index)
            weight = (1 - 1 / (high - low)) * times * step / lengths[index]
            if nodes[other].salt == nodes[index].salt and (repeat := _compare(nodes[index], nodes[other], weight)):
                compared.append(repeat)
        found += sorted(compared, key=lambda repeat: repeat.whole_saving)[-1:]

    places: list[list[Repeat]] = []
    for repeat in sorted(found, key=lambda repeat: repeat.position):
        if not places or repeat.position > places[-1][-1].position + SAME_PLACE:
            places.append([])
        places[-1].append(repeat)
    merged = [each for each in map(_merge, places) if each.whole_saving >= LEAST_SAVING * trie.size]
    return sorted(merged, key=lambda each: -each.whole_saving)


def _merge(place: list[Repeat]) -> Repeat:
    typical = sorted(place, key=lambda repeat: repeat.shared)[len(place) // 2]
    saving, whole = sum(repeat.saving for repeat in place), sum(repeat.whole_saving for repeat in place)
    return replace(typical, position=place[0].position, saving=saving, whole_saving=whole)


def _compare(node: Entry, other: Entry, weight: float) -> Repeat | None:
    own, theirs = node.prefix(), other.prefix()
    position, start = common_length(own, theirs), len(own) - len(node.tokens)
    mine, others = _shingles(node.tokens), _shingles(other.tokens)
    runs: list[tuple[int, int]] = []
    done = 0
    for at in np.flatnonzero(np.isin(mine, others)).tolist():
        if at >= done:
            places = np.flatnonzero(others == mine[at])[:8].tolist()
            length = max(common_length(node.tokens[at:], other.tokens[place:]) for place in places)
            if length >= LEAST_SHARED:
                runs.append((start + at, length))
            done = at + (length if length >= LEAST_SHARED else length - SHINGLE + 1)
    if not runs or position >= min(len(own), len(theirs)):  # Or one prompt merely repeats itself.
        return None
    rejoins, shared = runs[0]
    moved = (rejoins - position) * (node.passing - 1)  # At the end, each of this node's prompts computes it.
    saving, whole = ((tokens - moved) * weight for tokens in (shared, sum(length for _, length in runs)))
    return Repeat(position, rejoins, shared, rejoins + shared, saving, whole, own)


def _marks(tokens: Tokens) -> NDArray[np.uint64]:
    """The same text has the same marks wherever it stands."""
    hashes = _shingles(tokens)
    return np.unique(hashes[hashes < np.uint64((1 << 64) // INDEXED_ONE_IN)])


def _shingles(tokens: Tokens) -> NDArray[np.uint64]:
    """A hash of each run of `SHINGLE` tokens, from those of runs of 1, 2, 4, 8 and 16."""
    hashes = {1: tokens.astype(np.uint64) + np.uint64(1)}
    for left, right in ((1, 1), (2, 2), (4, 4), (8, 8), (16, 8)):
        shifted = hashes[left][:-right] * np.uint64(pow(_BASE, right, 1 << 64))
        hashes[left + right] = shifted + hashes[right][left:]
    return hashes[SHINGLE] * np.uint64(_BASE)
