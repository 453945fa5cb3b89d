"""The requests of other programs, sent again, and read as those programs read the answers.

Inspect's and Curator's were recorded from the versions in docs/clients.md. ellmer's and Daft's follow their sources.
"""

import json
from typing import Literal

import pytest
from openai.types import Batch
from openai.types.responses import Response
from pydantic import BaseModel

from prefixq.protocol.endpoints.registry import ENDPOINTS
from tests.support.processes import CHAT, jsonl

RESPONSES = "/v1/responses"
INSPECT_DEFAULTS = {
    "model": "default",
    "include": ["reasoning.encrypted_content"],
    "store": False,
    "reasoning": {"summary": "auto"},
}
TOWN = {
    "type": "object",
    "properties": {"town": {"type": "string", "description": "Where.", "enum": ["Oslo", "Rome"]}},
    "required": ["town"],
    "additionalProperties": False,
}


class Review(BaseModel):
    sentiment: Literal["positive", "negative"]
    urgent: bool


def said(role, text, kind="input_text"):
    return {"role": role, "content": [{"type": kind, "text": text}]}


def batch_of(server, url, bodies, **options):
    """Uploads a file without a name, runs it, and returns the bodies of its results."""
    lines = [{"custom_id": str(at), "method": "POST", "url": url, "body": body} for at, body in enumerate(bodies)]
    file = server.openai.files.create(file=jsonl(lines), purpose="batch")
    assert server.openai.files.wait_for_processing(file.id).status == "processed"
    created = server.openai.batches.create(input_file_id=file.id, endpoint=url, completion_window="24h", **options)
    batch = Batch.model_validate(server.finish(created).model_dump())
    assert batch.request_counts.completed == len(bodies)
    return [result["response"]["body"] for result in server.lines(batch.output_file_id)]


def test_inspect_probes_for_summaries_and_runs_a_batch(server):
    probe = {"input": "Please say 'hello, world'", "reasoning": {"effort": "low", "summary": "auto"}}
    assert server.openai.responses.create(model="default", **probe).usage.output_tokens > 0

    sample = {"input": [{"type": "message"} | said("user", "What is the capital of France?")]}
    [body] = batch_of(server, RESPONSES, [sample | INSPECT_DEFAULTS])
    usage = Response.model_validate(body).usage
    details = usage.input_tokens_details
    assert usage.input_tokens - details.cached_tokens - details.cache_write_tokens > 0


def test_curator_gets_json_that_fits_a_plain_pydantic_model(server):
    schema = {"name": "output_schema", "schema": Review.model_json_schema()}
    request = {
        "model": "default",
        "messages": [{"role": "user", "content": "Judge this, as JSON: The kettle is wonderful."}],
        "response_format": {"type": "json_schema", "json_schema": schema},
        "max_tokens": 80,  # The server of these tests has a default of 24.
    }
    [body] = batch_of(server, CHAT, [request], metadata={"request_file": "/home/me/.cache/curator/1/requests_0.jsonl"})
    [choice] = body["choices"]
    assert (choice["finish_reason"], list(json.loads(choice["message"]["content"]))) == (
        "stop",
        ["sentiment", "urgent"],
    )
    Review.model_validate_json(choice["message"]["content"])


def test_ellmer_finds_structured_data_in_the_first_part_of_the_message(server):
    earlier = [said("system", "Be terse."), said("user", "Hi"), said("assistant", "Hello.", "output_text")]
    request = {
        "input": [*earlier, said("user", "Name a town.")],
        "include": ["message.output_text.logprobs"],
        "model": "default",
        "frequency_penalty": 0,
        "max_output_tokens": 40,
        "stream": False,
        "text": {"format": {"type": "json_schema", "name": "structured_data", "schema": TOWN, "strict": True}},
        "store": False,
        "service_tier": "auto",
    }
    [body] = batch_of(server, RESPONSES, [request])
    assert json.loads(body["output"][0]["content"][0]["text"])["town"] in ("Oslo", "Rome")


def test_daft_reads_the_text_and_the_usage(server):
    conversation = [{"role": "system", "content": "Be brief."}, said("user", "Hi")]
    response = server.openai.responses.create(model="default", input=conversation, temperature=0)
    assert response.output_text == response.output[0].content[0].text
    assert response.usage.total_tokens == response.usage.input_tokens + response.usage.output_tokens


@pytest.mark.parametrize(
    "earlier",
    [
        pytest.param(
            [
                {"type": "reasoning", "id": "rs_1", "content": [], "encrypted_content": None}
                | {"summary": [{"type": "summary_text", "text": "Hm."}]},
                {"type": "function_call", "id": "fc_1", "status": "completed", "call_id": "call_1"}
                | {"name": "weather", "arguments": '{"town": "Oslo"}'},
            ],
            id="inspect",
        ),
        pytest.param(
            [
                {"type": "reasoning", "id": "rs_1", "status": "completed", "summary": []}
                | {"content": [{"type": "reasoning_text", "text": "Hm."}]},
                {"type": "function_call", "call_id": "call_1", "name": "weather", "arguments": '{"town": "Oslo"}'},
            ],
            id="ellmer",
        ),
    ],
)
def test_the_turn_after_a_call_keeps_the_reasoning_and_the_call(earlier):
    tool = {"type": "function", "name": "weather", "description": "Looks it up.", "parameters": TOWN, "strict": False}
    result = {"type": "function_call_output", "call_id": "call_1", "output": "Rain."}
    body = {"input": [said("developer", "Be brief."), said("user", "Rain?"), *earlier, result], "tools": [tool]}
    messages = ENDPOINTS[RESPONSES].parse(body | INSPECT_DEFAULTS).as_chat.messages
    assert [message.role for message in messages] == ["developer", "user", "assistant", "tool"]
    assert (messages[2].reasoning_content, messages[2].tool_calls[0].function["name"]) == ("Hm.", "weather")
