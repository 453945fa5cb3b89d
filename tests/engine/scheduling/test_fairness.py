"""Priority first, and then the tenant that has had the fewest tokens."""

import random
from collections import Counter
from itertools import count

import pytest

from prefixq_engine.scheduling.sequence import Sequence
from prefixq_engine.tokens import as_tokens
from tests.support.planning import Simulation

JOBS = {"short": (20, 2), "long prompts": (3000, 4), "long answers": (10, 900), "one token": (60, 1)}
"""A prompt's tokens and an answer's."""


class Tenants:
    """Each keeps some jobs of its kind waiting."""

    def __init__(self, simulation):
        self.simulation, self.sequences, self._keys, self._rng = simulation, [], count(), random.Random(0)

    def run(self, steps, **kinds):
        """Returns the tokens that were computed for each tenant."""
        scheduler, before = self.simulation.scheduler, self._used()
        for _ in range(steps):
            waiting = Counter(sequence.party.tenant for sequence in scheduler.waiting)
            new = [self._job(tenant, kind) for tenant, kind in kinds.items() for _ in range(12 - waiting[tenant])]
            self.sequences += new
            scheduler.add(new)
            self.simulation.step()
        return self._used() - before

    def recomputed(self):
        return sum(sequence.usage.recomputed for sequence in self.sequences)

    def _job(self, tenant, kind):
        prompt_tokens, max_tokens = JOBS[kind]
        prompt = as_tokens(self._rng.choices(range(50_000), k=prompt_tokens))
        return Sequence(next(self._keys), prompt, max_tokens, salt=tenant, tenant=tenant)

    def _used(self):
        used = Counter()
        for sequence in self.sequences:
            used[sequence.party.tenant] += sequence.usage.prefilled + sequence.usage.decoded + sequence.usage.recomputed
        return used


@pytest.mark.parametrize("tokens", [500_000, 7000], ids=["ample memory", "tight memory"])
@pytest.mark.parametrize(
    ("kind", "ann", "bob"),
    [
        ("full", "short", "long prompts"),
        ("recurrent", "long answers", "one token"),
        ("window", "long answers", "short"),
    ],
)
def test_two_busy_tenants_get_equal_tokens_and_undo_little_of_each_others_work(kind, ann, bob, tokens):
    limits = {"states": 40, "checking": False, "sequences": 12, "prefill_tokens": 256}
    both, alone = (Tenants(Simulation(tokens, kind, **limits)) for _ in range(2))
    both.run(50, ann=ann)  # Being alone earns the other no credit.
    used = both.run(1500, ann=ann, bob=bob)
    if (ann, tokens) == ("long answers", 7000):  # These fill the memory by themselves, and leave rows for the other.
        alone.run(50, ann=ann)
        assert used["ann"] >= 0.9 * min(used["bob"], alone.run(1500, ann=ann)["ann"])
        assert used["bob"] >= 0.9 * used["ann"]
    else:
        assert used["ann"] == pytest.approx(used["bob"], rel=0.1)
    assert both.recomputed() - alone.recomputed() < 0.1 * used.total()


def test_a_tenant_that_wanted_little_for_long_cannot_shut_the_other_out_later():
    tenants = Tenants(Simulation(500_000, checking=False, sequences=12, prefill_tokens=256))
    tenants.simulation.scheduler.add([Sequence(-1, as_tokens([1]), 9000, tenant="bob")])
    tenants.run(300, ann="one token")
    used = tenants.run(40, ann="one token", bob="one token")
    assert used["ann"] == pytest.approx(used["bob"], rel=0.1)


@pytest.mark.parametrize("tokens", [50_000, 2150], ids=["pauses", "is preempted"])
def test_a_sequence_that_is_overtaken_keeps_what_it_can(kind, tokens):
    simulation = Simulation(tokens, kind, states=8, checking=False, sequences=1)
    slow = Sequence(0, as_tokens(range(2000)), 100)
    urgent = Sequence(1, as_tokens(range(5000, 5200)), 3, priority=1)
    simulation.scheduler.add([slow])
    simulation.step(), simulation.step()
    simulation.scheduler.add([urgent])
    assert [simulation.step() for _ in range(3)] == [[], [], [urgent]]
    simulation.run()
    assert (len(slow.tokens), slow.usage.recomputed) == (2099, 0)


def test_an_urgent_sequence_that_grows_preempts_an_older_one(kind):
    simulation = Simulation(400, kind, states=8, checking=False)
    old, urgent = Sequence(0, as_tokens([1]), 390), Sequence(1, as_tokens([2]), 300, priority=1)
    simulation.scheduler.add([old])
    simulation.step()
    simulation.scheduler.add([urgent])
    assert [each for _ in range(300) for each in simulation.step()] == [urgent]


@pytest.mark.parametrize("second_tenant", ["ann", "bob"])
def test_a_request_that_waits_for_memory_holds_up_no_other_tenant_and_is_not_starved(second_tenant):
    tenants = Tenants(Simulation(4000, checking=False, sequences=12))
    first = Sequence(-1, as_tokens(range(2100)), 300, tenant="ann")
    second = Sequence(-2, as_tokens(range(1, 3991)), 2, tenant=second_tenant)
    tenants.simulation.scheduler.add([first])
    tenants.simulation.step()
    tenants.simulation.scheduler.add([second])
    assert tenants.run(290, cy="short")["cy"] > 290 * 100
    assert (tenants.recomputed(), second.usage.prefilled) == (0, 0)
    tenants.run(60, cy="short")
    assert (len(first.tokens), len(second.tokens)) == (2399, 3991)


@pytest.mark.parametrize("light_tenant", ["ann", "zed"])
def test_a_tenant_that_wants_little_is_in_every_step(light_tenant):
    tenants = Tenants(Simulation(500_000, checking=False, sequences=12))
    light = Sequence(-1, as_tokens([1]), 900, tenant=light_tenant)
    tenants.run(5, max="long answers")
    tenants.simulation.scheduler.add([light])
    tenants.run(100, max="long answers")
    assert len(light.tokens) == 101
