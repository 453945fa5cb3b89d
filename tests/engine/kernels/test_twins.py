"""Each tuned kernel against its plain twin."""

import random

import pytest
import torch

from prefixq_engine.kernels.attention import PlainAttention, SharedPrefixAttention
from prefixq_engine.kernels.linear import PlainLinear, fastest_linear
from prefixq_engine.planning.attention_plan import in_tree_order, plan_attention
from prefixq_engine.planning.prefix_cache import PrefixCache
from prefixq_engine.planning.scheduler import Scheduler, StepLimits
from prefixq_engine.planning.sequence import Sequence
from prefixq_engine.tokens import as_tokens
from tests.support.engines import random_prompts


@pytest.mark.parametrize("rows", [1, 5, 300])
@pytest.mark.parametrize("biased", [False, True])
def test_linear(rows, biased):
    torch.manual_seed(0)
    weight, bias = torch.randn(70, 48) / 7, torch.randn(70) if biased else None
    x, other = torch.randn(rows, 48), torch.randn(rows, 70)
    tuned, plain = fastest_linear(weight, bias), PlainLinear(weight, bias)
    torch.testing.assert_close(tuned(x), plain(x))
    torch.testing.assert_close(tuned.activated(x, "silu"), plain.activated(x, "silu"))
    torch.testing.assert_close(tuned.times(x, other), plain.times(x, other))
    torch.testing.assert_close(tuned.plus(x, other), plain.plus(x, other))


@pytest.mark.parametrize("seed", range(12))
def test_attention(seed):
    rng, slots = random.Random(seed), 8000
    torch.manual_seed(seed)
    heads, kv_heads = rng.choice([(1, 1), (6, 2), (4, 4)])
    cache = PrefixCache(slots)
    if seed % 2:  # Scattered slots, which cannot be read in place.
        cache.pool.release(cache.pool.allocate(slots)[::2])
    scheduler = Scheduler(cache, StepLimits(prefill_tokens=rng.choice([50, 300])))
    prompts = random_prompts(rng, 12, vocabulary=100, longest_branch=400)
    scheduler.add([Sequence(key, as_tokens(prompt), 50) for key, prompt in enumerate(prompts)])
    keys, values = torch.randn(2, kv_heads, slots, 16)
    for _ in range(20):
        pieces = in_tree_order(scheduler.plan())
        queries = torch.randn(sum(piece.rows for piece in pieces), heads, 16)
        torch.testing.assert_close(
            SharedPrefixAttention(pieces, heads, kv_heads, slots)(queries, keys, values, 0.3),
            PlainAttention(pieces)(queries, keys, values, 0.3),
        )
        for piece in pieces:
            if piece.samples:
                piece.sequence.append(rng.randrange(100))


def test_sequences_under_one_long_prefix_attend_to_it_in_one_product():
    scheduler = Scheduler(PrefixCache(5000), StepLimits(prefill_tokens=5000))
    scheduler.add([Sequence(key, as_tokens([key % 2] * 1000 + [key, key]), 9) for key in range(2, 22)])
    for piece in scheduler.plan():
        piece.sequence.append(1)
    plan = plan_attention(in_tree_order(scheduler.plan()))
    assert [(span.rows.stop - span.rows.start, len(span.slots)) for span in plan.spans] == [(10, 1000)] * 2
    assert [bundle.slots.shape for bundle in plan.bundles] == [(20, 3)]
