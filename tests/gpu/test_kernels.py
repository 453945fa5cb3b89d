"""Each kernel equals its twin under Triton's interpreter."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from prefixq_engine.backends.cuda import planes
from prefixq_engine.backends.operations import DeltaWeights
from prefixq_engine.backends.reference import checks
from prefixq_engine.backends.reference.backend import ReferenceBackend
from prefixq_engine.weights.matrix import CODEBOOK_TYPES, KEPT_TYPES, Matrix
from tests.support.gpus import ROUNDING
from tests.support.quantised import random_matrix


@pytest.mark.parametrize("name", sorted(kind.name for kind in KEPT_TYPES))
def test_products_and_embeddings_equal_those_of_the_dequantised_weights(usual, name, tmp_path):
    inputs = 512 if name.endswith(("K", "S", "M")) else 301 if name.endswith(("16", "32")) else 160
    matrix, bias = random_matrix(tmp_path, name, 37, inputs), torch.linspace(-1, 1, 37).bfloat16().float()
    weight, linear = torch.from_numpy(matrix.dequantize()), usual.linear(matrix, bias)
    checks.agree(usual.embedding(matrix)(torch.arange(37).flip(0)), weight.flip(0), 0.003)
    checks.agree(planes.expanded(matrix, usual.device, usual.dtype).low, weight, 0.003)
    for rows in (17,) if matrix.type in CODEBOOK_TYPES else (0, 1, 16, 17, 65, 257):
        exact = checks.made_up(rows, inputs)
        x = usual.place(exact)
        assert linear(x).shape == (rows, 37)
        if rows:
            checks.agree(linear(x), exact @ weight.T + bias, 0.01)
    checks.check_linear(usual, linear, weight, 5, bias)


@pytest.mark.parametrize(("name", "inputs"), [("Q5_1", 160), ("MXFP4", 96), ("Q3_K", 256), ("IQ1_M", 256), ("F32", 7)])
def test_the_memory_that_a_matrix_will_take_is_known_before_it_is_read(usual, name, inputs, tmp_path):
    matrix = random_matrix(tmp_path, name, 5, inputs)
    held = planes.quantised(matrix, usual.device)
    taken = sum(each.nbytes for each in (held.low, held.high, held.scales, held.offsets) if each is not None)
    assert planes.quantised_bytes(matrix.parts[0].tensor) == taken


def test_a_long_matrix_is_checked_on_its_first_rows(usual, tmp_path):
    linear, x = usual.linear(random_matrix(tmp_path, "Q5_K", 70, 256)), usual.place(checks.made_up(3, 256))
    assert torch.equal(linear.shortened(32)(x), linear(x)[:, :38])


def test_rows_of_several_types_and_a_rare_one_make_one_product(usual, tmp_path):
    parts = [random_matrix(tmp_path, name, 24, 256) for name in ("Q4_K", "Q4_K", "Q8_0", "F16", "TQ2_0")]
    matrix = Matrix.joined([parts[0][np.arange(24)[::-1]], *parts[1:]])
    for rows in (7, 300):
        checks.check_linear(usual, usual.linear(matrix), torch.from_numpy(matrix.dequantize()), rows)


@pytest.mark.parametrize(("up_type", "biased"), [("Q4_0", ()), ("Q4_0", (1, 2)), ("Q8_0", (0, 1))])
def test_feed_forward_networks(backend, up_type, biased, tmp_path):
    shapes = [("Q4_0", 96, 32), (up_type, 96, 32), ("Q5_1", 32, 96)]
    matrices = [random_matrix(tmp_path, *shape, seed=part) for part, shape in enumerate(shapes)]
    biases = [checks.made_up(each.outputs, seed=n) / 64 if n in biased else None for n, each in enumerate(matrices)]
    for activation, rows in (("silu", 3), ("gelu", 17), ("gelu", 257)):
        x = 16 * checks.made_up(rows, 32)
        network = backend.feed_forward(matrices, biases, activation)
        expected = ReferenceBackend().feed_forward(matrices, biases, activation)
        checks.agree(network.inner(backend.place(x)), expected.inner(x), 2 * ROUNDING[backend.dtype])
        checks.agree(network(backend.place(x)), expected(x), 2 * ROUNDING[backend.dtype])


def test_gates_and_gated_norms(backend):
    for size in (20, 1100):
        checks.check_gating(backend, size, ROUNDING[backend.dtype])
        checks.check_gated_norm(backend, size, ROUNDING[backend.dtype])


@pytest.mark.parametrize("shape", [(2, 6, 16, 16), (3, 3, 24, 70), (4, 8, 128, 32)])
def test_the_delta_rules_inputs(backend, shape):
    checks.check_delta_preparation(backend, *shape, ROUNDING[backend.dtype])


def test_the_tiny_decay_of_a_long_memory_keeps_its_precision(usual):
    biases = torch.linspace(-30, 30, 121)
    weights = DeltaWeights(1, 16, 16, 1e-6, torch.zeros(121, dtype=torch.int64), biases, -torch.ones(121))
    inputs = usual.delta_preparation(weights)(usual.place(torch.zeros(1, 123 * 16)), usual.place(torch.zeros(1, 242)))
    torch.testing.assert_close(inputs.decay[0], -F.softplus(biases), rtol=2e-5, atol=0)


def test_norms_and_rotations(backend):
    for shape in ((70,), (3, 20), (5000,)):
        checks.check_norm(backend, *shape)
    for heads, size, pairs in ((3, 20, 7), (40, 512, 256)):
        checks.check_rotation(backend, heads, size, pairs)
