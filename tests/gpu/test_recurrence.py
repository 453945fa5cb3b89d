"""The convolution and the delta rule: their kernels, and the table that lets one graph serve any stages."""

import random

import pytest
import torch
import torch.nn.functional as F

from prefixq_engine.backends.cuda.chains import most_lines, plan_table
from prefixq_engine.backends.cuda.staging import StaticStaging
from prefixq_engine.backends.reference import checks
from prefixq_engine.backends.reference.recurrence import TorchRecurrentStep
from prefixq_engine.scheduling.piece import RecurrentStage
from prefixq_engine.state.kinds import Recurrent
from prefixq_engine.state.memory import Memory
from prefixq_engine.state.pools import RecurrentPool
from tests.support.gpus import ROUNDING

SLOTS = 8


def random_stages(rng, most_rows, lengths):
    """Between any slots, with the zero slot as one more source."""
    stages = []
    row = 0
    while row < most_rows:
        rows = min(rng.choice(lengths), most_rows - row)
        stages.append(RecurrentStage(row, rows, rng.randrange(SLOTS + 1), rng.randrange(SLOTS)))
        row += rows
    return stages


def singles_and_chains(table):
    """Each as a list of stages."""
    lines = table.tolist()
    singles, chains, _, _ = lines[0]
    spans = lines[1 + singles : 1 + singles + chains]
    return [[line] for line in lines[1 : 1 + singles]], [lines[start:stop] for start, stop, _, _ in spans]


@pytest.mark.parametrize(
    "kind", [Recurrent(8, 4, 3, 16, 16), Recurrent(530, 2, 1, 24, 70), Recurrent(9, 5, 1, 128, 32)]
)
def test_the_convolution_and_the_delta_rule(backend, kind):
    checks.check_recurrence(backend, kind, ROUNDING[backend.dtype])


def test_singles_and_chains_in_any_order_give_what_the_stages_give_in_turn():
    def histories(stages):
        slots = [(slot,) for slot in range(SLOTS + 1)]
        for row, _, source, target in stages:
            slots[target] = (*slots[source], row)
        return slots

    rng = random.Random(0)
    for _ in range(500):
        rows = rng.randint(0, 10)
        stages = random_stages(rng, rows, [1, 1, 1, 2])
        table = plan_table(stages, chunk_rows=1)
        singles, chains = singles_and_chains(table)
        shuffled = [stage for chain in rng.sample(singles + chains, len(singles + chains)) for stage in chain]
        assert sorted(map(tuple, shuffled)) == stages
        assert histories(shuffled) == histories(stages)
        assert len(table) <= most_lines(rows)


def test_stages_that_only_read_the_same_slot_are_independent():
    stages = [RecurrentStage(0, 1, 0, 1), RecurrentStage(1, 1, 0, 2), RecurrentStage(2, 5, 0, 3)]
    stages += [RecurrentStage(7, 2, 0, 4), RecurrentStage(9, 1, 4, 5)]
    singles, chains = singles_and_chains(plan_table(stages, chunk_rows=32))
    assert (len(singles), [len(chain) for chain in chains]) == (2, [1, 2])


def test_the_rows_of_a_decoding_step_all_run_side_by_side():
    stages = [RecurrentStage(row, 1, 3 * row, 3 * row + row % 2) for row in range(256)]
    singles, chains = singles_and_chains(plan_table(stages, chunk_rows=32))
    assert (len(singles), chains) == (256, [])


@pytest.mark.parametrize("padded_rows", [1, 2, 48])
def test_a_graph_of_no_stages_replays_any_stages_whatever_the_padding_holds(gpu, usual, padded_rows):
    kind = Recurrent(channels=70, taps=4, heads=2, key_size=16, value_size=40)
    pool = RecurrentPool(kind, SLOTS, usual.memory)
    twin_pool = RecurrentPool(kind, SLOTS, Memory())
    for each in (pool, twin_pool):
        each.tails[:SLOTS] = checks.made_up(SLOTS, *each.tails.shape[1:])
        each.matrices[:SLOTS] = checks.made_up(SLOTS, *each.matrices.shape[1:])
    taps = checks.made_up(kind.taps, kind.channels)

    def made_up_inputs(seed):
        queries, keys = F.normalize(checks.made_up(2, padded_rows, 2, 16, seed=seed), dim=-1)
        decay, strength = checks.made_up(2, padded_rows, 2, seed=seed).sigmoid()
        values = checks.made_up(padded_rows, 2, 40, seed=seed)
        return [checks.made_up(padded_rows, 70, seed=seed), queries, keys, values, -decay, strength]

    def run(step, pool, x, *others):
        return torch.cat([step.convolve(pool, x, taps), step.delta_rule(pool, *others).flatten(1)], 1)

    staging = StaticStaging(gpu)
    staging.begin(padded_rows, padded_rows)
    padding = usual.recurrent_step(kind, [], staging)
    inputs = made_up_inputs(0)
    replay = gpu.capture(lambda: run(padding, pool, *inputs))
    rng = random.Random(padded_rows)
    for seed, lengths in enumerate(([1], [1, 1, 2, 35], [1, 3], [48])):
        rows = padded_rows if seed % 2 else rng.randint(1, min(6, padded_rows))
        stages = random_stages(rng, rows, lengths)
        for static, new in zip(inputs, made_up_inputs(seed), strict=True):
            static[:rows] = new[:rows]
            static[rows:] = torch.nan
        staging.begin(padded_rows, padded_rows)
        usual.recurrent_step(kind, stages, staging)
        expected = run(TorchRecurrentStep(kind, stages), twin_pool, *inputs)
        checks.agree(replay()[:rows], expected[:rows], 1e-4)
        checks.agree(pool.tails, twin_pool.tails, 0)
        checks.agree(pool.matrices, twin_pool.matrices, 1e-4)
