"""Finds text that many prompts have in common and that is computed for each, because they differ before it."""

import random
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from prefixq_engine.cache.prompt_trie import Entry, PromptTrie
from prefixq_engine.tokens import Tokens, common_length

SHINGLE = 24
"""A shingle is a run of so many tokens. Texts are compared by the hashes of their shingles."""
INDEXED_ONE_IN = 32
SAMPLES = 400
PARTNERS = 6
"""A sampled node is compared with at most so many others."""
LEAST_SHARED = 48
"""A shorter run of common tokens does not count."""
SAME_PLACE = 32
"""Differences that are at most so many tokens apart are reported as one."""
LEAST_SAVING = 0.02
"""As a share of the trie's tokens."""
_BASE = 0x9E3779B97F4A7C15


@dataclass(frozen=True)
class Repeat:
    """Prompts that differ at `position`, agree from `rejoins` on, and differ once more at `again`."""

    position: int
    rejoins: int
    shared: int
    """The number of tokens from `rejoins` to `again`."""
    again: int
    saving: float
    """An estimate of the tokens that would not be computed if the first difference came last."""
    whole_saving: float
    """The same, if all differences came last."""
    example: Tokens
    """The beginning of one such prompt."""


def find_repeats(trie: PromptTrie) -> list[Repeat]:
    """The places where reordering the prompts would save tokens. The largest saving comes first.

    Each node of the trie is computed once, so text that stands in several nodes is computed again. Nodes are sampled
    by their length, and each is compared token by token with a few that have one of its shingles.
    """
    nodes = [node for node in trie.entries() if len(node.tokens) >= LEAST_SHARED]
    if not nodes:
        return []
    index = _ShingleIndex(nodes)
    rng = random.Random(0)
    draws, spacing = _sample(nodes)
    found = []
    for number, times in draws.items():
        node = nodes[number]
        repeats = []
        for other, holders in index.partners(number, rng):
            if other.salt != node.salt:
                continue
            # All but one of the holders compute the text again, and each draw stands for `spacing` tokens.
            weight = (1 - 1 / holders) * times * spacing / len(node.tokens)
            repeat = _compare(node, other, weight)
            if repeat:
                repeats.append(repeat)
        if repeats:
            repeats.sort(key=lambda repeat: repeat.whole_saving)
            found.append(repeats[-1])

    merged = [_merge(place) for place in _by_place(found)]
    worthwhile = [repeat for repeat in merged if repeat.whole_saving >= LEAST_SAVING * trie.size]
    return sorted(worthwhile, key=lambda repeat: -repeat.whole_saving)


class _ShingleIndex:
    """Finds the nodes that have a shingle in common."""

    def __init__(self, nodes: list[Entry]) -> None:
        self._nodes = nodes
        self._hashes_of = [_indexed_hashes(node.tokens) for node in nodes]
        hashes = np.concatenate(self._hashes_of)
        owners = np.repeat(np.arange(len(nodes)), [len(own) for own in self._hashes_of])
        order = hashes.argsort()
        self._hashes = hashes[order]
        self._owners = owners[order]

    def partners(self, number: int, rng: random.Random) -> Iterator[tuple[Entry, int]]:
        """For a few of a node's shingles: another node that has it, and how many nodes have it in all."""
        starts = np.searchsorted(self._hashes, self._hashes_of[number], "left").tolist()
        stops = np.searchsorted(self._hashes, self._hashes_of[number], "right").tolist()
        groups = [range(start, stop) for start, stop in zip(starts, stops, strict=True) if stop - start > 1]
        for group in rng.sample(groups, min(PARTNERS, len(groups))):
            first, second = self._owners[rng.sample(group, 2)].tolist()
            other = second if first == number else first
            yield self._nodes[other], len(group)


def _sample(nodes: list[Entry]) -> tuple[Counter[int], float]:
    """Draws tokens at even steps through all nodes, which errs less than drawing at random.

    Returns how many times each node was hit, by its number, and the spacing of the draws in tokens.
    """
    lengths = [len(node.tokens) for node in nodes]
    spacing = sum(lengths) / SAMPLES
    drawn = np.searchsorted(np.cumsum(lengths), (np.arange(SAMPLES) + 0.5) * spacing)
    return Counter(drawn.tolist()), spacing


def _compare(node: Entry, other: Entry, weight: float) -> Repeat | None:
    """What two nodes have in common after their prompts have parted, with the savings multiplied by `weight`."""
    prompt = node.prefix()
    other_prompt = other.prefix()
    position = common_length(prompt, other_prompt)
    if position >= min(len(prompt), len(other_prompt)):  # One prompt merely repeats itself.
        return None
    runs = _common_runs(node.tokens, other.tokens)
    if not runs:
        return None
    offset, shared = runs[0]
    rejoins = len(prompt) - len(node.tokens) + offset
    all_shared = sum(length for _, length in runs)
    # Once the text that differs comes last, each of this node's prompts computes it for itself.
    cost = (rejoins - position) * (node.passing - 1)
    return Repeat(
        position=position,
        rejoins=rejoins,
        shared=shared,
        again=rejoins + shared,
        saving=(shared - cost) * weight,
        whole_saving=(all_shared - cost) * weight,
        example=prompt,
    )


def _common_runs(tokens: Tokens, others: Tokens) -> list[tuple[int, int]]:
    """The start and length of each long run in `tokens` that `others` has too, in order and without overlaps."""
    hashes = _shingles(tokens)
    other_hashes = _shingles(others)
    runs = []
    next_start = 0
    for start in np.flatnonzero(np.isin(hashes, other_hashes)).tolist():
        if start < next_start:
            continue
        places = np.flatnonzero(other_hashes == hashes[start])[:8].tolist()
        length = max(common_length(tokens[start:], others[place:]) for place in places)
        if length >= LEAST_SHARED:
            runs.append((start, length))
            next_start = start + length
        else:  # Skip only the shingles that lie wholly inside this short run.
            next_start = start + length - SHINGLE + 1
    return runs


def _by_place(repeats: list[Repeat]) -> list[list[Repeat]]:
    places: list[list[Repeat]] = []
    for repeat in sorted(repeats, key=lambda repeat: repeat.position):
        if not places or repeat.position > places[-1][-1].position + SAME_PLACE:
            places.append([])
        places[-1].append(repeat)
    return places


def _merge(place: list[Repeat]) -> Repeat:
    """The repeat of median length, with the earliest position and the savings of all."""
    typical = sorted(place, key=lambda repeat: repeat.shared)[len(place) // 2]
    return replace(
        typical,
        position=place[0].position,
        saving=sum(repeat.saving for repeat in place),
        whole_saving=sum(repeat.whole_saving for repeat in place),
    )


def _indexed_hashes(tokens: Tokens) -> NDArray[np.uint64]:
    """The smallest hashes. They are picked by value, so the same text has the same ones wherever it stands."""
    hashes = _shingles(tokens)
    return np.unique(hashes[hashes < np.uint64((1 << 64) // INDEXED_ONE_IN)])


def _shingles(tokens: Tokens) -> NDArray[np.uint64]:
    """A polynomial hash of each run of `SHINGLE` tokens, built from those of runs of 1, 2, 4, 8 and 16."""
    by_length = {1: tokens.astype(np.uint64) + np.uint64(1)}
    for left, right in ((1, 1), (2, 2), (4, 4), (8, 8), (16, 8)):
        shifted = by_length[left][:-right] * np.uint64(pow(_BASE, right, 1 << 64))
        by_length[left + right] = shifted + by_length[right][left:]
    return by_length[SHINGLE] * np.uint64(_BASE)
