"""Fits a chat, as OpenAI's clients send it, to what a Harmony template reads."""

from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import Any

from prefixq_engine.errors import PromptError
from prefixq_engine.text.chat.roles import Messages

NEAREST_EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}
"""The models know only low, medium and high."""


def harmony_variables(variables: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the template's variables with an effort that the model knows, and a description for each tool."""
    fitted = dict(variables)
    if variables.get("enable_thinking") is False:
        fitted.setdefault("reasoning_effort", "none")
    if isinstance(effort := fitted.get("reasoning_effort"), str):
        fitted["reasoning_effort"] = NEAREST_EFFORTS.get(effort, effort)
    if variables.get("tools"):
        fitted["tools"] = [tool | {"function": _described(tool["function"])} for tool in variables["tools"]]
    return fitted


def _described(function: dict[str, Any]) -> dict[str, Any]:
    return function | {"description": function.get("description") or ""}


def harmony_messages(messages: Messages) -> Messages:
    """Returns the messages with one call in each, followed by its result, and with their reasoning as `thinking`.

    The template shows only a message's first call, and takes every result for that of the last call shown.
    Raises PromptError if the results of several calls cannot be paired with them.
    """
    fitted: Messages = []
    for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
        if not are_results:
            fitted += map(_with_thinking, run)
        elif fitted and len(fitted[-1].get("tool_calls", ())) > 1:
            fitted += _paired(fitted.pop(), list(run))
        else:
            fitted += run
    return [single for message in fitted for single in _single_calls(message)]


def _with_thinking(message: dict[str, Any]) -> dict[str, Any]:
    """Beside a call, the template takes either thinking or content, and shows both as analysis."""
    thinking = message.get("thinking") or message.get("reasoning_content")
    others = {key: value for key, value in message.items() if key != "thinking"}
    if not thinking:
        return others
    if "tool_calls" in message and message["content"]:
        return others | {"thinking": f"{thinking}\n\n{message['content']}", "content": ""}
    return others | {"thinking": thinking}


def _single_calls(message: dict[str, Any]) -> Iterator[dict[str, Any]]:
    if "tool_calls" not in message:
        yield message
        return
    first, *others = message["tool_calls"]
    yield message | {"tool_calls": [first]}
    for call in others:
        yield {"role": message["role"], "content": "", "tool_calls": [call]}


def _paired(message: dict[str, Any], results: Messages) -> Messages:
    calls = {str(single["tool_calls"][0].get("id")): single for single in _single_calls(message)}
    by_id: dict[str, Messages] = {call_id: [] for call_id in calls}
    result_ids = [str(result.get("tool_call_id")) for result in results]
    if len(calls) < len(message["tool_calls"]) or not by_id.keys() >= set(result_ids):
        cause = "This model takes each result right after its call, and these results cannot be paired with the calls."
        raise PromptError(f"{cause} Give each call its own 'id', and each result that as its 'tool_call_id'.")
    for call_id, result in zip(result_ids, results, strict=True):
        by_id[call_id].append(result)
    return [each for call_id, call in calls.items() for each in (call, *by_id[call_id])]
