"""Routing, grouping and the experts' products equal their twins under Triton's interpreter."""

import pytest
import torch

from prefixq_engine.backends.cuda import routing
from prefixq_engine.backends.operations import ExpertBiases, SharedExpert
from prefixq_engine.backends.reference import checks
from prefixq_engine.backends.reference.backend import ReferenceBackend
from tests.support.gpus import ROUNDING
from tests.support.quantised import random_matrix


@pytest.mark.parametrize(("count", "used", "scaled"), [(1, 1, False), (6, 6, True), (70, 3, True), (512, 10, False)])
def test_routing(backend, count, used, scaled):
    checks.check_routing(backend, count, used, scaled=scaled)


def test_any_scores_choose_different_experts_that_exist_and_a_nan_shows_in_the_shares(usual):
    nan, inf = torch.nan, torch.inf
    scores = torch.tensor([[nan] * 5, [1, 2, nan, 3, 4], [inf] * 5, [-inf] * 5, [-inf, -inf, 0, -inf, -inf], [7] * 5])
    experts, shares = usual.routing(5, 3, None)(usual.place(scores))
    assert all(len(set(row) & set(range(5))) == 3 for row in experts.tolist())
    assert shares[:3].isnan().all()
    assert (experts[4, 0], shares[4].tolist()) == (2, [1, 0, 0])
    assert shares[5].tolist() == pytest.approx([1 / 3] * 3)


@pytest.mark.parametrize(("rows", "used", "count"), [(1, 1, 1), (1, 3, 30), (40, 2, 7), (700, 3, 9)])
@pytest.mark.parametrize("skew", [0, 1, 100])
@pytest.mark.parametrize("height", [16, 64])
def test_each_pair_is_in_one_tile_of_its_expert(gpu, rows, used, count, skew, height):
    chosen = (checks.made_up(rows, count) + skew * checks.made_up(count)).topk(used).indices
    routes = routing.group(gpu, chosen, count, height)
    listed = [
        (expert, pair)
        for expert, start, stop in routes.tiles.tolist()
        for pair in routes.pairs[start : min(stop, start + height)].tolist()
    ]
    assert listed == sorted((expert, pair) for pair, expert in enumerate(chosen.flatten().tolist()))


@pytest.mark.parametrize(
    ("rows", "crowded", "up_type"),
    [(1, False, "Q4_0"), (9, False, "Q8_0"), (20, True, "Q4_0"), (90, False, "Q4_0"), (70, True, "Q8_0")],
)
def test_grouped_experts(backend, rows, crowded, up_type, tmp_path):
    shapes = [("Q4_0", 96, 32), (up_type, 96, 32), ("Q5_1", 32, 96)]
    matrices = [
        [random_matrix(tmp_path, *shape, seed=5 * part + expert) for expert in range(5)]
        for part, shape in enumerate(shapes)
    ]
    x = checks.made_up(rows, 32)
    scores = checks.made_up(rows, 5) + crowded * torch.tensor([-9, 9, -9, 0, 0])
    shares, chosen = scores.sigmoid().topk(2)
    expected = ReferenceBackend().experts(*matrices, "gelu")(x, chosen, shares)
    shared, residual = backend.place(expected.flip(1)), backend.place(expected.roll(1, 1))
    gate = checks.made_up(rows, 1)

    experts = backend.experts(*matrices, "gelu")
    for mixture in (experts, experts.twin):
        checks.agree(mixture(backend.place(x), chosen, shares), expected, 2 * ROUNDING[backend.dtype])
        result = mixture(backend.place(x), chosen, shares, SharedExpert(shared, backend.place(gate)), residual)
        checks.agree(result, expected + shared * gate.sigmoid() + residual, 2 * ROUNDING[backend.dtype])


@pytest.mark.parametrize(
    ("up_type", "activation"), [("MXFP4", "clamped_swiglu"), ("Q8_0", "clamped_swiglu"), ("Q8_0", "silu")]
)
def test_experts_with_biases(backend, up_type, activation, tmp_path):
    """The biases take gates and ups beyond the clamps. As in gpt-oss, no size is a multiple of a tile's."""
    shapes = [("MXFP4", 96, 32), (up_type, 96, 32), ("MXFP4", 32, 96)]
    matrices = [
        [random_matrix(tmp_path, *shape, seed=3 * part + expert) for expert in range(3)]
        for part, shape in enumerate(shapes)
    ]
    biases = ExpertBiases(*(8 * checks.made_up(3, shape[1], seed=part) for part, shape in enumerate(shapes)))
    x = checks.made_up(9, 32) * 8
    shares, chosen = checks.made_up(9, 3).sigmoid().topk(2)
    expected = ReferenceBackend().experts(*matrices, activation, biases)(x, chosen, shares)

    experts = backend.experts(*matrices, activation, biases)
    for mixture in (experts, experts.twin):
        checks.agree(mixture(backend.place(x), chosen, shares), expected, 2 * ROUNDING[backend.dtype])
