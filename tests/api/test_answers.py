import json

import pytest

from prefixq.protocol.endpoints.answers import ReusingJob
from prefixq.protocol.endpoints.registry import ENDPOINTS
from prefixq.protocol.requests import Options
from tests.support.commands import invoke
from tests.support.processes import CHAT, COMPLETIONS, jsonl, line, parse_jsonl, serve

OWN_FIELDS = {"id", "call_id", "created", "created_at", "completed_at", "usage"}


def without_own_fields(value):
    if isinstance(value, dict):
        return {name: without_own_fields(each) for name, each in value.items() if name not in OWN_FIELDS}
    return [without_own_fields(each) for each in value] if isinstance(value, list) else value


def ids_in(value):
    if isinstance(value, dict):
        return {value.get("id"), value.get("call_id"), *ids_in(list(value.values()))} - {None}
    return set().union(*map(ids_in, value)) if isinstance(value, list) else set()


@pytest.mark.parametrize("url", ENDPOINTS)
def test_every_endpoint_reuses_its_answer_with_new_ids_and_nothing_computed(server, url):
    endpoint = ENDPOINTS[url]
    body = endpoint.example | {"reuse_answers": True}
    if "temperature" in endpoint.request_shape.model_fields:
        body["temperature"] = 0
    first = server.http.post(url, json=body).raise_for_status().json()
    counters = ("prefixq_step_tokens_sum", "prefixq_prefill_tokens_total", "prefixq_generated_tokens_total")
    before = [server.counter(name) for name in (*counters, "prefixq_reused_answers_total")]
    again = server.http.post(url, json=body).json()

    assert [server.counter(name) for name in counters] == before[:-1]
    assert server.counter("prefixq_reused_answers_total") == before[-1] + 1
    assert without_own_fields(again) == without_own_fields(first)
    assert not ids_in(again) & ids_in(first)
    assert "reused" not in first["usage"]
    usage = endpoint.response_shape.model_validate(again).model_dump()["usage"]
    prompt = "prompt_tokens" if "prompt_tokens" in usage else "input_tokens"
    assert usage["reused"] is True
    assert (
        usage[prompt] == usage["total_tokens"] == usage[f"{prompt}_details"]["cached_tokens"] == first["usage"][prompt]
    )
    assert usage.get("completion_tokens", 0) == usage.get("output_tokens", 0) == 0


def test_a_reused_response_repeats_its_own_max_output_tokens(server):
    body = {"input": "Yes?", "structured_outputs": {"choice": ["yes"]}, "temperature": 0, "reuse_answers": True}
    server.http.post("/v1/responses", json=body | {"max_output_tokens": 20}).raise_for_status()
    again = server.http.post("/v1/responses", json=body | {"max_output_tokens": 30}).json()
    assert (again["usage"]["reused"], again["max_output_tokens"]) == (True, 30)


def test_a_reused_tool_call_gets_an_id_of_its_own(server):
    stored = server.http.post(CHAT, json=line("")["body"]).json()
    call = {"id": "call_1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    stored["choices"][0]["message"]["tool_calls"] = [call]
    reused = ENDPOINTS[CHAT].reused_response(stored, ReusingJob("job_2", "default", Options()))
    assert without_own_fields(reused) == without_own_fields(stored)
    assert not ids_in(reused) & ids_in(stored)


def test_a_cleared_answer_is_computed_again(server):
    request = line("", [5, 8], reuse_answers=True)["body"]
    server.http.post(COMPLETIONS, json=request)
    assert server.http.delete("/v1/answers").json()["answers"] >= 1
    assert server.http.get("/v1/answers").json() == {"object": "stored_answers", "answers": 0, "bytes": 0}
    assert server.http.post(COMPLETIONS, json=request).json()["usage"]["completion_tokens"] == 4


@pytest.mark.slow
def test_answers_outlive_a_run_and_each_tenant_counts_and_clears_its_own(llama, tmp_path):
    data = ("--data-dir", tmp_path / "data")
    lines = [line("a", [5, 6]), line("b", [5, 6]), line("c", [5, 6], reuse_answers=False), line("d", [7])]
    (tmp_path / "in.jsonl").write_bytes(jsonl(lines))
    files = (tmp_path / "in.jsonl", "-o", tmp_path / "out.jsonl", "--reuse-answers")
    assert "1 answer was reused." in invoke("run", *files, "--model", llama, *data).stderr

    keys = {name: invoke("keys", "create", "--tenant", name, *data).stdout.strip() for name in ("default", "other")}
    with serve(llama, tmp_path / "data") as server:
        summary = invoke("submit", *files, "--url", server.http.base_url, "--api-key", keys["default"], *data).stderr
        assert "3 answers were reused." in summary
        usages = [each["response"]["body"]["usage"] for each in parse_jsonl((tmp_path / "out.jsonl").read_text())]
        assert [usage["completion_tokens"] for usage in usages] == [0, 0, 4, 0]

        server.http.headers["authorization"] = f"Bearer {keys['other']}"
        request = line("", [7], reuse_answers=True)["body"]
        assert "reused" not in server.http.post(COMPLETIONS, json=request).json()["usage"]
        stored = server.http.get("/v1/answers").json()
        assert stored["answers"] == 1
        assert server.http.delete("/v1/answers").json() == stored | {"deleted": True}
        assert "reused" not in server.http.post(COMPLETIONS, json=request).json()["usage"]

    listed = json.loads(invoke("answers", "--json", *data).stdout)
    assert {each["tenant"]: each["answers"] for each in listed} == {"default": 2, "other": 1}
    assert "Removed 1 answers" in invoke("answers", "clear", "--tenant", "other", *data).stdout
    assert "default" in invoke("answers", *data).stdout
    assert "Removed 2 answers" in invoke("answers", "clear", *data).stdout


@pytest.mark.slow
def test_no_cache_neither_reuses_nor_stores_and_a_lowered_limit_removes_what_is_stored(llama, tmp_path):
    (tmp_path / "in.jsonl").write_bytes(jsonl([line("a", [5, 6]), line("b", [5, 6])]))
    data = ("--data-dir", tmp_path / "data")
    run = ("run", tmp_path / "in.jsonl", "-o", tmp_path / "out.jsonl", "--reuse-answers", "--model", llama, *data)
    assert "1 answer was reused." in invoke(*run).stderr
    assert "reused." not in invoke(*run, "--no-cache").stderr
    assert "reused." not in invoke(*run, "--no-cache", "--answers-max-age", "0.1s").stderr
    assert invoke("answers", *data).stdout == "No answer is stored.\n"
