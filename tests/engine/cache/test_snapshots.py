"""Which snapshots are taken and kept, at sizes that a real model would take too long for."""

import random

import pytest

from prefixq_engine.request import Miss
from prefixq_engine.scheduling.sequence import Sequence
from prefixq_engine.tokens import as_tokens
from tests.support.engines import trie_size
from tests.support.planning import Simulation
from tests.support.variants import kinds

rolling = pytest.mark.parametrize("kind", ["window", "recurrent"], scope="function")


def text(rng, length):
    return rng.choices(range(3, 50_000), k=length)


@pytest.mark.parametrize("together", [1, pytest.param(250, marks=pytest.mark.slow)])
@kinds(quick="recurrent")
def test_ten_thousand_texts_never_evict_their_instructions_and_take_no_snapshot_each(kind, together):
    rng = random.Random(0)
    rubric, openings = text(rng, 600), [text(rng, 2) for _ in range(20)]
    simulation = Simulation(12_000, kind, states=24, checking=False)
    missed = 0
    for _ in range(10_000 // together):
        done = simulation.run(*(rubric + rng.choice(openings) + text(rng, 20) for _ in range(together)))
        missed += sum(each.usage.prefilled > 22 for each in done)
    # Only the very first computes the rubric. The second, if it comes alone, finds where it ends.
    assert missed == (2 if together == 1 and kind == "recurrent" else 1)
    assert kind == "full" or simulation.cache.rolling.snapshots.taken < 100


@rolling
@pytest.mark.parametrize("states", [2, 4, 12])
def test_a_few_slots_are_enough_to_walk_a_tree_of_documents_near_the_optimum(kind, states):
    rng = random.Random(0)
    system = text(rng, 700)
    documents = [system + text(rng, 900) for _ in range(5)]
    prompts = [document + text(rng, 20) for document in documents for _ in range(9)]
    done = Simulation(100_000, kind, states + 1, checking=False).run(*prompts, max_tokens=40)
    assert sum(each.usage.prefilled + each.usage.recomputed for each in done) <= trie_size(prompts) + 16 * len(prompts)


@rolling
def test_a_wide_batch_leaves_another_users_long_prompt_cached(kind):
    rng, simulation = random.Random(0), Simulation(100_000, kind, states=16, checking=False)
    conversation = text(rng, 9000)
    simulation.run(conversation)
    simulation.run(*(text(rng, 30) for _ in range(100)), max_tokens=30)
    assert simulation.run(conversation)[0].usage.prefilled <= 2500


@rolling
def test_queued_prompts_that_are_announced_get_their_forks(kind):
    rng, simulation = random.Random(0), Simulation(100_000, kind, states=8, checking=False)
    system = text(rng, 900)
    first, later = Sequence(0, as_tokens(system + text(rng, 9000)), 1), system + text(rng, 50)
    simulation.scheduler.add([first])
    simulation.scheduler.announce([("", as_tokens(later))], until=[first])
    while not simulation.step():
        pass
    assert not simulation.cache.expected
    assert simulation.run(later)[0].usage.prefilled == 50


def test_a_window_takes_the_same_slots_however_long_the_prompt():
    simulation = Simulation(40_000, "window", states=600, checking=False)
    simulation.scheduler.add([Sequence(0, as_tokens(range(30_000)), 100, salt=None)])
    pool, used = simulation.cache.rolling.pool, set()
    while not simulation.step():
        used.add(pool.capacity - pool.free)
    assert used == {31}


def test_a_window_that_nothing_has_overwritten_serves_any_fork():
    simulation, prompt = Simulation(10_000, "window", states=100), list(range(1000))
    simulation.run(prompt)
    assert [simulation.run([*prompt[:at], -at])[0].usage.prefilled for at in (5, 31, 32, 33, 700)] == [1] * 5


def test_a_miss_says_that_the_prefix_was_evicted(kind):
    simulation, prompt = Simulation(1000, kind, states=8), list(range(900))
    assert simulation.run(prompt)[0].usage.missed == {}
    simulation.run([-1] * 1000)
    assert simulation.run(prompt)[0].usage.missed == {Miss.EVICTED: 899}
    assert simulation.run(prompt)[0].usage.missed == {}


def test_a_miss_says_that_there_was_no_snapshot_and_leaves_one():
    simulation, prompt = Simulation(10_000, "recurrent", states=20), list(range(2000))
    simulation.run(prompt)
    assert simulation.run([*prompt[:700], -1, -1])[0].usage.missed == {Miss.NO_SNAPSHOT: 700 - 512}
    assert simulation.run([*prompt[:700], -2, -2])[0].usage.missed == {}


@rolling
def test_a_miss_says_that_the_snapshot_was_over_budget(kind):
    simulation, prompt = Simulation(10_000, kind, states=1), list(range(2000))
    simulation.run(prompt)
    assert simulation.run([*prompt[:700], -1])[0].usage.missed == {Miss.OVER_BUDGET: 512, Miss.NO_SNAPSHOT: 188}


def test_many_snapshots_go_in_groups_that_spare_those_of_waiting_prompts():
    rng = random.Random(0)
    documents = [text(rng, 200) for _ in range(400)]
    simulation = Simulation(200_000, "recurrent", states=300, checking=False, sequences=8)
    snapshots, rankings = simulation.cache.rolling.snapshots, []
    evict = snapshots.evict
    snapshots.evict = lambda *given, **more: rankings.append(None) or evict(*given, **more)
    simulation.run(*documents[:20])
    simulation.scheduler.announce([("", as_tokens([*each, 1, 1])) for each in documents[:20]], until=[object()])
    simulation.run(*documents[20:], *(text(rng, 200) for _ in range(400)))
    assert 0 < len(rankings) < (snapshots.taken - 300) / 4
    assert all(each.usage.prefilled <= 3 for each in simulation.run(*([*each, 1, 1] for each in documents[:20])))
