"""What happens before a GPU takes a job."""

from unittest.mock import Mock

import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families

from prefixq_engine.backends.cuda import loading, sampling
from prefixq_engine.backends.cuda.backend import CudaBackend
from prefixq_engine.backends.step import Step
from prefixq_engine.errors import ModelError
from prefixq_engine.models.loading import load_model
from prefixq_engine.scheduling.dry_run import DryRun
from prefixq_engine.state.pools import ModelState
from prefixq_engine.weights.gguf_file import read_gguf
from prefixq_engine.weights.matrix import Matrix
from prefixq_worker.inference.metrics import WorkerMetrics
from tests.support.engines import complete, load, rounding_error
from tests.support.gpus import EmptyGpu, OnlyOn
from tests.support.stores import text, with_endings
from tests.support.tiny_models import EVERY_ARCHITECTURE, without_choice, write_quantised

KERNELS = {"products", "embeddings", "experts", "attention", "recurrence", "norm", "rotation"}
KERNELS |= {"logits", "routing", "gating", "delta inputs"}


def quantised(model_type, folder):
    return write_quantised(folder / "q.gguf", without_choice(model_type))


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    """It uses every kernel."""
    return quantised("qwen3_5_moe_text", tmp_path_factory.mktemp("hybrid"))


def assert_replaced(path, names, caplog):
    with torch.device("meta"):
        engine, requests = load(path, dtype="auto", sequences=4), with_endings(text(0, 40), *range(4))
        answers = complete(engine, requests)
    assert set(engine.backend.fallbacks) == names
    assert all(f"GPU's {name} failed" in caplog.text for name in names)
    families = text_string_to_metric_families(WorkerMetrics("m", engine).exposition().decode())
    assert [each.samples[0].value for each in families if each.name == "prefixq_kernel_fallbacks"] == [len(names)]
    assert rounding_error(path, requests, answers) < 0.1


def test_kernels_that_do_not_compile_give_way_to_their_twins(gpu, hybrid, caplog):
    def launch(*_, **__):
        raise RuntimeError("out of resource: shared memory")

    gpu.launch = launch
    assert_replaced(hybrid, KERNELS, caplog)


@pytest.mark.parametrize(
    ("wrong", "names"),
    [
        (
            {"_merge", "advance_singles", "_rotate", "_mix", "_gate"},
            {"attention", "recurrence", "rotation", "experts", "gating"},
        ),
        (
            {"_multiply", "_store", "advance_chains", "_norm"},
            {"products", "logits", "experts", "attention", "recurrence", "norm"},
        ),
        (
            {"_expand", "_attend", "convolve", "_route", "_prepare"},
            {"products", "embeddings", "attention", "recurrence", "routing", "delta inputs"},
        ),
    ],
)
def test_kernels_that_are_a_fifth_off_give_way(gpu, hybrid, wrong, names, caplog):
    launch = gpu.launch

    def faulty(kernel, grid, *arguments, **constants):
        numbers = [each for each in arguments if isinstance(each, torch.Tensor) and each.is_floating_point()]
        before = [each.clone() for each in numbers]
        launch(kernel, grid, *arguments, **constants)
        for old, new in zip(before, numbers, strict=True) if kernel.__name__ in wrong else ():
            new.copy_(torch.where(new == old, new, 0.8 * new))

    gpu.launch = faulty
    assert_replaced(hybrid, names, caplog)


def test_graphs_that_replay_nothing_and_a_wrong_sampler_give_way(gpu, llama, monkeypatch, caplog):
    monkeypatch.setattr(sampling, "_keep_top", lambda weights, *_: weights)
    gpu.capture = lambda run: Mock(return_value=run())
    assert_replaced(llama, {"graphs", "sampling"}, caplog)


@pytest.mark.parametrize("model_type", EVERY_ARCHITECTURE)
def test_no_layer_waits_for_the_gpu_or_uses_a_tensor_of_the_host(model_type, tmp_path, monkeypatch):
    monkeypatch.setattr(CudaBackend, "verify", lambda *_: None)
    for expands in (False, True):
        model = load_model(
            read_gguf(quantised(model_type, tmp_path)), CudaBackend(EmptyGpu(), torch.bfloat16, expands=expands)
        )
        run = DryRun(model.needs, [[1] * 300, [2] * 5], max_tokens=2)
        state = ModelState(model.state_kinds, run.sizes, model.backend.memory)
        for layout in run:
            step = Step(model.backend, state, layout)
            assert step.narrowed  # Its tables are copied up between two layers.
            with OnlyOn("meta"):
                assert len(model(step)) == 2


def test_a_model_that_cannot_fit_is_refused_before_it_is_read(gpu, llama, monkeypatch):
    monkeypatch.delattr(Matrix, "raw")
    gpu.total_bytes = loading.LEAST_ROOM
    with pytest.raises(ModelError, match=r"a stand-in has 2\.0 GiB free, and .* needs 2\.0 GiB\. Name more GPUs"):
        load(llama, dtype="auto")


@pytest.mark.parametrize(
    ("free", "times", "form"), [(80, [1, 2], "expanded"), (80, [2, 1], "quantised"), (3, [], "quantised")]
)
def test_weights_are_expanded_where_there_is_room_and_it_is_faster(gpu, hybrid, free, times, form, monkeypatch):
    monkeypatch.setattr(CudaBackend, "verify", lambda *_: None)
    gpu.total_bytes, gpu.seconds = free << 30, Mock(side_effect=times)
    engine, requests = load(hybrid, dtype="auto", sequences=2), with_endings(text(0, 9), 0, 1, max_tokens=6)
    assert form in engine.backend.name
    assert rounding_error(hybrid, requests, complete(engine, requests)) < 0.1


def test_the_cache_gets_what_is_free_after_the_warm_up(gpu, model, monkeypatch):
    monkeypatch.setattr(CudaBackend, "verify", lambda *_: None)
    gpu.total_bytes, gpu.working_bytes = 2500 << 20, lambda run: run() or 1140 << 20
    engine = load(model, None, prefill_tokens=40, sequences=2)
    assert sum(size for _, size in engine.memory_use().values()) == pytest.approx(120 << 20, rel=0.001)
    with pytest.raises(ModelError, match=r"--cache-memory is 1\.5 GiB.*there are 1\.3 GiB"):
        load(model, 1536 << 20, prefill_tokens=40, sequences=2)


def test_running_out_of_memory_at_the_start_is_a_refusal_and_no_fault_of_a_kernel(gpu, llama):
    gpu.launch = Mock(side_effect=torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB."))
    with pytest.raises(ModelError, match="leaves no memory for a step"):
        load(llama)


def test_asking_for_a_gpu_where_there_is_none_says_what_to_do(llama):
    with pytest.raises(ModelError, match=r"--device cuda cannot be used: .*CUDA.*, or use --device cpu"):
        load(llama, device="cuda")
