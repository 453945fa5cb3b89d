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
"""So long a run of tokens counts even if only two nodes have it."""
SHORT_SHINGLE = 8
LEAST_SHARE = 0.2
"""A run of `SHORT_SHINGLE` tokens or more counts if most nodes have it, and it is this share of its own node."""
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


def find_repeats(trie: PromptTrie, ending: Tokens) -> list[Repeat]:
    """The places where reordering the prompts would save a share of the work. The largest saving comes first.

    Each node of the trie is computed once, so text that stands in several nodes is computed again. `ending` is what a
    chat template puts at the end of a prompt, which nobody can move.
    """
    return _worthwhile(list(_long_repeats(trie)), trie) or _worthwhile(list(_short_repeats(trie, ending)), trie)


def _worthwhile(found: list[Repeat], trie: PromptTrie) -> list[Repeat]:
    merged = [_merge(place) for place in _by_place(found)]
    worthwhile = [repeat for repeat in merged if repeat.whole_saving >= LEAST_SAVING * trie.size]
    return sorted(worthwhile, key=lambda repeat: -repeat.whole_saving)


def _long_repeats(trie: PromptTrie) -> Iterator[Repeat]:
    """Nodes are sampled by their length, and each is compared with a few that have one of its shingles."""
    nodes = [node for node in trie.entries() if len(node.tokens) >= LEAST_SHARED]
    if not nodes:
        return
    index = _ShingleIndex(nodes)
    rng = random.Random(0)
    draws, spacing = _sample(nodes)
    for number, times in draws.items():
        node = nodes[number]
        repeats = []
        for other, holders in index.partners(number, rng):
            if other.salt != node.salt:
                continue
            # All but one of the holders compute the text again, and each draw stands for `spacing` tokens.
            weight = (1 - 1 / holders) * times * spacing / len(node.tokens)
            repeat = _compare(node, other, _common_runs(node.tokens, other.tokens), weight)
            if repeat:
                repeats.append(repeat)
        if repeats:
            repeats.sort(key=lambda repeat: repeat.whole_saving)
            yield repeats[-1]


def _short_repeats(trie: PromptTrie, ending: Tokens) -> Iterator[Repeat]:
    """Two texts share a few words by chance. Words that most texts share come from a template."""
    nodes = [node for node in trie.entries() if len(_movable(node, ending)) >= SHORT_SHINGLE]
    if not nodes:
        return
    draws, spacing = _sample(nodes)
    shingles = {number: _shingles(_movable(nodes[number], ending), SHORT_SHINGLE) for number in draws}
    hashes, holders = np.unique(np.concatenate([np.unique(own) for own in shingles.values()]), return_counts=True)
    usual = hashes[holders > max(1, len(draws) / 2)]
    numbers = list(draws)
    for place, number in enumerate(numbers):
        node = nodes[number]
        other = nodes[numbers[(place + len(numbers) // 2) % len(numbers)]]
        edges = np.flatnonzero(np.diff(np.isin(shingles[number], usual), prepend=False, append=False))
        runs = [(start, stop - start + SHORT_SHINGLE - 1) for start, stop in edges.reshape(-1, 2).tolist()]
        runs = [(start, length) for start, length in runs if length >= LEAST_SHARE * len(node.tokens)]
        weight = (1 - 1 / len(nodes)) * draws[number] * spacing / len(node.tokens)
        if other.salt == node.salt and (repeat := _compare(node, other, runs, weight)):
            yield repeat


def _movable(node: Entry, ending: Tokens) -> Tokens:
    """The node's tokens without the `ending`."""
    length = len(node.tokens) - len(ending)
    return node.tokens[:length] if length >= 0 and np.array_equal(node.tokens[length:], ending) else node.tokens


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


def _compare(node: Entry, other: Entry, runs: list[tuple[int, int]], weight: float) -> Repeat | None:
    """The `runs` that a node shares with another after their prompts have parted, with its savings times `weight`."""
    prompt = node.prefix()
    other_prompt = other.prefix()
    position = common_length(prompt, other_prompt)
    if position >= min(len(prompt), len(other_prompt)):  # One prompt merely repeats itself.
        return None
    if not runs:
        return None
    offset, shared = runs[0]
    rejoins = len(prompt) - len(node.tokens) + offset
    all_shared = sum(length for _, length in runs)
    cost = _cost_of_moving(node, offset, rejoins - position)
    return Repeat(
        position=position,
        rejoins=rejoins,
        shared=shared,
        again=rejoins + shared,
        saving=(shared - cost) * weight,
        whole_saving=(all_shared - cost) * weight,
        example=prompt,
    )


def _cost_of_moving(node: Entry, offset: int, length: int) -> float:
    """The further tokens that the node's prompts compute once the `length` tokens before its `offset` come last.

    Each of them then computes those for itself, whereas now it shares them with all prompts that pass there.
    """
    cost = 0.0
    holder: Entry | None = node
    while holder is not None and length > 0:
        moved = min(length, offset if holder is node else len(holder.tokens))
        cost += moved * node.passing * (1 - 1 / holder.passing)
        length -= moved
        holder = holder.parent
    return cost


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


def _shingles(tokens: Tokens, length: int = SHINGLE) -> NDArray[np.uint64]:
    """A polynomial hash of each run of 8 or 24 tokens, built from those of runs of 1, 2, 4, 8 and 16."""
    by_length = {1: tokens.astype(np.uint64) + np.uint64(1)}
    for left, right in ((1, 1), (2, 2), (4, 4), (8, 8), (16, 8)):
        shifted = by_length[left][:-right] * np.uint64(pow(_BASE, right, 1 << 64))
        by_length[left + right] = shifted + by_length[right][left:]
    return by_length[length] * np.uint64(_BASE)
