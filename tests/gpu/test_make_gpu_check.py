"""`make gpu-check` on stand-ins for GPUs, at the smallest sizes."""

import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import triton
from gguf import GGMLQuantizationType

from benchmarks.gpu_check import answers, checkpoints, models, parts, prompts, speed, split, variants
from benchmarks.gpu_check.__main__ import main
from benchmarks.gpu_check.models import prompt_tree
from benchmarks.gpu_check.precompile import Precompiler
from benchmarks.gpu_check.report import Report
from benchmarks.gpu_check.runs import run
from benchmarks.gpu_check.shapes import SMALL, Sizes, shape_of
from benchmarks.gpu_check.weights import deepened, q4_k_m, write_model
from benchmarks.gpu_check.zeros import LARGE
from benchmarks.workloads import GPU_WORKLOADS
from prefixq_engine.backends import selection
from prefixq_engine.backends.cuda import loading
from prefixq_engine.backends.cuda.backend import CudaBackend
from prefixq_engine.backends.cuda.graphs import StepGraphs
from prefixq_engine.backends.cuda.split import SplitBackend
from prefixq_engine.engine import Engine
from prefixq_engine.errors import ModelError
from prefixq_engine.settings import EngineSettings
from tests.benchmarks.test_gpu_check import rows
from tests.support.gpus import InterpretedGpu

TINY = Sizes("qwen3", heads=4, kv_heads=2, head_size=64, layers=1, inner=256, key_heads=1, experts=2, used_experts=2)


@pytest.fixture
def tiny_check(gpu, monkeypatch):
    """The interpreter is slow, so there is a fraction of the work, and no check at start-up for a GPU with kernels."""
    verify = CudaBackend.verify
    bodies = prompts.bodies

    def few_bodies(workload, scale, seed=0):
        message = {"role": "user", "content": bodies(workload, 1, seed)[0]["messages"][-1]["content"][:8]}
        return [body | {"messages": [message], "max_tokens": 2} for body in bodies(workload, 1, seed)[:2]]

    def short_tree(length):
        return [replace(request, max_tokens=2) for request in prompt_tree(length)[:2]]

    prompts.vocabulary()
    for module in (models, checkpoints, split):
        monkeypatch.setattr(module, "prompt_tree", short_tree)
    monkeypatch.setattr(loading, "_expanding_is_faster", lambda *_: True)
    monkeypatch.setattr(prompts, "bodies", few_bodies)
    monkeypatch.setattr(CudaBackend, "verify", lambda self, model: "launch" in vars(self.gpu) and verify(self, model))
    monkeypatch.setattr(parts, "SMALL_LENGTH", 40)
    monkeypatch.setattr(parts, "SMALL_LOAD", replace(parts.SMALL_LOAD, batch=2, length=8))
    monkeypatch.setattr(parts, "STORED_LAYERS", 2)
    monkeypatch.setitem(SMALL, "qwen3", TINY)
    monkeypatch.setitem(SMALL, "qwen35moe", replace(TINY, architecture="qwen35moe", layers=2))
    return lambda part, name: main(["--small", "--deadline", "3000", "--only", part, "--architectures", name])


def test_small_models_and_checkpoints_pass_and_were_compiled_ahead(tiny_check, gpu, monkeypatch, capsys):
    prepared = []
    start = Engine.__init__

    def start_prepared(engine, file, settings):
        assert settings.device == "cpu" or (file, settings) in prepared
        start(engine, file, settings)

    monkeypatch.setattr(Precompiler, "prepare", lambda self, loadings, report: prepared.extend(loadings))
    monkeypatch.setattr(Engine, "__init__", start_prepared)
    assert tiny_check("checkpoint,models", "qwen3") == 0
    output = capsys.readouterr().out
    assert rows(output, "GPU") == [["a stand-in, sm_86, 80 GiB"]]
    assert re.findall(r"The part (\w+) took", output) == ["models", "checkpoint"]
    assert "0 failed, 0 skipped" in output
    assert gpu.replays


def test_an_expert_model_is_timed_and_its_answers_are_checked(tiny_check, monkeypatch, capsys):
    monkeypatch.setattr(answers, "_is_ticket", lambda answer: answer.text.startswith("{"))  # Of two tokens.
    monkeypatch.setattr(speed, "_warm_up", lambda *_: None)
    assert tiny_check("experts", "qwen35moe") == 0
    output = capsys.readouterr().out
    for workload in GPU_WORKLOADS:
        [timed] = rows(output, workload)
        [checked] = rows(output, f"`{workload}`")
        assert timed[-1] == "100%"
        assert checked[0] == "4"
        assert float(checked[1]) > 0  # The reference is another computation.
    assert "0 failed, 0 skipped" in output


def test_a_dense_model_passes_until_its_graphs_or_its_sampler_go_wrong(tiny_check, monkeypatch, capsys):
    monkeypatch.setattr(speed, "GPU_WORKLOADS", [])
    monkeypatch.setattr(speed, "FIRST_WORKLOADS", ["varied"])
    assert tiny_check("dense", "qwen3") == 0
    assert "against `generate` of transformers" in capsys.readouterr().out

    monkeypatch.setattr(parts, "MODEL_TYPES", {})
    with monkeypatch.context() as patch:
        patch.setattr(CudaBackend, "choose", lambda backend, logits, samplers: logits.argmin(1))
        assert tiny_check("dense", "qwen3") == 1
    assert "answers of varied: greedy decoding chose unlikely tokens" in capsys.readouterr().out

    replay = StepGraphs.run
    monkeypatch.setattr(StepGraphs, "run", lambda *arguments: replay(*arguments).roll(1, 1))
    assert tiny_check("dense", "qwen3") == 1
    assert "FAILED small qwen3 answers of varied: the logprobs are too far" in capsys.readouterr().out


def test_a_model_that_is_too_large_for_the_gpu_is_skipped_by_name(tiny_check, gpu, capsys):
    gpu.total_bytes = 1 << 10
    assert tiny_check("dense", "qwen3") == 0
    assert re.search(r"Skipped without a GPU of \d+ GiB: the part dense\.", capsys.readouterr().out)


def test_two_gpus_must_give_the_answers_of_one(tiny_check, gpu, monkeypatch, capsys):
    second = InterpretedGpu()
    monkeypatch.setitem(SMALL, "qwen3", replace(TINY, layers=2))
    monkeypatch.setattr(parts, "every_type", lambda *_: GGMLQuantizationType.F32)  # They need no kernel.
    monkeypatch.setattr(selection, "find_gpu", lambda name: second if name == "cuda:1" else gpu)
    assert tiny_check("gpus", "qwen3") == 0
    output = capsys.readouterr().out
    assert rows(output, "qwen3 on two GPUs") == [["0.0e+00", "100%"]]
    assert "Checkpoints on cuda:0,1" in output
    assert rows(output, "full")

    monkeypatch.setattr(SplitBackend, "rotate_", lambda *_: None)
    monkeypatch.setattr(parts, "check_checkpoints", lambda *_: None)
    assert tiny_check("gpus", "qwen3") == 1
    assert "FAILED qwen3 on two GPUs: the answers differ" in capsys.readouterr().out


def test_one_gpu_skips_the_part_for_two(tiny_check, gpu, monkeypatch, capsys):
    def only_one(name):
        if name == "cuda:1":
            raise ModelError("torch finds only the GPUs 0 to 0")
        return gpu

    monkeypatch.setattr(selection, "find_gpu", only_one)
    assert tiny_check("gpus", "qwen3") == 0
    assert "Skipped without a second GPU: the part gpus." in capsys.readouterr().out


def test_an_engine_finds_every_kernel_in_the_cache_once_they_are_compiled_ahead(tmp_path):
    """Triton interprets or compiles for a whole process, so this runs the file as a program."""
    command = [sys.executable, "-m", "tests.gpu.test_make_gpu_check", str(tmp_path / "model.gguf")]
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path / "cache")}
    result = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    assert "Not all" not in result.stdout
    count = re.search(r"Compiling (\d+) variants", result.stdout)[1]
    assert int(count) > 0
    assert result.stdout.splitlines()[-2:] == [f"{count} loaded, 0 missed", "1 missed"]


class CompilingGpu(InterpretedGpu):
    """Each launch goes through Triton's own cache and compiler, with real tensors, and runs nothing."""

    def __init__(self):
        super().__init__(capability=(9, 0))
        self.compiled = {}

    def launch(self, kernel, grid, *arguments, **constants):
        if all(grid):
            compiled = kernel.warmup(*arguments, grid=grid, **constants)
            self.compiled[compiled.hash] = (kernel, arguments, constants)

    def capture(self, run):
        return run


def compile_ahead_and_run(path):
    gpu = CompilingGpu()
    stored = write_model(path, shape_of(replace(TINY, vocabulary=2 * LARGE // TINY.width)), q4_k_m)
    settings = EngineSettings(1 << 24, expand_weights=False)
    precompiler = Precompiler(gpu)
    precompiler.prepare([(stored, settings)], Report(3000))

    triton.runtime.driver.set_active(variants.OfflineDriver(variants.Target(gpu.capability, gpu.processors)))
    variants._let_every_result_agree()
    selection.find_gpu = lambda _: gpu
    engine = Engine(deepened(stored, 2), settings)
    engine.backend.choose = lambda logits, _: torch.full((len(logits),), 5)
    run(engine, [replace(each, logprobs=None) for each in prompt_tree(300)], Report(3000))
    print(f"{len(gpu.compiled)} loaded, {precompiler.missed} missed")

    kernel, arguments, constants = next(iter(gpu.compiled.values()))
    gpu.launch(kernel, (1,), *arguments, **constants | {"debug": True})
    print(f"{precompiler.missed} missed")


if __name__ == "__main__":
    compile_ahead_and_run(Path(sys.argv[1]))
