"""The two ways in which the Qwen families call tools, and the reading of them."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, NoReturn

OPENING, CLOSING = "<tool_call>", "</tool_call>"
FUNCTION = re.compile(r"\s*<function=([^>\n]+)>(.*?)</function>(?=\s*(?:</tool_call>|\Z))", re.DOTALL)
PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?(?:</parameter>|(?=\n<parameter=)|\Z)", re.DOTALL)
EXACT_PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n(.*?)\n</parameter>\n", re.DOTALL)
EXACT_FUNCTION = re.compile(rf"\n<function=([^>\n]+)>\n((?>{EXACT_PARAMETER.pattern})*)</function>", re.DOTALL)
"""As the grammar writes it: a value may hold any tag, and ends only at a line with `</parameter>`."""
END = re.compile(r"\s*(?:</tool_call>|\Z)")
PYTHON_WORDS = {"True": True, "False": False, "None": None}
"""The templates print values with Python's `str`, and the models have learnt that."""


class CallFormat(StrEnum):
    JSON = "json"
    XML = "xml"


@dataclass(frozen=True)
class Call:
    name: str
    arguments: str
    """A JSON object."""


def call_format(template: str) -> CallFormat | None:
    """By what the template teaches, since fine-tunes keep an architecture and change the format."""
    if OPENING not in template or "tools" not in template or "<arg_key>" in template:
        return None
    return CallFormat.XML if "<function=" in template else CallFormat.JSON


def parse_calls(
    text: str, style: CallFormat, tools: Mapping[str, Mapping[str, bool]], *, whole: bool, enforced: bool = False
) -> tuple[str, list[Call]]:
    """Returns the text around the calls, and the calls. What is no well-formed call of one of the `tools` stays text.

    `tools` gives each one's `text_parameters`. In a `whole` answer, the last call may lack its closing tag.
    """
    said, calls, position = [], [], 0
    while (start := text.find(OPENING, position)) >= 0:
        inside = start + len(OPENING)
        found = _json_call(text, inside) if style is CallFormat.JSON else _xml_call(text, inside, tools, enforced)
        end = END.match(text, found[2]) if found and found[0] in tools else None
        if found and end and (whole or end[0].endswith(CLOSING)):
            calls.append(Call(found[0], json.dumps(found[1], ensure_ascii=False)))
            said.append(text[position:start])
            position = end.end()
        else:
            said.append(text[position:inside])
            position = inside
    return ("".join([*said, text[position:]]).strip(), calls) if calls else (text, [])


def _json_call(text: str, start: int) -> tuple[str, dict[str, Any], int] | None:
    try:
        call, stop = _DECODER.raw_decode(text, len(text) - len(text[start:].lstrip()))
        name, arguments = call["name"], call.get("arguments", {})
        arguments = _DECODER.decode(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, TypeError, KeyError, RecursionError):
        return None
    return (name, arguments, stop) if isinstance(name, str) and isinstance(arguments, dict) else None


def _xml_call(
    text: str, start: int, tools: Mapping[str, Mapping[str, bool]], enforced: bool
) -> tuple[str, dict[str, Any], int] | None:
    if (function := (EXACT_FUNCTION if enforced else FUNCTION).match(text, start)) is None:
        return None
    texts = tools.get(function[1], {})
    arguments = {
        name: value if name in texts and not (texts[name] and value in ("null", "None")) else _value(value)
        for name, value in (EXACT_PARAMETER if enforced else PARAMETER).findall(function[2])
    }
    return function[1], arguments, function.end()


def _value(text: str) -> Any:
    try:
        return _DECODER.decode(text)
    except (ValueError, RecursionError):
        return PYTHON_WORDS.get(text.strip(), text)


def _no_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


def _finite(text: str) -> float:
    return number if math.isfinite(number := float(text)) else _no_constant(text)


_DECODER = json.JSONDecoder(parse_float=_finite, parse_constant=_no_constant, strict=False)
