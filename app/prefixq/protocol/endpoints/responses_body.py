"""The body that /v1/responses returns, built from the chat completion of the same job."""

import secrets
import time
from typing import Literal

from pydantic import BaseModel, Field

from prefixq.protocol.endpoints.answers import (
    ChoiceProbability,
    FinishedJob,
    InputOutputUsage,
    ReusingJob,
    input_output_usage,
    reused_input_output_usage,
)
from prefixq.protocol.endpoints.chat import ChatLogprob
from prefixq.protocol.objects import Json
from prefixq.protocol.requests import Options
from prefixq.protocol.shape import example

ID_PREFIXES = {"reasoning": "rs", "message": "msg", "function_call": "fc"}

Status = Literal["completed", "incomplete"]


class ReasoningText(BaseModel):
    type: Literal["reasoning_text", "summary_text"]
    text: str


class OutputReasoning(BaseModel):
    type: Literal["reasoning"]
    id: str = example("rs_abc123")
    status: Status
    content: list[ReasoningText]
    summary: list[ReasoningText] = Field(description="With `reasoning.summary`: the whole reasoning again.")


class OutputText(BaseModel):
    type: Literal["output_text"]
    text: str = example("Blue.")
    annotations: list[Json] = example([])
    logprobs: list[ChatLogprob]
    choice_probabilities: list[ChoiceProbability] = []


class OutputMessage(BaseModel):
    type: Literal["message"]
    id: str = example("msg_abc123")
    status: Status
    role: Literal["assistant"]
    content: list[OutputText]


class OutputCall(BaseModel):
    type: Literal["function_call"]
    id: str = example("fc_abc123")
    status: Literal["completed"]
    call_id: str = example("call_abc123")
    name: str = example("get_weather")
    arguments: str = example('{"city": "Oslo"}')


class IncompleteDetails(BaseModel):
    reason: Literal["max_output_tokens"]


class Response(BaseModel):
    id: str = example("resp_abc123")
    object: Literal["response"]
    created_at: int
    model: str = example("SmolLM2-360M-Instruct")
    system_fingerprint: str = example("fp_5f1c0e9b7a2d4c63")
    numerics: str = example("v3-float16-avx2", "What decided the answer's bits, besides model and request.")
    status: Status
    incomplete_details: IncompleteDetails | None
    error: None
    output: list[OutputMessage | OutputReasoning | OutputCall]
    token_ids: list[int] = Field([], description="With `return_token_ids`.")
    usage: InputOutputUsage
    store: Literal[False]
    truncation: Literal["disabled"]
    max_output_tokens: int | None
    temperature: float
    top_p: float
    parallel_tool_calls: bool
    tool_choice: str | Json = example("auto")
    tools: list[Json] = example([], "Without their descriptions and parameters.")
    reasoning: Json | None = None
    metadata: dict[str, str]


def response_body(completion: Json, job: FinishedJob) -> Json:
    """Return the `Response` that says what a job's `ChatCompletion` does."""
    options = job.options
    [choice] = completion["choices"]
    is_cut_off = choice["finish_reason"] == "length"
    output = _output(choice, is_cut_off=is_cut_off, with_summary="summary" in options.for_response)
    body = {
        "id": f"resp_{job.id.rpartition('_')[2]}",
        "object": "response",
        "created_at": int(time.time()),
        "model": completion["model"],
        "system_fingerprint": completion["system_fingerprint"],
        "numerics": completion["numerics"],
        "status": _status(is_cut_off),
        "incomplete_details": {"reason": "max_output_tokens"} if is_cut_off else None,
        "error": None,
        "output": [_with_ids(item) for item in output],
        "usage": input_output_usage(job.token_counts),
    }
    if "token_ids" in choice:
        body["token_ids"] = choice["token_ids"]
    return body | _settings(options)


def reused_response_body(stored: Json, job: ReusingJob) -> Json:
    """Return a stored `Response` with this job's ids, time and settings, and a usage in which nothing was computed."""
    own = {
        "id": f"resp_{job.id.rpartition('_')[2]}",
        "created_at": int(time.time()),
        "model": job.model_name,
        "output": [_with_ids(item) for item in stored["output"]],
        "usage": reused_input_output_usage(stored["usage"]["input_tokens"]),
    }
    return stored | own | _settings(job.options)


def _output(choice: Json, *, is_cut_off: bool, with_summary: bool) -> list[Json]:
    """Return the items, without ids: the reasoning, the message and the calls, each if the answer has it."""
    message = choice["message"]
    reasoning = message.get("reasoning_content")
    text = message["content"]
    calls = [call["function"] for call in message.get("tool_calls", ())]
    ended_in_reasoning = is_cut_off and reasoning is not None and not text and not calls

    items: list[Json] = []
    if reasoning or ended_in_reasoning:
        content = [{"type": "reasoning_text", "text": reasoning}]
        summary = [{"type": "summary_text", "text": reasoning}] if with_summary else []
        status = _status(ended_in_reasoning)
        items.append({"type": "reasoning", "status": status, "content": content, "summary": summary})
    if text is not None and not ended_in_reasoning:
        logprobs = choice["logprobs"] or {"content": []}
        content = [{"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs["content"]}]
        if "choice_probabilities" in logprobs:
            content[0]["choice_probabilities"] = logprobs["choice_probabilities"]
        items.append({"type": "message", "status": _status(is_cut_off), "role": "assistant", "content": content})
    for call in calls:
        items.append({"type": "function_call", "status": "completed", **call})
    return items


def _with_ids(item: Json) -> Json:
    ids = {"id": f"{ID_PREFIXES[item['type']]}_{secrets.token_hex(12)}"}
    if item["type"] == "function_call":
        ids["call_id"] = f"call_{secrets.token_hex(12)}"
    return item | ids


def _status(is_cut_off: bool) -> Status:
    return "incomplete" if is_cut_off else "completed"


def _settings(options: Options) -> Json:
    """Return the options that a response repeats."""
    settings: Json = {
        "store": False,
        "truncation": "disabled",
        "max_output_tokens": options.max_tokens,
        "temperature": options.temperature,
        "top_p": options.top_p,
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
        "metadata": {},
    }
    settings.update(options.for_response["repeated"])
    return settings
