"""Each tuned kernel against its plain twin."""

import random

import pytest
import torch

from prefixq_engine.backends.operations import DeltaInputs
from prefixq_engine.backends.reference.attention import PlainAttention, SharedPrefixAttention
from prefixq_engine.backends.reference.attention_plan import plan_attention
from prefixq_engine.backends.reference.delta_rule import SingleRows, chunked_delta_rule, plain_delta_rule
from prefixq_engine.backends.reference.linear import PlainLinear, fastest_linear
from prefixq_engine.scheduling.layout import Layout
from prefixq_engine.scheduling.sequence import Sequence
from prefixq_engine.tokens import as_tokens
from tests.support.engines import random_prompts
from tests.support.planning import Simulation, sampled
from tests.support.variants import seeds


@pytest.mark.parametrize("rows", [1, 5, 300])
@pytest.mark.parametrize("biased", [False, True])
def test_linear(rows, biased):
    torch.manual_seed(0)
    weight, bias = torch.randn(70, 48) / 7, torch.randn(70) if biased else None
    x, other = torch.randn(rows, 48), torch.randn(rows, 70)
    tuned, plain = fastest_linear(weight, bias), PlainLinear(weight, bias)
    torch.testing.assert_close(tuned(x), plain(x))
    for activation in ("silu", "gelu"):
        torch.testing.assert_close(tuned.activated(x, activation), plain.activated(x, activation))
    torch.testing.assert_close(tuned.times(x, other), plain.times(x, other))
    torch.testing.assert_close(tuned.plus(x, other), plain.plus(x, other))


@seeds(8, quick=2)
@pytest.mark.parametrize("window", [None, 7, 300])
def test_attention(seed, window):
    rng, slots = random.Random(seed), 8000
    torch.manual_seed(seed)
    heads, kv_heads = rng.choice([(1, 1), (6, 2), (4, 4)])
    simulation = Simulation(slots, "window" if window else "full", 25, window, prefill_tokens=rng.choice([50, 300]))
    cache, scheduler = simulation.cache, simulation.scheduler
    if seed % 2:  # Scattered slots, which cannot be read in place.
        cache.pool.release(cache.pool.allocate(slots)[::2])
    prompts = random_prompts(rng, 12, vocabulary=100, longest_branch=400)
    scheduler.add([Sequence(key, as_tokens(prompt), 50) for key, prompt in enumerate(prompts)])
    keys, values = pool = torch.full((2, kv_heads, slots, 16), torch.nan)
    by_position, by_token = torch.randn(2, 2, kv_heads, slots, 16) * 0.7
    for _ in range(20):
        pieces = Layout(scheduler.plan()).pieces
        for piece in pieces:  # Equal prefixes have equal keys and values, even in different slots.
            own, new = (piece.window_slots() if window else piece.slots)[-piece.rows :], slice(piece.start, piece.stop)
            pool[:, :, own] = by_position[:, :, new] + by_token[:, :, piece.tokens]
        queries = torch.randn(sum(piece.rows for piece in pieces), heads, 16)
        torch.testing.assert_close(
            SharedPrefixAttention(pieces, heads, kv_heads, slots, window)(queries, keys, values, 0.3),
            PlainAttention(pieces, window)(queries, keys, values, 0.3),
        )
        for sequence in sampled(scheduler, pieces):
            sequence.append(rng.randrange(100))


def test_sequences_under_one_long_prefix_attend_to_it_in_one_product(kind):
    scheduler = Simulation(5000, kind, states=100, window=600, prefill_tokens=5000).scheduler
    scheduler.add([Sequence(key, as_tokens([key % 2] * 1000 + [key, key]), 9) for key in range(2, 22)])
    for sequence in sampled(scheduler, scheduler.plan()):
        sequence.append(1)
    window, shared = (600, 597) if kind == "window" else (None, 1000)
    plan = plan_attention(Layout(scheduler.plan()).pieces, window)
    assert [(span.rows.stop - span.rows.start, len(span.slots)) for span in plan.spans] == [(10, shared)] * 2
    assert [bundle.slots.shape for bundle in plan.bundles] == [(20, 3)]


def delta_inputs(rows, fastest_decay):
    torch.manual_seed(rows)
    queries, keys = torch.nn.functional.normalize(torch.randn(2, rows, 3, 16) + 1, dim=-1)
    values, decay = torch.randn(rows, 3, 8), -fastest_decay * torch.rand(rows, 3) ** 4
    return DeltaInputs(queries, keys, values, decay, torch.rand(rows, 3))


@pytest.mark.parametrize("rows", [2, 63, 64, 65, 131, 3000])
@pytest.mark.parametrize("fastest_decay", [0.001, 1, 300])
def test_delta_rule_in_chunks_and_row_by_row_never_drifts(rows, fastest_decay):
    inputs, start = delta_inputs(rows, fastest_decay), torch.randn(3, 16, 8)
    plain, chunked, single = torch.empty_like(start), torch.empty_like(start), start.clone()
    expected, step = plain_delta_rule(inputs, start, plain), SingleRows(inputs)
    close = {"atol": 1e-4, "rtol": 1e-4}
    torch.testing.assert_close(chunked_delta_rule(inputs, start, chunked), expected, **close)
    torch.testing.assert_close(torch.cat([step(row, single, single) for row in range(rows)]), expected, **close)
    torch.testing.assert_close([chunked, single], [plain, plain], **close)
