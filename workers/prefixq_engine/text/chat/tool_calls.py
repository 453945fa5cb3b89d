"""Read tool calls out of an answer, in the two formats that the Qwen families write."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, NamedTuple, NoReturn

OPENING = "<tool_call>"
CLOSING = "</tool_call>"
OTHER_FORMATS_TAGS = ("<arg_key>", "<tool_calls>", "<invoke")
"""The templates of GLM, Apriel and MiniMax spell the `OPENING` too, and these give them away."""
FUNCTION = re.compile(r"\s*<function=([^>\n]+)>(.*?)</function>(?=\s*(?:</tool_call>|\Z))", re.DOTALL)
PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?(?:</parameter>|(?=\n<parameter=)|\Z)", re.DOTALL)
EXACT_PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n(.*?)\n</parameter>\n", re.DOTALL)
EXACT_FUNCTION = re.compile(rf"\n<function=([^>\n]+)>\n((?>{EXACT_PARAMETER.pattern})*)</function>", re.DOTALL)
"""As the grammar writes it: a value may hold any tag, and ends only at a line with `</parameter>`."""
END = re.compile(r"\s*(?:</tool_call>|\Z)")
PYTHON_WORDS = {"True": True, "False": False, "None": None}
"""The templates print values with Python's `str`, and the models have learnt that."""

Tools = Mapping[str, Mapping[str, bool]]
"""For each tool's name: its parameters that can be strings, and whether each can also be null."""


class CallFormat(StrEnum):
    JSON = "json"
    XML = "xml"


@dataclass(frozen=True)
class Call:
    name: str
    arguments: str
    """A JSON object."""


class _Parsed(NamedTuple):
    name: str
    arguments: dict[str, Any]
    stop: int
    """Where the call's body ends in the text. The closing tag comes after that."""


def call_format(template: str) -> CallFormat | None:
    """The format that a chat template teaches, or None if it teaches neither.

    The architecture would not tell, since fine-tunes keep it and change the format.
    """
    if OPENING not in template or "tools" not in template or any(tag in template for tag in OTHER_FORMATS_TAGS):
        return None
    return CallFormat.XML if "<function=" in template else CallFormat.JSON


def parse_calls(
    text: str, style: CallFormat, tools: Tools, *, whole: bool, enforced: bool = False
) -> tuple[str, list[Call]]:
    """Returns the text around the calls, and the calls. All but well-formed calls of the `tools` stays text.

    `whole`: the answer was not cut off, so its last call may lack the closing tag.
    `enforced`: a grammar has shaped the calls, so a value may itself hold tags.
    """
    around = []
    calls = []
    position = 0
    while (start := text.find(OPENING, position)) >= 0:
        body = start + len(OPENING)
        parsed = _json_call(text, body) if style is CallFormat.JSON else _xml_call(text, body, tools, enforced)
        end = END.match(text, parsed.stop) if parsed and parsed.name in tools else None
        if parsed and end and (whole or end[0].endswith(CLOSING)):
            calls.append(Call(parsed.name, json.dumps(parsed.arguments, ensure_ascii=False)))
            around.append(text[position:start])
            position = end.end()
        else:
            around.append(text[position:body])
            position = body
    if not calls:
        return text, []
    around.append(text[position:])
    return "".join(around).strip(), calls


def _json_call(text: str, start: int) -> _Parsed | None:
    after_spaces = len(text) - len(text[start:].lstrip())
    try:
        call, stop = _DECODER.raw_decode(text, after_spaces)
        name = call["name"]
        arguments = call.get("arguments", {})
        if isinstance(arguments, str):
            arguments = _DECODER.decode(arguments)
    except (ValueError, TypeError, KeyError, RecursionError):
        return None
    if not (isinstance(name, str) and isinstance(arguments, dict)):
        return None
    return _Parsed(name, arguments, stop)


def _xml_call(text: str, start: int, tools: Tools, enforced: bool) -> _Parsed | None:
    function_pattern = EXACT_FUNCTION if enforced else FUNCTION
    parameter_pattern = EXACT_PARAMETER if enforced else PARAMETER
    function = function_pattern.match(text, start)
    if function is None:
        return None
    name, body = function.group(1, 2)
    text_parameters = tools.get(name, {})
    arguments = {}
    for parameter, value in parameter_pattern.findall(body):
        is_null = text_parameters.get(parameter) and value in ("null", "None")
        is_text = parameter in text_parameters and not is_null
        arguments[parameter] = value if is_text else _value(value)
    return _Parsed(name, arguments, function.end())


def _value(text: str) -> Any:
    """The text as JSON or as one of Python's constants, and otherwise as it is."""
    try:
        return _DECODER.decode(text)
    except (ValueError, RecursionError):
        return PYTHON_WORDS.get(text.strip(), text)


def _refuse_number(text: str) -> NoReturn:
    raise ValueError(f"{text} is not JSON")


def _finite(text: str) -> float:
    number = float(text)
    if not math.isfinite(number):
        _refuse_number(text)
    return number


_DECODER = json.JSONDecoder(parse_float=_finite, parse_constant=_refuse_number, strict=False)
