import json

import pytest

from prefixq_worker.bench import BenchError, iterations, sample_requests
from tests.support.engines import load
from tests.support.processes import jsonl, line, prefixq
from tests.support.stores import Site, text, with_endings


def bench(model, *options):
    result = prefixq("bench", "--model", model, "--threads", 1, *options)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout) if "--json" in options else result.stdout


def counts(result):
    return [(each["prefill_tokens"], each["cached_tokens"], each["generated_tokens"]) for each in result["iterations"]]


def test_cold_runs_of_a_hybrid_model_reuse_nothing(tiny):
    result = bench(tiny("qwen3_5_text"), "--mode", "cold", "--warmup", 3, "--iterations", 5, "--json")
    assert counts(result) == [(6400, 0, 128)] * 5
    assert result["min"]["seconds"] <= result["median"]["seconds"] <= result["max"]["seconds"]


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
