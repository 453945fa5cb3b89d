"""`make gpu-check` runs rarely and far from here, so all of it runs on the CPU with small shapes."""

import math
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks.gpu_check import models
from benchmarks.gpu_check.__main__ import main
from benchmarks.gpu_check.checkpoints import STATE_KINDS, MemoryStore
from benchmarks.gpu_check.rates import _verdict
from benchmarks.gpu_check.shapes import REAL, SMALL, shape_of
from benchmarks.gpu_check.weights import every_type, write_model
from benchmarks.workloads import WORKLOADS
from prefixq_engine.backends.cpu.backend import CpuBackend
from prefixq_engine.models.registry import ARCHITECTURES
from prefixq_engine.weights.matrix import KEPT_TYPES

ON_CPU = ["--device", "cpu", "--small"]
BARE = """
import runpy, sys
absent = "prefixq prefixq_worker sqlalchemy pydantic fastapi huggingface_hub safetensors transformers llguidance"
for name in [*absent.split(), "pytest", "httpx", "prometheus_client", "psutil", "rich", "typer", "xxhash"]:
    sys.modules[name] = None
import torch
torch.set_num_threads(1)
runpy.run_module("benchmarks.gpu_check", run_name="__main__")
"""


def rows(output, name):
    return [line.strip("| ").split(" | ")[1:] for line in output.splitlines() if line.startswith(f"| {name} |")]


@pytest.mark.slow
def test_the_whole_command_passes_on_a_bare_host_and_compares_with_a_server(server):
    command = [sys.executable, "-c", BARE, *ON_CPU, "--peer-url", str(server.http.base_url)]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "0 failed, 0 skipped" in done.stdout
    assert all(rows(done.stdout, name) for name in [*ARCHITECTURES, *STATE_KINDS])
    for workload in WORKLOADS:
        first, second, peer = rows(done.stdout, workload)
        assert first[4] == second[4] == peer[3]  # All generated the same number of tokens.
        assert len(peer) == 6
    verdicts = re.findall(r"\| ([\d.]+)% \| (\d+)%, (\w+) \|", done.stdout)
    assert [target for _, target, _ in verdicts] == ["60", "70"] * 2  # Prefill and decode, for each model.
    for share, target, verdict in verdicts:
        if float(share) != float(target):  # Such a share may have been rounded from either side.
            assert verdict == ("met" if float(share) > float(target) else "missed")
    assert done.stdout.count("No comparison") == 2


@pytest.mark.slow
def test_transformers_is_compared_where_it_is_installed(capsys):
    assert main([*ON_CPU, "--only", "speed"]) == 0
    assert capsys.readouterr().out.count("against `generate` of transformers") == 2


@pytest.mark.parametrize(
    ("share", "printed"),
    [(0.599, ("59.9%", "60%, missed")), (0.6, ("60.0%", "60%, met")), (1.25, ("125.0%", "60%, met"))],
)
def test_a_target_is_met_from_its_share_on(share, printed):
    assert _verdict(share, 0.6) == printed


def test_a_wrong_kernel_fails_the_check(monkeypatch, capsys):
    build = models.small_engine

    def without_positions(*arguments):
        engine = build(*arguments)
        if isinstance(engine.backend, CpuBackend):
            engine.backend.rotate_ = lambda heads, rotations: None
        return engine

    monkeypatch.setattr(models, "small_engine", without_positions)
    assert main([*ON_CPU, "--only", "models", "--architectures", "llama"]) == 1
    assert "FAILED llama: the logprobs are too far" in capsys.readouterr().out


def test_a_replaced_kernel_fails_the_check(monkeypatch, capsys):
    monkeypatch.setattr(CpuBackend, "verify", lambda backend, model: backend.fallbacks.update(norm="it differs"))
    assert main([*ON_CPU, "--only", "models", "--architectures", "llama"]) == 1
    assert "FAILED llama: norm was replaced (it differs)" in capsys.readouterr().out


def test_a_checkpoint_that_is_not_restored_fails_the_check(monkeypatch, capsys):
    monkeypatch.setattr(MemoryStore, "find", lambda store, keys: [])
    assert main([*ON_CPU, "--only", "checkpoint", "--architectures", "qwen35"]) == 1
    assert "FAILED recurrent checkpoint: nothing was restored" in capsys.readouterr().out


def test_what_the_deadline_leaves_out_is_named(capsys):
    assert main([*ON_CPU, "--deadline", "0", "--architectures", "qwen3"]) == 0
    assert "(see --deadline): qwen3, full checkpoint, speed." in capsys.readouterr().out


def test_a_device_that_cannot_be_used_is_refused_in_one_line(capsys):
    assert main(["--architectures", "llama"]) == 2
    assert re.fullmatch("--device cuda cannot be used: .*\n", capsys.readouterr().err)


def test_the_small_models_hold_every_kept_type_with_weights_of_a_sane_size(tmp_path):
    files = [
        write_model(tmp_path / name, shape_of(SMALL[name]), every_type) for name in ("qwen3", "gemma4", "qwen3next")
    ]
    matrices = {tensor.type: tensor for file in files for tensor in file.tensors.values() if len(tensor.shape) > 1}
    assert set(matrices) == KEPT_TYPES
    for tensor in matrices.values():
        weights = torch.from_numpy(tensor.dequantize()) * tensor.shape[-1] ** 0.5
        assert abs(weights.mean()) < 0.1
        assert 0.7 < weights.std() < 1.4


@pytest.mark.parametrize(("name", "billions"), [("Qwen3-8B", 8.19), ("Qwen3.5-4B", 4.21)])
def test_the_timed_models_have_the_real_ones_sizes(name, billions):
    assert round(sum(map(math.prod, shape_of(REAL[name]).tensors.values())) / 1e9, 2) == billions
