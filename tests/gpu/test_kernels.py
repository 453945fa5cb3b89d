"""Each kernel equals its twin under Triton's interpreter."""

import random

import numpy as np
import pytest
import torch

from prefixq_engine.backends.cuda import attention, planes
from prefixq_engine.backends.cuda import checks as gpu_checks
from prefixq_engine.backends.cuda.backend import CudaBackend
from prefixq_engine.backends.cuda.levels import in_levels
from prefixq_engine.backends.reference import checks
from prefixq_engine.backends.reference.attention import PlainAttention
from prefixq_engine.backends.reference.backend import ReferenceBackend
from prefixq_engine.request import Sampling
from prefixq_engine.sampling.sampler import Sampler, choose
from prefixq_engine.scheduling.piece import RecurrentStage, in_tree_order
from prefixq_engine.scheduling.sequence import Sequence
from prefixq_engine.state.kinds import KeyValues, Recurrent
from prefixq_engine.state.pools import KeyValuePool
from prefixq_engine.tokens import as_tokens
from prefixq_engine.weights.matrix import KEPT_TYPES, Matrix
from tests.support.engines import random_prompts
from tests.support.planning import Simulation, sampled
from tests.support.quantised import random_matrix

ROUNDING = {torch.float32: 1e-4, torch.bfloat16: 0.01}


@pytest.fixture
def usual(gpu):
    return CudaBackend(gpu, torch.bfloat16, expands=False)


@pytest.fixture(params=ROUNDING, ids=str)
def backend(gpu, request):
    return CudaBackend(gpu, request.param, expands=request.param == torch.float32)


@pytest.mark.parametrize("name", sorted(kind.name for kind in KEPT_TYPES))
def test_products_and_embeddings_equal_those_of_the_dequantised_weights(usual, name, tmp_path):
    inputs = 512 if name.endswith(("K", "XS")) else 301 if name.endswith(("16", "32")) else 96
    matrix, bias = random_matrix(tmp_path, name, 37, inputs), torch.linspace(-1, 1, 37).bfloat16().float()
    weight, linear = torch.from_numpy(matrix.dequantize()), usual.linear(matrix, bias)
    checks.agree(usual.embedding(matrix)(torch.arange(37).flip(0)), weight.flip(0), 0.003)
    checks.agree(planes.expanded(matrix, usual.device, usual.dtype).low, weight, 0.003)
    for rows in (0, 1, 16, 17, 65, 257):
        exact = checks.made_up(rows, inputs)
        x = usual.place(exact)
        assert linear(x).shape == (rows, 37)
        if rows:
            checks.agree(linear(x), exact @ weight.T + bias, 0.01)
    checks.check_linear(usual, linear, weight, 5, bias)


def test_a_long_matrix_is_checked_on_its_first_rows(usual, tmp_path):
    linear, x = usual.linear(random_matrix(tmp_path, "Q5_K", 70, 256)), usual.place(checks.made_up(3, 256))
    assert torch.equal(linear.shortened(32)(x), linear(x)[:, :38])


def test_rows_of_several_types_and_a_rare_one_make_one_product(usual, tmp_path):
    parts = [random_matrix(tmp_path, name, 24, 256) for name in ("Q4_K", "Q4_K", "Q8_0", "F16", "IQ3_S")]
    matrix = Matrix.joined([parts[0][np.arange(24)[::-1]], *parts[1:]])
    for rows in (7, 300):
        checks.check_linear(usual, usual.linear(matrix), torch.from_numpy(matrix.dequantize()), rows)


@pytest.mark.parametrize(("rows", "crowded"), [(1, False), (9, False), (20, True), (90, False), (70, True)])
def test_grouped_experts(backend, rows, crowded, tmp_path):
    shapes = {"Q4_0": (96, 32), "Q8_0": (96, 32), "Q5_1": (32, 96)}
    matrices = [[random_matrix(tmp_path, name, *shape, seed=n) for n in range(5)] for name, shape in shapes.items()]
    exact, scores = checks.made_up(rows, 32), checks.made_up(rows, 5)
    x = backend.place(exact)
    shares, chosen = (scores + crowded * torch.tensor([-9, 9, -9, 0, 0])).sigmoid().topk(2)
    expected, experts = (
        ReferenceBackend().experts(*matrices, "gelu")(exact, chosen, shares),
        backend.experts(*matrices, "gelu"),
    )
    for mixture in (experts, experts.twin):
        checks.agree(mixture(x, chosen, shares), expected, 2 * ROUNDING[backend.dtype])


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "window"),
    [(1, 1, 8, None), (9, 3, 64, None), (14, 2, 20, 7), (32, 1, 16, 150), (2, 1, 256, 150), (2, 1, 512, None)],
)
def test_attention_on_random_trees(usual, heads, kv_heads, size, window, monkeypatch):
    monkeypatch.setattr(attention, "WORTH_SHARING", 20)
    rng, slots, kind = random.Random(heads), 3000, KeyValues(heads, kv_heads, size, window)
    torch.manual_seed(heads)
    scheduler = Simulation(slots, "window" if window else "full", slots // (window or 9) - 1, window).scheduler
    prompts = [[1] * 270 + prompt for prompt in random_prompts(rng, 6, vocabulary=100, longest_branch=40)] + [[2]]
    scheduler.add([Sequence(key, as_tokens(prompt), 50) for key, prompt in enumerate(prompts)])
    pool, by_position = KeyValuePool(kind, slots, usual.memory), torch.randn(400, 2, kv_heads, size).bfloat16()
    pool.keys.fill_(torch.nan), pool.values.fill_(torch.nan)
    for _ in range(3):
        pieces = in_tree_order(scheduler.plan())
        new = torch.cat([by_position[p.start : p.stop] + by_position[p.tokens] for p in pieces])
        step, queries = (
            usual.attention_step(kind, slots, pieces, usual.staging),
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


@pytest.mark.parametrize(
    "kind", [Recurrent(8, 4, 3, 16, 16), Recurrent(530, 2, 1, 24, 70), Recurrent(9, 5, 1, 128, 32)]
)
def test_the_convolution_and_the_delta_rule(backend, kind):
    checks.check_recurrence(backend, kind, ROUNDING[backend.dtype])


def test_stages_in_levels_give_what_they_give_in_turn():
    rng = random.Random(0)
    for _ in range(300):
        stages = [RecurrentStage(n, 1, rng.randrange(6), rng.randrange(6)) for n in range(rng.randint(1, 10))]
        in_turn, together = ([(slot,) for slot in range(6)] for _ in range(2))
        for row, _, source, target in stages:
            in_turn[target] = (*in_turn[source], row)
        for level in in_levels(stages):
            for row, _, source, target in rng.sample(level, len(level)):
                together[target] = (*together[source], row)
        assert together == in_turn


def test_norms_and_rotations(backend):
    for shape in ((70,), (3, 20), (5000,)):
        checks.check_norm(backend, *shape)
    for heads, size, pairs in ((3, 20, 7), (40, 512, 256)):
        checks.check_rotation(backend, heads, size, pairs)


def test_sampling_draws_what_the_cpu_draws(usual):
    gpu_checks.check_sampling(usual)
    logits = torch.randn(60, 700, generator=torch.Generator().manual_seed(0)) * 2
    logits[:, ::3], logits[0, 5], logits[1, 7], logits[2] = -torch.inf, torch.nan, torch.inf, -torch.inf
    rng = random.Random(0)
    options = [
        Sampling(*map(rng.choice, ([0, 0.3, 2], [0, -1, 1, 40, 10**9], [1, 1e-9, 0.9], [0, 0.1, 1])), seed=row)
        for row in range(60)
    ]
    given, same = ([Sampler(each) for each in options] for _ in range(2))
    for rows in (range(60), [row for row, each in enumerate(options) if each.top_k in (1, 40)], range(60)):
        drawn = usual.choose(logits[rows], [given[row] for row in rows])
        assert drawn == choose(ReferenceBackend(), logits[rows], [same[row] for row in rows])
