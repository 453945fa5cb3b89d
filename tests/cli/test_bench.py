import json

import pytest
from typer.testing import CliRunner

from prefixq.cli.main import app
from prefixq_engine.checkpoints import transfer
from prefixq_worker.bench import BenchError, iterations, sample_requests
from tests.support.engines import load
from tests.support.processes import jsonl, line
from tests.support.stores import Site, text, with_endings


def bench(model, *options, status=0):
    result = CliRunner().invoke(app, ["bench", "--model", str(model), "--threads", "1", *map(str, options)])
    assert result.exit_code == status, result.output
    return json.loads(result.stdout) if "--json" in options else result.stdout


def counts(result):
    return [(each["prefill_tokens"], each["cached_tokens"], each["generated_tokens"]) for each in result["iterations"]]


def test_cold_runs_of_a_hybrid_model_reuse_nothing(tiny):
    result = bench(tiny("qwen3_5_text"), "--mode", "cold", "--warmup", 1, "--iterations", 3, "--json")
    assert counts(result) == [(6400, 0, 128)] * 3
    seconds = sorted(each["seconds"] for each in result["iterations"])
    assert [result[name]["seconds"] for name in ("min", "median", "max")] == seconds


def test_verify_finds_greedy_and_sampled_answers_identical_in_all_three_modes(quantised, tmp_path):
    lines = [line(str(n), [*text(0, 600), n], temperature=n, n=n + 1) for n in range(2)]
    (tmp_path / "in.jsonl").write_bytes(jsonl(lines))
    result = bench(quantised("qwen3_next"), "--verify", "--input", tmp_path / "in.jsonl", "--json")
    assert (result["identical"], result["answers"]) == (3, 3)
    reused = {mode: (run["cached_tokens"], run["restored_tokens"]) for mode, run in result["runs"].items()}
    assert reused == {"cold": (0, 0), "shared": (600, 0), "restored": (1200, 600)}


def test_verify_takes_choices_that_are_weighed_beside_the_answer(llama, tmp_path):
    choices = {"choice": ["yes it is", "yes it was", "no it is", "no it was"]}
    options = {"structured_outputs": choices, "logprobs": True, "max_tokens": 16, "ignore_eos": False}
    (tmp_path / "in.jsonl").write_bytes(jsonl([line("only", "Is it?", **options)]))
    result = bench(llama, "--verify", "--input", tmp_path / "in.jsonl", "--json")
    assert (result["identical"], result["answers"]) == (1, 1)


def test_verify_reports_state_that_comes_back_slightly_wrong(llama, monkeypatch):
    decode = transfer.decode
    monkeypatch.setattr(transfer, "decode", lambda *given: {name: x * 1.001 for name, x in decode(*given).items()})
    output = bench(llama, "--verify", status=1)
    assert "0 of 8 answers are identical" in output
    assert "That is a bug" in output


def test_verify_gives_its_verdict_even_if_checkpoints_are_dropped(llama, monkeypatch):
    monkeypatch.setattr(transfer.PrefixSlots, "intact", lambda *_, **__: False)
    output = bench(llama, "--verify")
    assert "8 of 8 answers are identical" in output
    assert "Nothing was restored" in output


def test_shared_runs_each_start_empty_and_say_so_if_they_do_not(model):
    engine = load(model)
    requests = sample_requests(engine, 4096)
    assert [run.prefill_tokens for run in iterations(engine, requests, "shared", 3, "", None)] == [768 + 8 * 32] * 3
    engine.reset = lambda: None
    with pytest.raises(BenchError, match="empty cache"):
        list(iterations(engine, requests, "shared", 1, "", None))


def test_restored_runs_read_checkpoints_of_their_own_and_leave_the_users_alone(tiny, tmp_path):
    site = Site(tiny("cohere2"), tmp_path)
    site.restart().run(with_endings(text(0, 900), 0, 1))
    before = {path: path.read_bytes() for path in site.files()}
    (tmp_path / "in.jsonl").write_bytes(jsonl([line(str(n), [*text(0, 700), n]) for n in range(2)]))
    options = ("--input", tmp_path / "in.jsonl", "--data-dir", tmp_path, "--checkpoint-url", site.settings.url)
    result = bench(site.model, "--mode", "restored", *options, "--json")
    assert counts(result) == [(2, 1400, 8)] * 3
    assert result["median"]["restored_tokens"] == 700
    assert {path: path.read_bytes() for path in site.files()} == before
    assert "first token" in bench(site.model, "--iterations", 1)
