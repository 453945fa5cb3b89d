"""Attention's kernels under Triton's interpreter, and the memory that they take."""

import random

import pytest
import torch

from prefixq_engine.backends.cuda import attention
from prefixq_engine.backends.cuda.backend import CudaBackend
from prefixq_engine.backends.reference import checks
from prefixq_engine.backends.reference.attention import PlainAttention
from prefixq_engine.scheduling.layout import Layout
from prefixq_engine.scheduling.sequence import Sequence
from prefixq_engine.state.kinds import KeyValues
from prefixq_engine.state.pools import KeyValuePool
from prefixq_engine.tokens import as_tokens
from tests.support.engines import random_prompts
from tests.support.gpus import ROUNDING, EmptyGpu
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


def transcript(turns):
    """A request for each turn, so that the last one passes as many forks."""
    return [[1] * (400 * turn) + [2] * 9 for turn in range(1, turns + 1)]


@pytest.mark.parametrize("seed", range(12))
def test_partial_results_take_at_most_a_constant_times_the_rows(seed, monkeypatch):
    """Beside a fixed number for the items that fill the GPU. The kernels get the buffers that are measured."""
    rng, gpu, sizes = random.Random(seed), EmptyGpu(), []
    gpu.processors = rng.choice([4, 132])
    gpu.launch = lambda _, __, *given, **___: sizes.extend(
        each.numel() for each in given if isinstance(each, torch.Tensor) and each.dtype == torch.float32
    )
    window = rng.choice([None, None, 1000])
    kind = KeyValues(*rng.choice([(32, 8, 128), (16, 1, 256), (8, 8, 64)]), window)
    prompts = transcript([60, 200][seed]) if seed < 2 else random_prompts(rng, 150, 5, rng.choice([50, 600, 3000]))
    slots = sum(map(len, prompts)) + 5000
    kind_name = "window" if window else "full"
    scheduler = Simulation(slots, kind_name, 400, window, prefill_tokens=4096, sequences=256).scheduler
    scheduler.add([Sequence(key, as_tokens(prompt), 500) for key, prompt in enumerate(prompts)])
    backend = CudaBackend(gpu, torch.bfloat16, expands=True)
    pool = KeyValuePool(kind, slots, backend.memory)

    decoding_steps = 0
    while decoding_steps < 2:
        layout = Layout(scheduler.plan())
        queries = torch.empty(layout.rows, kind.heads, kind.head_size, dtype=torch.bfloat16, device="meta")
        sizes.clear()
        backend.attention_step(kind, slots, layout, backend.staging).attend(pool, queries, 1.0)
        to_fill_the_gpu = 4 * gpu.processors * 128 * kind.head_size
        assert 0 < max(sizes) <= 10 * queries.numel() + 1.1 * to_fill_the_gpu
        for sequence in sampled(scheduler, layout.pieces):
            sequence.append(7)
        decoding_steps += all(piece.decodes for piece in layout.pieces)
