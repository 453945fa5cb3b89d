"""The scheduler alone, against a model whose "keys" are the prefixes themselves."""

import random

import pytest

from prefixq_engine.planning.optimum import optimum_tokens
from prefixq_engine.planning.prefix_cache import PrefixCache
from prefixq_engine.planning.scheduler import Scheduler, StepLimits
from prefixq_engine.planning.sequence import Sequence
from prefixq_engine.tokens import as_tokens
from tests.support.engines import assert_no_leak, random_prompts, trie_size


def run_step(scheduler, memory):
    """Every slot that a piece reads must hold exactly its own prefix. Returns the sequences that finished."""
    pieces = scheduler.plan()
    assert pieces or not (scheduler.running or scheduler.waiting)
    prefixes = [[piece.sequence.tokens[: at + 1].tobytes() for at in range(piece.stop)] for piece in pieces]
    for piece, own in zip(pieces, prefixes, strict=True):
        memory.update({piece.slots[at]: own[at] for at in range(max(piece.start, piece.stored), piece.stop)})
    for piece, own in zip(pieces, prefixes, strict=True):
        assert [memory.get(slot) for slot in piece.slots] == own
    finished = []
    for sequence in [piece.sequence for piece in pieces if piece.samples]:
        if len(sequence.tokens) == sequence.most_slots:
            scheduler.remove(sequence)
            finished.append(sequence)
        else:
            sequence.append(int(sequence.tokens.sum()) % 3)
    return finished


@pytest.mark.parametrize("seed", range(150))
def test_everything_that_fits_alone_finishes_reading_only_its_own_prefix(seed):
    rng = random.Random(seed)
    # Three tokens only, so that answers and prompts often run into each other in the tree.
    prompts = random_prompts(rng, rng.randint(1, 20), vocabulary=3, longest_branch=20)
    pending = [
        Sequence(key, as_tokens(prompt), rng.choice([1, 2, 5, 90]), rng.randrange(2), rng.choice(["", "", "b", None]))
        for key, prompt in enumerate(prompts)
    ]
    cache = PrefixCache(round(max(each.most_slots for each in pending) * rng.choice([1, 1.1, 1.5, 3, 30])))
    scheduler = Scheduler(cache, StepLimits(rng.choice([1, 3, 16, 512]), rng.choice([1, 4, 64])))
    memory, left = {}, len(pending)
    while left:
        if pending and rng.random() < 0.3:
            scheduler.add([pending.pop() for _ in range(rng.randint(1, len(pending)))])
        if (present := scheduler.running + scheduler.waiting) and rng.random() < 0.01:
            scheduler.remove(rng.choice(present))
            left -= 1
        left -= len(run_step(scheduler, memory))
    assert_no_leak(cache)
    cache.tree.evict(cache.pool.capacity)
    assert (cache.pool.free, list(cache.tree.nodes())) == (cache.pool.capacity, [])


def test_cold_requests_that_arrive_together_share_their_prefix_within_one_step():
    scheduler = Scheduler(PrefixCache(1000), StepLimits())
    scheduler.add([Sequence(key, as_tokens([*range(100), 200 + key]), 1) for key in range(20)])
    assert sorted(piece.rows for piece in scheduler.plan()) == [1] * 19 + [101]


def test_an_urgent_request_starts_before_those_that_wait():
    scheduler = Scheduler(PrefixCache(1000), StepLimits(sequences=1))
    scheduler.add([Sequence(key, as_tokens([key, 1]), 1) for key in range(3)])
    scheduler.add([Sequence(9, as_tokens([9, 1]), 1, priority=1)])
    assert [run_step(scheduler, {})[0].key for _ in range(4)] == [9, 0, 1, 2]


def test_the_least_recently_used_prefix_is_evicted_first_and_from_its_end():
    scheduler, memory = Scheduler(PrefixCache(100), StepLimits()), {}

    def prefilled(token, length=40):
        scheduler.add([Sequence(0, as_tokens([token] * length), 1)])
        return run_step(scheduler, memory)[0].prefilled

    assert [prefilled(1), prefilled(2), prefilled(1), prefilled(3, 30), prefilled(1), prefilled(2)] == [
        40,
        40,
        1,
        30,
        1,
        10,
    ]


@pytest.mark.parametrize("seed", range(20))
def test_the_optimum_is_the_size_of_the_token_trie(seed):
    prompts = random_prompts(random.Random(seed), 30, vocabulary=3, longest_branch=600)
    salted = [(salt, as_tokens(prompt)) for salt in ("", "b") for prompt in prompts] + [(None, as_tokens([1, 2]))] * 2
    assert optimum_tokens(salted) == 2 * trie_size(prompts) + 4
