"""Attention's kernels under Triton's interpreter, and the memory that they take."""

import random

import pytest
import torch

from prefixq_engine.backends.cuda import attention
from prefixq_engine.backends.reference import checks
from prefixq_engine.backends.reference.attention import PlainAttention
from prefixq_engine.scheduling.layout import Layout
from prefixq_engine.scheduling.sequence import Sequence
from prefixq_engine.state.kinds import KeyValues
from prefixq_engine.state.pools import KeyValuePool
from prefixq_engine.tokens import as_tokens
from tests.support.engines import random_prompts
from tests.support.gpus import ROUNDING
from tests.support.planning import Simulation, sampled


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "window"),
    [(1, 1, 8, None), (9, 3, 64, None), (14, 2, 20, 7), (32, 1, 16, 150), (2, 1, 256, 150), (2, 1, 512, None)],
)
def test_attention_on_random_trees(usual, heads, kv_heads, size, window, monkeypatch):
    monkeypatch.setattr(attention, "SHARING", attention.SHARING._replace(worth=20))
    rng, slots, kind = random.Random(heads), 3000, KeyValues(heads, kv_heads, size, window)
    torch.manual_seed(heads)
    scheduler = Simulation(slots, "window" if window else "full", slots // (window or 9) - 1, window).scheduler
    prompts = [[1] * 270 + prompt for prompt in random_prompts(rng, 6, vocabulary=100, longest_branch=40)] + [[2]]
    scheduler.add([Sequence(key, as_tokens(prompt), 50) for key, prompt in enumerate(prompts)])
    pool, by_position = KeyValuePool(kind, slots, usual.memory), torch.randn(400, 2, kv_heads, size).bfloat16()
    pool.keys.fill_(torch.nan), pool.values.fill_(torch.nan)
    for _ in range(3):
        layout = Layout(scheduler.plan())
        pieces = layout.pieces
        new = torch.cat([by_position[p.start : p.stop] + by_position[p.tokens] for p in pieces])
        step, queries = (
            usual.attention_step(kind, slots, layout, usual.staging),
            torch.randn(len(new), heads, size).bfloat16(),
        )
        step.write(pool, *new.unbind(1))
        expected = PlainAttention(pieces, window)(queries.float(), pool.keys, pool.values, size**-0.5)
        checks.agree(step.attend(pool, queries, size**-0.5), expected, 0.005)
        for sequence in sampled(scheduler, pieces):
            sequence.append(rng.randrange(100))


def test_attention_writes_and_reads_as_its_twin_does(backend):
    for window in (None, 120):
        checks.check_attention(backend, KeyValues(4, 2, 24, window), ROUNDING[backend.dtype])
