"""`make gpu-check` runs rarely and far from here, so all of it runs on the CPU with small shapes."""

import math
import re
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from benchmarks.gpu_check import answers, models, report
from benchmarks.gpu_check.__main__ import main
from benchmarks.gpu_check.checkpoints import STATE_KINDS, MemoryStore
from benchmarks.gpu_check.rates import _verdict
from benchmarks.gpu_check.shapes import REAL, SMALL, shape_of
from benchmarks.gpu_check.weights import deepened, every_type, q4_k_m, write_model
from benchmarks.workloads import WORKLOADS
from prefixq_engine.backends.cpu.backend import CpuBackend
from prefixq_engine.models.registry import ARCHITECTURES
from prefixq_engine.weights.matrix import CODEBOOK_TYPES, KEPT_TYPES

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
    assert "0 failed, 4 skipped" in done.stdout
    assert "Skipped without a second GPU: the part gpus." in done.stdout
    assert re.search(r"Skipped since llguidance is not installed: (small \w+ schema[,.]\s){3}", done.stdout)
    assert all(rows(done.stdout, name) for name in [*ARCHITECTURES, *STATE_KINDS])
    for workload in WORKLOADS:
        *ours, peer = rows(done.stdout, workload)
        assert [each[4] for each in ours] == [peer[3]] * 3  # All generated the same number of tokens.
        assert len(peer) == 7
        assert len(rows(done.stdout, f"`{workload}`")) == 3
    verdicts = re.findall(r"\| ([\d.]+)% \| (\d+)%, (\w+) \|", done.stdout)
    assert [target for _, target, _ in verdicts] == ["60", "60", "70", "60", "70"]  # Experts' decode has none.
    for share, target, verdict in verdicts:
        if float(share) != float(target):  # Such a share may have been rounded from either side.
            assert verdict == ("met" if float(share) > float(target) else "missed")
    assert done.stdout.count("No comparison") == 2


@pytest.mark.slow
def test_transformers_is_compared_where_it_is_installed(capsys):
    assert main([*ON_CPU, "--only", "speed"]) == 0
    output = capsys.readouterr().out
    assert output.count("against `generate` of transformers") == 2
    assert len(rows(output, "`schema`")) == 3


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
    assert main([*ON_CPU, "--deadline", "0", "--only", "speed,models"]) == 0
    assert (
        "(see --deadline): the part models, the part experts, the part dense, the part hybrid."
        in capsys.readouterr().out
    )


def test_timed_runs_leave_time_for_checking_their_answers(monkeypatch):
    now = [0]
    monkeypatch.setattr(report, "time", SimpleNamespace(monotonic=lambda: now[0]))
    deadline = report.Report(100)
    now[0] = 20
    with deadline.within(0.75):
        assert deadline.time_left() == 60
    assert deadline.time_left(79) == 80
    with pytest.raises(report.Skipped):
        deadline.time_left(80)


@pytest.mark.parametrize(
    ("text", "finish_reason", "follows"),
    [
        ('{"item": "pump","priority":5, "urgent":true,"summary":"it \\"leaks\\""}', "stop", True),
        ('{"item": "pump","priority":5, "urgent":true,"summary": "it le', "length", True),
        ('{"item": "pump","priority":5, "urgent":true,"summary": "it le', "stop", False),
        ('{"item": "pump","priority":6, "urgent":true,"summary": "it le', "length", False),
        ('{"item": "pomp","priority":5, "urgent":true,"summary": "it le', "length", False),
        ('{"item": "pump","priority":5, "summary": "it le', "length", False),
        ("pad7pad7", "length", False),
    ],
)
def test_an_answer_that_leaves_its_schema_fails_the_check(text, finish_reason, follows):
    answer = SimpleNamespace(key=0, text=text, finish_reason=finish_reason)
    with nullcontext() if follows else pytest.raises(report.Failed, match="does not follow its schema"):
        answers.check_forms([(SimpleNamespace(grammar="start: ticket"), answer)])


def test_an_answer_that_is_too_short_fails_the_check():
    with pytest.raises(report.Failed, match="answer 7 has 1 tokens instead of 2"):
        answers.check_forms([(SimpleNamespace(grammar=None, max_tokens=2), SimpleNamespace(key=7, tokens=[5]))])


def test_a_deepened_model_has_the_tensors_of_one_that_is_written_whole(tmp_path):
    shallow, whole = (
        write_model(tmp_path / str(layers), shape_of(replace(SMALL["qwen35"], layers=layers)), q4_k_m)
        for layers in (4, 9)
    )
    deep = deepened(shallow, 9)
    assert deep.metadata == whole.metadata
    assert {name: (each.shape, each.type) for name, each in deep.tensors.items()} == {
        name: (each.shape, each.type) for name, each in whole.tensors.items()
    }


def test_a_device_that_cannot_be_used_is_refused_in_one_line(capsys):
    assert main(["--architectures", "llama"]) == 2
    assert re.fullmatch("--device cuda cannot be used: .*\n", capsys.readouterr().err)


def test_the_small_models_hold_every_kept_type_without_a_codebook_with_weights_of_a_sane_size(tmp_path):
    files = [
        write_model(tmp_path / name, shape_of(SMALL[name]), every_type) for name in ("qwen3", "gemma4", "qwen3next")
    ]
    matrices = {tensor.type: tensor for file in files for tensor in file.tensors.values() if len(tensor.shape) > 1}
    assert set(matrices) == KEPT_TYPES - CODEBOOK_TYPES
    for tensor in matrices.values():
        weights = torch.from_numpy(tensor.dequantize()) * tensor.shape[-1] ** 0.5
        assert abs(weights.mean()) < 0.1
        assert 0.7 < weights.std() < 1.4


@pytest.mark.parametrize(("name", "billions"), [("Qwen3-8B", 8.19), ("Qwen3.5-4B", 4.21), ("Qwen3.5-35B-A3B", 34.66)])
def test_the_timed_models_have_the_real_ones_sizes(name, billions):
    assert round(sum(map(math.prod, shape_of(REAL[name]).tensors.values())) / 1e9, 2) == billions
