"""The C kernels against their twins: for each instruction set here, and for AVX-512's code on plain definitions."""

import random

import numpy as np
import pytest
import torch

from prefixq_engine.backends import checks, choice
from prefixq_engine.backends.native import NativeBackend
from prefixq_engine.kernels.attention import PlainAttention
from prefixq_engine.kernels.native import build, library
from prefixq_engine.planning.attention_plan import in_tree_order
from prefixq_engine.planning.sequence import Sequence
from prefixq_engine.state.key_values import KeyValuePool
from prefixq_engine.state.kinds import KeyValues, Recurrent
from prefixq_engine.tokens import as_tokens
from prefixq_engine.weights.matrix import KEPT_TYPES, Matrix
from tests.support.engines import assert_same_answer, complete, load, random_prompts, request
from tests.support.planning import Simulation
from tests.support.quantised import random_matrix

EMULATED = "16 lanes with byte products"


@pytest.fixture(scope="module", params=[*library.supported_instructions(), EMULATED])
def backend(request, tmp_path_factory):
    if request.param == EMULATED:
        path = build.build("portable", tmp_path_factory.mktemp("kernels"), ["-O0", "-DLANES=16", "-DDOT_BYTES"])
    else:
        path = library.find_library(request.param)
    loaded = library.Library(path)
    loaded.threads = 3
    return NativeBackend(loaded, request.param)


def on_the_grid(rows, inputs):
    """Numbers that 8 bits hold exactly, with another scale in each block, so that no rounding hides an error."""
    torch.manual_seed(rows)
    x = torch.randint(-63, 64, (rows, -(-inputs // 32), 32)).float()
    x[..., 4], x[..., 5] = 0, -127
    return (x * torch.rand(*x.shape[:2], 1) / 100).flatten(1)[:, :inputs]


@pytest.mark.parametrize("name", sorted(kind.name for kind in KEPT_TYPES))
def test_products_and_embeddings_equal_those_of_the_dequantised_weights(backend, name, tmp_path):
    inputs = 512 if name.endswith(("K", "XS")) else 301 if name.endswith(("16", "32")) else 352
    matrix, bias = random_matrix(tmp_path, name, 37, inputs), torch.linspace(-1, 1, 37)
    weight, linear = torch.from_numpy(matrix.dequantize()), backend.linear(matrix, bias)
    torch.testing.assert_close(linear.rows(torch.arange(37)), weight)
    for rows in (*range(1, 9), 203):
        x = on_the_grid(rows, inputs)
        checks.agree(linear(x), x @ weight.T + bias, 1e-4)
    assert torch.equal(linear(x)[7:8], linear(x[7:8]))
    checks.check_linear(backend, linear, weight, 9, bias)


@pytest.mark.parametrize("name", ["Q8_0", "Q4_0", "Q5_0", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL"])
def test_the_largest_codes_and_activations_overflow_nothing(backend, name, tmp_path):
    matrix = random_matrix(tmp_path, name, 16, 256, byte=0x7F if name == "Q8_0" else 0xFF)
    x = torch.tensor([[1.0, 1.0], [-1.0, -1.0], [1.0, 0.0]]).repeat(1, 128)
    checks.agree(backend.linear(matrix)(x), x @ torch.from_numpy(matrix.dequantize()).T, 0.01)


def test_rows_of_several_types_and_a_rare_one_make_one_product(backend, tmp_path):
    parts = [random_matrix(tmp_path, name, 24, 256) for name in ("Q4_K", "Q4_K", "Q8_0", "F16", "IQ3_S")]
    matrix = Matrix.joined([parts[0][np.arange(24)[::-1]], *parts[1:]])
    checks.check_linear(backend, backend.linear(matrix), torch.from_numpy(matrix.dequantize()), 7)


@pytest.mark.parametrize("activation", ["silu", "gelu"])
def test_a_feed_forward_network(backend, activation, tmp_path):
    matrices = [random_matrix(tmp_path, name, 64, 64) for name in ("Q8_0", "Q4_0", "F16")]
    x, biases = torch.randn(20, 64) * 9, [torch.randn(64), None, None]
    expected = choice.Backend().feed_forward(matrices, biases, activation)(x)
    checks.agree(backend.feed_forward(matrices, biases, activation)(x), expected)


@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(1, 1, 8), (9, 3, 64), (14, 2, 20), (32, 1, 16)])
@pytest.mark.parametrize("window", [None, 7, 150])
def test_attention_on_random_trees(backend, heads, kv_heads, size, window):
    rng, slots, kind = random.Random(heads), 3000, KeyValues(heads, kv_heads, size, window)
    torch.manual_seed(heads)
    scheduler = Simulation(slots, "window" if window else "full", slots // (window or 9) - 1, window).scheduler
    prompts = random_prompts(rng, 10, vocabulary=100, longest_branch=200)
    scheduler.add([Sequence(key, as_tokens(prompt), 50) for key, prompt in enumerate(prompts)])
    pool, by_position = KeyValuePool(kind, slots, backend.memory), torch.randn(slots, 2, kv_heads, size)
    pool.keys.fill_(torch.nan)
    for _ in range(5):
        pieces = in_tree_order(scheduler.plan())
        new = torch.cat(
            [by_position[p.start : p.stop] + by_position[p.sequence.tokens[p.start : p.stop]] for p in pieces]
        )
        step, queries = backend.attending(kind, slots, pieces, backend.staging), torch.randn(len(new), heads, size)
        step.write(pool, *new.unbind(1))
        expected = PlainAttention(pieces, window)(queries, pool.keys.float(), pool.values.float(), 0.2)
        torch.testing.assert_close(step.attend(pool, queries, 0.2), expected, atol=1e-4, rtol=1e-4)
        for piece in pieces:
            if piece.samples:
                piece.sequence.append(rng.randrange(100))


def test_the_small_kernels(backend):
    checks.check_attention(backend, KeyValues(4, 2, 24), tolerance=1e-4)
    for sizes in ((16, 16), (24, 70)):
        checks.check_recurrence(backend, Recurrent(8, 4, 3, *sizes), tolerance=1e-4)
    checks.check_norm(backend, 70)
    checks.check_norm(backend, 3, 20)
    checks.check_rotation(backend, 3, 20, 7)


def test_without_a_compiler_the_model_runs_in_float32_and_says_so(llama, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("CC", "absent-compiler")
    monkeypatch.setattr(library, "SOURCES", tmp_path)
    engine = load(llama, dtype="auto")
    assert "no C compiler" in engine.backend.fallbacks["portable"] in caplog.text
    assert_same_answer(*complete(engine, [request(0, [5, 6])]), *complete(load(llama), [request(0, [5, 6])]))


def test_kernels_that_disagree_give_way_to_the_next(llama, monkeypatch, caplog):
    best, rounded = library.supported_instructions()[0], NativeBackend.linear

    def linear(self, matrix, bias=None):
        return rounded(self, matrix[::-1] if f" {best} " in self.name else matrix, bias)

    monkeypatch.setattr(NativeBackend, "linear", linear)
    backend = load(llama, dtype="auto").backend
    assert (list(backend.fallbacks), f" {best} " in backend.name) == ([best], False)
    assert "off by" in caplog.text
