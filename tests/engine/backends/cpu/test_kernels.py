"""The C kernels against their twins: for each instruction set here, and for others in plain C or under qemu."""

import random
import shutil
from contextlib import nullcontext
from itertools import permutations

import numpy as np
import pytest
import torch
from gguf import quants

from prefixq_engine.backends.cpu import build, invariance, library, loading
from prefixq_engine.backends.cpu.backend import CpuBackend
from prefixq_engine.backends.reference import checks
from prefixq_engine.backends.reference.attention import PlainAttention
from prefixq_engine.backends.reference.backend import ReferenceBackend
from prefixq_engine.backends.reference.rows import FUNCTIONS
from prefixq_engine.scheduling.layout import Layout
from prefixq_engine.scheduling.sequence import Sequence
from prefixq_engine.state.kinds import KeyValues, Recurrent, StateSpace
from prefixq_engine.state.pools import KeyValuePool
from prefixq_engine.tokens import as_tokens
from prefixq_engine.weights import codebooks
from prefixq_engine.weights.matrix import CODEBOOK_TYPES, KEPT_TYPES, Matrix
from tests.support.emulation.arm import CROSS_COMPILER, arm_library
from tests.support.emulation.builds import built_by
from tests.support.engines import assert_same_answer, complete, load, random_prompts, request
from tests.support.planning import Simulation, sampled
from tests.support.quantised import random_matrix

PLAIN = {
    "avx512_vnni": ["-DLANES=16", "-DDOT_BYTES"],
    "avx_vnni": ["-DLANES=8", "-DDOT_BYTES"],
    "avx512": ["-DLANES=16"],
    "avx2": ["-DLANES=8"],
} | ({"portable_aarch64": ["-mfma"]} if "avx2" in library.supported_instructions() else {})
"""The flags that give each instruction set's path on plain definitions."""
BEST, *OTHERS = library.supported_instructions()
BUILDS = [
    pytest.param((BEST, "native"), id=BEST),
    pytest.param(("avx_vnni", "plain"), id="plain avx_vnni"),
    *(pytest.param((name, "native"), id=name, marks=pytest.mark.slow) for name in OTHERS),
    *(
        pytest.param((name, "plain"), id=f"plain {name}", marks=pytest.mark.slow)
        for name in PLAIN
        if name != "avx_vnni"
    ),
    pytest.param(("neon_dotprod", "qemu"), id="qemu neon_dotprod", marks=pytest.mark.slow),
]


@pytest.fixture(scope="module", params=BUILDS)
def backend(request):
    name, way = request.param
    with opened(name, way) as loaded:
        loaded.threads = 3
        yield CpuBackend(loaded, loading.arithmetic_name(name))


def opened(name, way):
    """A context that gives the library."""
    if way == "qemu":
        return arm_library(built_by(CROSS_COMPILER, name), "neoverse-n1")
    path = library.find_library("portable", ["-O0", *PLAIN[name]]) if way == "plain" else library.find_library(name)
    return nullcontext(library.Library(path))


def on_the_grid(rows, inputs):
    """Numbers that 8 bits hold exactly, with another scale in each block, so that no rounding hides an error."""
    torch.manual_seed(rows)
    x = torch.randint(-20, 21, (rows, -(-inputs // 32), 2, 16)).float()
    x[..., 4:8] = torch.tensor([0, -127, 127, 0])  # Each strand has one largest value.
    block_scales = 0.5 ** torch.randint(6, (*x.shape[:2], 1, 1))
    return ((x * block_scales).flatten(1) * torch.rand(rows, 1) / 100)[:, :inputs]


@pytest.mark.parametrize("name", sorted(kind.name for kind in KEPT_TYPES))
def test_products_and_embeddings_equal_those_of_the_dequantised_weights(backend, name, tmp_path):
    inputs = 512 if name.endswith(("K", "S", "M")) else 301 if name.endswith(("16", "32")) else 352
    matrix, bias = random_matrix(tmp_path, name, 37, inputs), torch.linspace(-1, 1, 37)
    weight, linear = torch.from_numpy(matrix.dequantize()), backend.linear(matrix, bias)
    torch.testing.assert_close(linear.rows(torch.arange(37)), weight)
    for rows in (*range(1, 9), 203):
        x = on_the_grid(rows, inputs)
        checks.agree(linear(x), x @ weight.T + bias, 1e-4)
    assert torch.equal(linear(x)[7:8], linear(x[7:8]))
    checks.check_linear(backend, linear, weight, 9, bias)


@pytest.mark.parametrize("name", ["Q8_0", "Q4_0", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "MXFP4"])
def test_the_largest_codes_and_activations_overflow_nothing(backend, name, tmp_path):
    x = torch.tensor([[1.0, 1.0], [-1.0, -1.0], [1.0, 0.0]]).repeat(1, 128)
    for byte in {"Q8_0": (0x7F, 0x80), "MXFP4": (0x77, 0xFF)}.get(name, (0xFF, 0x0F)):
        matrix = random_matrix(tmp_path, name, 16, 256, byte=byte)
        checks.agree(backend.linear(matrix)(x), x @ torch.from_numpy(matrix.dequantize()).T, 0.01)


def test_inputs_with_the_very_signs_of_the_largest_weights_overflow_nothing(backend, tmp_path):
    """Each row's magnitudes are uneven in another way. An overflow would change a result by a tenth or more."""
    torch.manual_seed(0)
    for _ in range(4):
        codes = np.where(torch.rand(34) < 0.5, 0x7F, 0x80)
        matrix = random_matrix(tmp_path, "Q8_0", 1, 32, byte=codes)
        weight = torch.from_numpy(matrix.dequantize())
        magnitudes = torch.rand(300, 32) ** torch.linspace(0, 6, 300)[:, None]
        x = torch.cat([magnitudes * weight.sign(), magnitudes * -weight.sign()])
        torch.testing.assert_close(backend.linear(matrix)(x), x @ weight.T, rtol=0.03, atol=0)


@pytest.mark.parametrize("name", ["Q8_0", "Q4_K", "Q6_K"])
def test_rows_of_any_size_keep_their_precision_and_a_spoilt_one_spoils_no_other(backend, name, tmp_path):
    matrix = random_matrix(tmp_path, name, 32, 512)
    linear, weight = backend.linear(matrix), torch.from_numpy(matrix.dequantize())
    x = checks.made_up(7, 512)
    sizes = torch.tensor([1e-20, 1e-6, 1, 1, 1e6, 1e20, 1e30])[:, None]
    x[3, 100] = 1e5
    checks.agree(linear(x * sizes) / sizes / x.norm(dim=1)[:, None], x @ weight.T / x.norm(dim=1)[:, None], 0.015)
    assert not linear(torch.zeros(2, 512)).any()

    spoilt = x.clone()
    spoilt[1, 7], spoilt[4, 500] = torch.nan, torch.inf
    results, whole = linear(spoilt), [0, 2, 3, 5, 6]
    assert not results[[1, 4]].isfinite().any()
    assert torch.equal(results[whole], linear(x)[whole])


def test_any_two_types_have_the_bits_that_they_have_alone_when_joined_or_gated(backend, tmp_path):
    matrices = [random_matrix(tmp_path, kind.name, 8, 256) for kind in sorted(KEPT_TYPES)]
    linears = [backend.linear(matrix) for matrix in matrices]
    for seed, (first, second) in enumerate(permutations(range(len(matrices)), 2)):
        x = checks.made_up(2, 256, seed=seed)  # New each time, so that nothing that an earlier product left can serve.
        gated = linears[first].gating(x, "silu", linears[second])
        x_joined = x.flip(1)
        joined = backend.linear(Matrix.joined([matrices[first], matrices[second]])).plus(x_joined, x[:, :16])
        assert torch.equal(gated, linears[second].times(x, linears[first].activated(x, "silu")))
        assert torch.equal(joined, torch.cat([linears[first](x_joined), linears[second](x_joined)], 1) + x[:, :16])


@pytest.mark.parametrize("name", ["Q8_0", "Q4_K"])
def test_an_outlier_of_ten_thousand_leaves_the_other_blocks_their_precision(backend, name, tmp_path):
    matrix = random_matrix(tmp_path, name, 64, 512)
    linear, weight = backend.linear(matrix), torch.from_numpy(matrix.dequantize())
    outlier, others = torch.zeros(5, 512), checks.made_up(5, 512)
    outlier[:, 0], others[:, :32] = 1e4, 0
    checks.agree(linear(outlier + others) - linear(outlier), others @ weight.T, 0.015)


@pytest.mark.parametrize("kind", sorted(CODEBOOK_TYPES), ids=lambda kind: kind.name)
def test_the_largest_codes_of_a_codebook_overflow_nothing(backend, kind, tmp_path, monkeypatch):
    """No entry has only the largest level, so the codebook gets entries that do."""
    described = getattr(quants, kind.name)
    described.init_grid()
    monkeypatch.setattr(described, "grid", np.full_like(described.grid, described.grid.max()))
    monkeypatch.setattr(codebooks, "_entries", codebooks._entries.__wrapped__)
    matrix = random_matrix(tmp_path, kind.name, 16, 256, byte=0)
    x = torch.tensor([[1.0, 1.0], [-1.0, -1.0], [1.0, 0.0]]).repeat(1, 128)
    checks.agree(backend.linear(matrix)(x), x @ torch.from_numpy(matrix.dequantize()).T, 0.01)


def test_rows_of_several_types_and_a_rare_one_make_one_product(backend, tmp_path):
    parts = [random_matrix(tmp_path, name, 24, 256) for name in ("Q4_K", "Q4_K", "Q8_0", "F16", "IQ3_S", "TQ2_0")]
    matrix = Matrix.joined([parts[0][np.arange(24)[::-1]], *parts[1:]])
    checks.check_linear(backend, backend.linear(matrix), torch.from_numpy(matrix.dequantize()), 7)


@pytest.mark.parametrize("activation", ["silu", "gelu"])
def test_a_feed_forward_network(backend, activation, tmp_path):
    matrices = [random_matrix(tmp_path, name, 64, 64) for name in ("Q8_0", "Q4_0", "F16")]
    x, biases = torch.randn(20, 64) * 9, [torch.randn(64), None, None]
    expected = ReferenceBackend().feed_forward(matrices, biases, activation)(x)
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
    uneven_sinks = torch.tensor([3.0, -200, 200, -torch.inf, 0, 30, -30, 5]).repeat(4)[:heads]
    for sinks in (None, uneven_sinks, None, uneven_sinks, None):
        layout = Layout(scheduler.plan())
        pieces = layout.pieces
        new = torch.cat([by_position[p.start : p.stop] + by_position[p.tokens] for p in pieces])
        step, queries = backend.attention_step(kind, slots, layout, backend.staging), torch.randn(len(new), heads, size)
        step.write(pool, *new.unbind(1))
        expected = PlainAttention(pieces, window)(queries, pool.keys.float(), pool.values.float(), 0.2, sinks)
        torch.testing.assert_close(step.attend(pool, queries, 0.2, sinks), expected, atol=1e-4, rtol=1e-4)
        for sequence in sampled(scheduler, pieces):
            sequence.append(rng.randrange(100))


def test_the_small_kernels(backend):
    checks.check_attention(backend, KeyValues(4, 2, 24), tolerance=1e-4)
    for sizes in ((16, 16), (24, 70)):
        checks.check_recurrence(backend, Recurrent(8, 4, 3, *sizes), tolerance=1e-4)
        checks.check_recurrence(backend, StateSpace(8, 4, 4, *sizes, groups=2), tolerance=1e-4)
    checks.check_norm(backend, 70)
    checks.check_norm(backend, 3, 20)
    checks.check_rotation(backend, 3, 20, 7)
    checks.check_functions(backend)


def test_functions_keep_their_limits_at_extreme_inputs(backend):
    x = torch.tensor([[-torch.inf, -1e30, -200, -20, -1e-20, 0, 1e-20, 20, 200, 1e30, torch.nan]])
    for function in FUNCTIONS:
        given = x.clamp(max=0) if function == "exp" else x[:, 2:] if function in ("silu", "gelu") else x
        expected = FUNCTIONS[function](given.double()).float()
        torch.testing.assert_close(backend.activate(given, function), expected, atol=1e-7, rtol=1e-6, equal_nan=True)


def test_logprobs_of_a_large_vocabulary_are_right_and_equal_ones_rank_by_token(backend):
    torch.manual_seed(0)
    logits = torch.randn(2, 150_001) * 3
    logits[0, [70_000, 9, 150_000]] = 15
    logits[1, 5:] = -torch.inf
    logprobs = backend.log_softmax(logits)
    torch.testing.assert_close(logprobs, logits.double().log_softmax(1).float(), atol=1e-6, rtol=2e-7)
    assert backend.top_k(logprobs, 2)[1][0].tolist() == [9, 70_000]
    assert backend.top_k(logprobs, 7)[1][1, 5:].tolist() == [5, 6]


def test_every_path_is_invariant_and_gives_the_bits_on_record(backend):
    """If the bits have changed on purpose, raise CPU_KERNELS_VERSION together with the record."""
    assert invariance.kernel_digest(backend._library) == invariance.DIGESTS[backend.numerics.instructions]
    assert invariance.codebook_digest(backend._library) == invariance.CODEBOOK_DIGESTS[backend.numerics.instructions]


def attend_in_steps(backend, kind, rows, step_tokens):
    """`rows` is [tokens, query heads + 2, size], with the key and the value last."""
    simulation = Simulation(2000, "window" if kind.window else "full", 16, kind.window, prefill_tokens=step_tokens)
    simulation.scheduler.add([Sequence(0, as_tokens(range(len(rows))), 1)])
    pool, results = KeyValuePool(kind, 2000, backend.memory), []
    for own in rows.split(step_tokens):
        step = backend.attention_step(kind, 2000, Layout(simulation.scheduler.plan()), backend.staging)
        step.write(pool, own[:, -2:-1], own[:, -1:])
        results.append(step.attend(pool, own[:, :-2], 1.0))
    return torch.cat(results)


@pytest.mark.parametrize("window", [None, 110])
@pytest.mark.parametrize("scores", ["rising", "falling", "spikes", "huge", "far below zero", "head of 520"])
def test_extreme_scores_give_the_same_right_bits_in_steps_of_any_size(backend, scores, window):
    torch.manual_seed(0)
    tokens, size = (30, 520) if scores == "head of 520" else (130, 16)
    kind, rows, ramp = KeyValues(2, 1, size, window), torch.randn(tokens, 4, size), torch.arange(float(tokens))
    spikes = torch.randn(tokens) * 150
    rows[:, :2, 0] = {"huge": 1e25, "far below zero": 1e30}.get(scores, 1)
    rows[:, 2, 0] = {"rising": ramp * 7, "falling": -ramp * 7, "far below zero": -ramp - 99}.get(scores, spikes)
    rows[::3, 3] = 0  # So that even the faintest weight decides some results.
    rows[:, 2:] = rows[:, 2:].half()
    whole = attend_in_steps(backend, kind, rows, tokens)
    for step_tokens in (1, 3, 4, 11, 50):  # Few queries, one vector of them, a panel and a vector, and many.
        assert attend_in_steps(backend, kind, rows, step_tokens).view(torch.int32).equal(whole.view(torch.int32))

    age = ramp[:, None] - ramp
    exact = torch.einsum("qhd,kd->hqk", rows[:, :2].double(), rows[:, 2].double())
    weights = exact.masked_fill((age < 0) | (age >= (window or tokens)), -torch.inf).softmax(2)
    expected = torch.einsum("hqk,kd->qhd", weights, rows[:, 3].double()).float()
    torch.testing.assert_close(whole, expected, atol=1e-3, rtol=1e-3)


def test_without_a_compiler_the_model_runs_in_float32_and_says_so(llama, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("CC", "absent-compiler")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(library, "BUILT", tmp_path)
    engine = load(llama, dtype="auto")
    assert "no C compiler" in engine.backend.fallbacks["portable"] in caplog.text
    assert_same_answer(*complete(engine, [request(0, [5, 6])]), *complete(load(llama), [request(0, [5, 6])]))


@pytest.mark.slow
def test_kernels_that_disagree_give_way_to_the_next(llama, monkeypatch, caplog):
    best, rounded = BEST, CpuBackend.linear

    def linear(self, matrix, bias=None):
        return rounded(self, matrix[::-1] if f" {best} " in self.name else matrix, bias)

    monkeypatch.setattr(CpuBackend, "linear", linear)
    backend = load(llama, dtype="auto").backend
    assert (list(backend.fallbacks), f" {best} " in backend.name) == ([best], False)
    assert "off by" in caplog.text


@pytest.fixture
def miscompiled(tmp_path, monkeypatch):
    """Builds the best kernels with one piece of their source replaced, as a faulty compiler might."""

    def replace(name, old, new):
        sources = shutil.copytree(build.SOURCES, tmp_path / "sources")
        text = (sources / name).read_text()
        assert old in text
        (sources / name).write_text(text.replace(old, new))
        with monkeypatch.context() as patch:
            patch.setattr(build, "SOURCES", sources)
            path = build.build(BEST, tmp_path, ["-O0"])
        monkeypatch.setattr(loading, "supported_instructions", lambda: [BEST])
        monkeypatch.setattr(loading, "find_library", lambda _: path)

    return replace


@pytest.mark.slow
def test_kernels_that_are_right_but_not_invariant_are_refused_at_the_start(llama, miscompiled):
    miscompiled("attention.c", "sums[q] += weights[q][key]", "sums[q] += weights[q][start + stop - 1 - key]")
    backend = load(llama, dtype="auto").backend
    assert backend.fallbacks == {BEST: "its attention depends on how the work is divided"}
    assert backend.numerics.name() == "v1-float32"


@pytest.mark.slow
def test_kernels_that_round_differently_get_numerics_of_their_own(llama, miscompiled, caplog):
    usual = load(llama, dtype="auto").backend.numerics.name()
    miscompiled("rows.c", "* scale * load_some(gain + d, size - d, 0)", "* (scale * load_some(gain + d, size - d, 0))")
    assert load(llama, dtype="auto").backend.numerics.name().startswith(f"{usual}_")
    assert "other bits" in caplog.text
