"""Rewrites a chat's earlier tool calls for the templates that cannot take them as OpenAI's clients send them."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from prefixq_engine.text.call_formats import SYNTAXES, Body, CallFormat

SHORT_ID_LENGTH = 9
WRITTEN_FORMATS = (CallFormat.LFM, CallFormat.GRANITE_LIST)
"""The templates of Granite 3, and the early ones of LFM2, read only a message's content."""


def with_short_ids(message: dict[str, Any]) -> dict[str, Any]:
    """Returns the message with ids of nine letters and digits, the same for a call and for its result."""
    if "tool_calls" in message:
        return message | {"tool_calls": [call | {"id": _short_id(call.get("id"))} for call in message["tool_calls"]]}
    if message["role"] == "tool":
        return message | {"tool_call_id": _short_id(message.get("tool_call_id"))}
    return message


def _short_id(given: Any) -> str:
    if isinstance(given, str) and len(given) == SHORT_ID_LENGTH and given.isalnum():
        return given
    return hashlib.sha256(ascii(given).encode()).hexdigest()[:SHORT_ID_LENGTH]


def with_written_calls(message: dict[str, Any], style: CallFormat) -> dict[str, Any]:
    """Returns the message with its calls in its content, in one of the `WRITTEN_FORMATS`."""
    if "tool_calls" not in message:
        return message
    syntax = SYNTAXES[style]
    write = _python_call if syntax.body is Body.PYTHON else _object_call
    calls = ", ".join(write(call["function"]) for call in message["tool_calls"])
    others = {key: value for key, value in message.items() if key != "tool_calls"}
    return others | {"content": f"{syntax.opening}[{calls}]{syntax.closing}{message['content']}"}


def _python_call(function: Mapping[str, Any]) -> str:
    pairs = [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in function["arguments"].items()]
    return f"{function['name']}({', '.join(pairs)})"


def _object_call(function: Mapping[str, Any]) -> str:
    return json.dumps({"name": function["name"], "arguments": function["arguments"]}, ensure_ascii=False)
