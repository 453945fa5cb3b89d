"""What a table or a page needs of an output line, whatever its endpoint."""

from typing import Any, NamedTuple

from prefixq.protocol.objects import Json


class Answer(NamedTuple):
    value: Any = None
    """Its text or its tool calls. It is a list of those if the request asked for several."""
    finish_reason: str | None = None
    error: str | None = None
    logprobs: list[float] | None = None
    """Of each choice, in their order."""
    truncated: bool | None = None


def answer_of(result: Json) -> Answer:
    if result["error"]:
        return Answer(error=result["error"]["message"])
    body = result["response"]["body"]
    if "choices" in body:
        return _of_choices(body["choices"], truncated="truncated_characters" in body)
    if "output" in body:
        return _of_items(body["output"], body["status"])
    if "answers" in body:
        return Answer(body["answers"])
    vectors = [entry["embedding"] for entry in body["data"]]
    return Answer(vectors if len(vectors) > 1 else vectors[0])


def _of_items(items: list[Json], status: str) -> Answer:
    """Returns what the same answer would give from a chat."""
    calls = [{"name": item["name"], "arguments": item["arguments"]} for item in items if "call_id" in item]
    text = "".join(part["text"] for item in items if item["type"] == "message" for part in item["content"])
    ending = "tool_calls" if calls else "stop"
    return Answer(calls or text, finish_reason="length" if status == "incomplete" else ending)


def _of_choices(choices: list[Json], *, truncated: bool) -> Answer:
    values = [_value(choice) for choice in choices]
    distinct_reasons = dict.fromkeys(choice["finish_reason"] for choice in choices)
    weighed = (choices[0].get("logprobs") or {}).get("choice_probabilities")
    return Answer(
        value=values if len(values) > 1 else values[0],
        finish_reason=" ".join(distinct_reasons),
        logprobs=[entry["logprob"] for entry in weighed] if weighed else None,
        truncated=truncated,
    )


def _value(choice: Json) -> Any:
    """Returns the choice's tool calls if it has any, and otherwise its text."""
    if "text" in choice:
        return choice["text"]
    calls = [call["function"] for call in choice["message"].get("tool_calls", ())]
    return calls or choice["message"]["content"]
