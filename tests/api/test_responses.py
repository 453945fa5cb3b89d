"""/v1/responses on a real server, with the official client and with the commands."""

import csv
import json
from typing import Literal

import openai
import pytest
from openai.types.responses import Response
from pydantic import BaseModel

from prefixq.protocol.endpoints import responses_body
from tests.support.commands import invoke
from tests.support.processes import CHAT, jsonl, parse_jsonl

RESPONSES = "/v1/responses"
RULES = "Answer by these rules. " * 10


def response_line(custom_id, text, **options):
    body = {"model": "default", "instructions": RULES, "input": text, "temperature": 0} | options
    return {"custom_id": custom_id, "method": "POST", "url": RESPONSES, "body": body}


def text_of(body):
    return Response.model_validate(body, strict=True).output_text


def test_the_route_a_job_and_a_batch_give_the_answer_of_the_same_chat(server):
    sampling = {"temperature": 1, "seed": 5, "return_token_ids": True, "ignore_eos": True, "cache_salt": "same"}
    messages = [{"role": "system", "content": RULES}, {"role": "user", "content": "Hello"}]
    chat = server.http.post(CHAT, json={"messages": messages, "max_tokens": 6} | sampling).json()
    [choice] = chat["choices"]

    request = response_line("a", "Hello", max_output_tokens=6, **sampling)
    batch = server.finish(server.submit([request], RESPONSES))
    for body in (
        server.http.post(RESPONSES, json=request["body"]).json(),
        server.job(server.post_job(request).json()["id"])["response"]["body"],
        server.lines(batch.output_file_id)[0]["response"]["body"],
    ):
        assert (text_of(body), body["token_ids"]) == (choice["message"]["content"], choice["token_ids"])
        assert (body["numerics"], body["status"]) == (chat["numerics"], "incomplete")
        usage = body["usage"]
        assert (usage["input_tokens"], usage["output_tokens"]) == (chat["usage"]["prompt_tokens"], 6)
        assert usage["input_tokens_details"]["cached_tokens"] == usage["input_tokens"] - 1
        assert responses_body.Response.model_validate(body).model_dump(exclude_unset=True) == body


def test_the_client_parses_a_pydantic_model_and_sends_the_output_back(server):
    class Verdict(BaseModel):
        label: Literal["good", "bad"]
        sure: bool

    conversation = [{"role": "user", "content": "Judge this."}]
    first = server.openai.responses.parse(
        model="default", input=conversation, text_format=Verdict, max_output_tokens=80
    )
    assert (first.status, type(first.output_parsed)) == ("completed", Verdict)

    conversation += [*first.output, {"role": "user", "content": "Why?"}]
    second = server.openai.responses.create(model="default", input=conversation, max_output_tokens=1)
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens


def test_a_stored_response_is_refused_with_the_cause(server):
    with pytest.raises(openai.BadRequestError, match="'previous_response_id' is not supported"):
        server.openai.responses.create(model="default", input="Hello", previous_response_id="resp_1")
    with pytest.raises(openai.NotFoundError, match="no response is stored"):
        server.openai.responses.retrieve("resp_1")


@pytest.fixture
def batch_file(tmp_path):
    lines = [response_line(name, f"Is {name} good?", max_output_tokens=1, cache_salt=tmp_path.name) for name in "abc"]
    (tmp_path / "in.jsonl").write_bytes(jsonl(lines))
    return tmp_path / "in.jsonl"


def test_submit_changes_each_line_and_results_writes_the_answers_as_a_table(server, batch_file, tmp_path):
    environment = {"PREFIXQ_URL": f"{server.http.base_url}/v1"}
    changes = ("--choices", "yes,no", "--no-thinking", "--body", '{"max_tokens": 9}')
    submitted = invoke("submit", batch_file, *changes, "-o", tmp_path / "out.jsonl", env=environment)
    assert "3 of 3 requests succeeded" in submitted.stderr
    answers = [text_of(each["response"]["body"]) for each in parse_jsonl((tmp_path / "out.jsonl").read_text())]
    assert set(answers) <= {"yes", "no"}

    batch = server.openai.batches.list(limit=1).data[0]
    invoke("results", batch.id, "-o", tmp_path / "out.csv", env=environment)
    rows = list(csv.reader((tmp_path / "out.csv").read_text().splitlines()))
    assert rows[1:] == [[name, answer, "stop", ""] for name, answer in zip("abc", answers, strict=True)]


@pytest.mark.slow
def test_run_plan_and_bench_agree_on_a_file_of_responses(llama, batch_file, tmp_path):
    options = ("--model", llama, "--data-dir", tmp_path / "data")
    ran = invoke("run", batch_file, "-o", tmp_path / "out.jsonl", *options)
    usages = [each["response"]["body"]["usage"] for each in parse_jsonl((tmp_path / "out.jsonl").read_text())]
    prefilled = sum(usage["input_tokens"] - usage["input_tokens_details"]["cached_tokens"] for usage in usages)
    assert "1.000 x the optimum" in ran.stderr

    plan = json.loads(invoke("plan", batch_file, "--json", *options).stdout)
    once = ("--warmup", 0, "--iterations", 1)
    bench = json.loads(invoke("bench", "--input", batch_file, "--json", *once, *options).stdout)
    assert plan["optimum_tokens"] == bench["median"]["prefill_tokens"] == prefilled
