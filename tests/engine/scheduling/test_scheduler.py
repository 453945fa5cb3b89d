import pickle
import random
import re

import pytest

from prefixq_engine.analysis.optimum import optimum_tokens
from prefixq_engine.scheduling.sequence import Sequence
from prefixq_engine.tokens import as_tokens
from tests.support.engines import assert_no_leak, random_prompts, trie_size
from tests.support.planning import Simulation, sampled
from tests.support.variants import seeds


@seeds(70, quick=20)
def test_everything_that_fits_alone_finishes_reading_only_its_own_prefix(kind, seed):
    rng = random.Random(seed)
    # Three tokens only, so that answers and prompts often run into each other in the tree.
    prompts = random_prompts(rng, rng.randint(1, 20), vocabulary=3, longest_branch=rng.choice([20, 20, 60]))
    pending = [
        Sequence(
            key,
            as_tokens(prompt),
            max_tokens=rng.choice([1, 2, 5, 90]),
            priority=rng.randrange(2),
            tenant=rng.choice("aab"),
            salt=rng.choice(["", "", "b", None]),
            message_starts=sorted(rng.sample(range(1, 60), rng.randrange(5))),
        )
        for key, prompt in enumerate(prompts)
    ]
    simulation = Simulation(
        round(max(each.most_slots for each in pending) * rng.choice([1, 1.1, 1.5, 3, 30])),
        kind,
        states=rng.choice([1, 2, 3, 6, 100]),
        window=rng.choice([2, 5, 32]),
        prefill_tokens=rng.choice([1, 3, 16, 512]),
        sequences=rng.choice([1, 4, 64]),
    )
    scheduler, cache, left = simulation.scheduler, simulation.cache, len(pending)
    while left:
        if pending and rng.random() < 0.3:
            scheduler.add([pending.pop() for _ in range(rng.randint(1, len(pending)))])
        if (present := [*scheduler.running, *scheduler.waiting]) and rng.random() < 0.01:
            scheduler.remove(rng.choice(present))
            left -= 1
        left -= len(simulation.step())
    assert_no_leak(cache)
    cache.tree.evict(cache.pool.capacity)
    assert (cache.pool.free, list(cache.tree.nodes())) == (cache.pool.capacity, [])
    assert_no_leak(cache)


def test_cold_requests_that_arrive_together_share_their_prefix_within_one_step(kind):
    scheduler = Simulation(1000, kind, states=30).scheduler
    scheduler.add([Sequence(key, as_tokens([*range(100), 200 + key]), 1) for key in range(20)])
    assert sorted(piece.rows for piece in scheduler.plan()) == [1] * 19 + [101]


def test_a_plan_stays_as_it_was_while_the_tree_and_its_sequences_go_on(kind):
    simulation = Simulation(1000, kind, states=30)
    scheduler = simulation.scheduler
    scheduler.add([Sequence(key, as_tokens([*range(100), 200 + key]), 9) for key in range(3)])
    plan = scheduler.plan()
    before = pickle.dumps(plan)
    assert not {b"Node", b"Sequence", b"Cursor"} & set(re.findall(rb"[A-Z][a-z]+", before))
    simulation.cache.settle()
    for sequence in sampled(scheduler, plan):
        sequence.append(1)
    scheduler.add([Sequence(9, as_tokens([*range(50), 7]), 1)])  # It splits their node.
    scheduler.plan()
    assert pickle.dumps(plan) == before


def test_an_urgent_request_starts_before_those_that_wait():
    simulation = Simulation(1000, sequences=1)
    simulation.scheduler.add([Sequence(key, as_tokens([key, 1]), 1) for key in range(3)])
    simulation.scheduler.add([Sequence(9, as_tokens([9, 1]), 1, priority=1)])
    assert [simulation.step()[0].key for _ in range(4)] == [9, 0, 1, 2]


def test_the_least_recently_used_prefix_is_evicted_first_and_from_its_end():
    simulation = Simulation(100)
    prompts = [[1] * 40, [2] * 40, [1] * 40, [3] * 30, [1] * 40, [2] * 40]
    assert [simulation.run(prompt)[0].usage.prefilled for prompt in prompts] == [40, 40, 1, 30, 1, 10]


@pytest.mark.parametrize("seed", range(20))
def test_the_optimum_is_the_size_of_the_token_trie(seed):
    prompts = random_prompts(random.Random(seed), 30, vocabulary=3, longest_branch=600)
    salted = [(salt, as_tokens(prompt)) for salt in ("", "b") for prompt in prompts] + [(None, as_tokens([1, 2]))] * 2
    assert optimum_tokens(salted) == 2 * trie_size(prompts) + 4


def test_only_so_many_sequences_start_in_a_step():
    simulation = Simulation(1000, sequences=7, admissions=3)
    simulation.scheduler.add([Sequence(key, as_tokens([key, 1]), 9) for key in range(10)])
    running = []
    for _ in range(4):
        simulation.step()
        running.append(len(simulation.scheduler.running))
    assert running == [3, 6, 7, 7]
