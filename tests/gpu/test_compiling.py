"""Every kernel compiles for real GPUs, from the arguments that the backend really passes."""

import sys
import tempfile
from pathlib import Path

import pytest
import torch

from prefixq_engine.backends import selection
from prefixq_engine.backends.cuda import checks as gpu_checks
from prefixq_engine.backends.cuda.backend import CudaBackend
from prefixq_engine.backends.operations import ExpertBiases
from prefixq_engine.backends.reference import checks
from prefixq_engine.state.kinds import KeyValues, Recurrent, StateSpace
from prefixq_engine.weights.matrix import CODEBOOK_TYPES, KEPT_TYPES
from tests.support.compiling import NotingGpu, run_compiling
from tests.support.quantised import random_matrix

SHARED_MEMORY = {80: 163 << 10, 86: 99 << 10, 90: 227 << 10}
"""The most for one program."""
KERNELS = """
    _attend _expand _gate _group _merge _mix _multiply _norm _prepare _rotate _route _store
    advance_chains advance_singles convolve scan_chains scan_singles solve_chunks
""".split()


def run(*arguments):
    return [line.split() for line in run_compiling(__file__, *arguments)]


@pytest.mark.parametrize("target", SHARED_MEMORY)
def test_every_kernel_compiles_within_the_gpus_shared_memory(target):
    compiled = run("compile_all", target)
    assert sorted({name for name, _ in compiled}) == KERNELS
    assert [(name, used) for name, used in compiled if int(used) > SHARED_MEMORY[target]] == []


@pytest.mark.parametrize("model_type", ["qwen3_5_moe_text", "gemma4_text"])
def test_jobs_run_no_variant_of_a_kernel_that_was_not_checked(model_type, tmp_path):
    from tests.support.tiny_models import EVERY_ARCHITECTURE, hf_model, write_quantised

    sizes = {"head_dim": 32, "num_attention_heads": 8, "num_experts": 16}  # Real ones are multiples of 16.
    sizes |= {"global_head_dim": 64} if "gemma" in model_type else {"linear_num_value_heads": 8}
    model = hf_model(model_type, **EVERY_ARCHITECTURE[model_type] | sizes)
    assert run("new_variants", write_quantised(tmp_path / "q.gguf", model)) == []


def compile_all(target):
    gpu = NotingGpu(int(target))
    usual, exact = (
        CudaBackend(gpu, dtype, expands=dtype == torch.float32) for dtype in (torch.bfloat16, torch.float32)
    )
    with tempfile.TemporaryDirectory() as folder:
        names = [kind.name for kind in KEPT_TYPES - CODEBOOK_TYPES if kind.name[0] not in "FB"]
        names.append("IQ2_XS")  # The other types with a codebook differ from it, or from MXFP4, in constants only.
        for name, inputs in [*((name, 2048) for name in names), ("Q5_0", 96)]:
            gpu_checks.check_product(usual, usual.linear(random_matrix(Path(folder), name, 64, inputs)))
        matrix = random_matrix(Path(folder), "Q4_K", 128, 2048)
        gpu_checks.check_gated_product(usual, usual.linear(matrix))
        for name in ("Q6_K", "BF16"):
            gpu_checks.check_logits(usual, usual.output_layer(random_matrix(Path(folder), name, 64, 2048)))
        table = usual.embedding(random_matrix(Path(folder), "Q6_K", 64, 2048))
        table(torch.arange(3))
        for backend, name in ((usual, "Q4_K"), (usual, "BF16"), (exact, "F32")):
            experts = [random_matrix(Path(folder), name, 512, 512)] * 2
            gpu_checks.check_experts(backend, backend.experts(experts, experts, experts, "silu"))
        gates, ups = ([random_matrix(Path(folder), name, 320, 320)] * 2 for name in ("MXFP4", "Q8_0"))
        biases = ExpertBiases(*torch.zeros(3, 2, 320))
        for own_ups in (gates, ups):
            experts = usual.experts(gates, own_ups, gates, "clamped_swiglu", biases)
            experts(usual.place(torch.zeros(1, 320)), torch.tensor([[0, 1]]), torch.ones(1, 2))
    for backend in (usual, exact):
        for kind in (KeyValues(9, 3, 64), KeyValues(32, 8, 128), KeyValues(16, 2, 256), KeyValues(16, 1, 512)):
            checks.check_attention(backend, kind)
        checks.check_recurrence(backend, Recurrent(8192, 4, 32, 128, 128))
        if backend is usual or target == "86":  # In float32 it compiles slowly, and sm_86 has the least memory.
            checks.check_recurrence(backend, StateSpace(8192, 4, 64, 128, 64, groups=8))
        checks.check_norm(backend, 12288)
        checks.check_norm(backend, 40, 128)
        checks.check_gated_norm(backend, 128)
        checks.check_gating(backend, 12288)
        checks.check_delta_preparation(backend, 16, 32, 128, 128)
        checks.check_routing(backend, 512, 10, scaled=False)
        checks.check_routing(backend, 128, 1, scaled=True)
        checks.check_sigmoid_routing(backend, 128, 6, 1e-20)
        checks.check_rotation(backend, 40, 256, 32)
    for name, compiled in gpu.compiled():
        assert compiled.asm["cubin"]
        print(name, compiled.metadata.shared)


def new_variants(path):
    from tests.support.engines import complete, load, request

    gpu, checked, verify = NotingGpu(90), set(), CudaBackend.verify
    selection.find_gpu = lambda _: gpu
    gpu_checks.check_graphs = lambda *_: None  # It runs the whole model, and compares no kernel with its twin.
    CudaBackend.verify = lambda *both: verify(*both) or checked.update(gpu.variants)
    engine = load(Path(path), dtype="auto", sequences=20)
    assert not engine.backend.fallbacks
    engine.backend.choose = lambda logits, _: torch.full((len(logits),), 5)
    for count, length in ((1, 1), (1, 16), (1, 700), (16, 2), (20, 40)):
        complete(
            engine, [request(key, [length % 9] * length + [key][: count > 1], logprobs=None) for key in range(count)]
        )
    for variant in gpu.variants.keys() - checked:
        print(*variant)


if __name__ == "__main__":
    checks.agree = gpu_checks.agree = lambda *_: None  # No kernel runs.
    globals()[sys.argv[1]](sys.argv[2])
