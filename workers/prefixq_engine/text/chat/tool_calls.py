"""Read tool calls out of an answer, in any of the formats that `call_formats` declares."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

from prefixq_engine.text.call_formats import SYNTAXES, Body, CallFormat, Syntax
from prefixq_engine.text.chat.keyword_arguments import as_json

OPENING = SYNTAXES[CallFormat.JSON].opening
CLOSING = SYNTAXES[CallFormat.JSON].closing
OTHER_FORMATS_TAGS = ("<arg_key>", "<tool_calls>", "<invoke")
"""The templates of GLM, Apriel and MiniMax spell the `OPENING` too, and these give them away."""
FUNCTION = re.compile(r"\s*<function=([^>\n]+)>(.*?)</function>(?=\s*(?:</tool_call>|\Z))", re.DOTALL)
PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?(?:</parameter>|(?=\n<parameter=)|\Z)", re.DOTALL)
EXACT_PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n(.*?)\n</parameter>\n", re.DOTALL)
EXACT_FUNCTION = re.compile(rf"\n<function=([^>\n]+)>\n((?>{EXACT_PARAMETER.pattern})*)</function>", re.DOTALL)
"""As the grammar writes it: a value may hold any tag, and ends only at a line with `</parameter>`."""
HEADS = {
    Body.NAMED_JSON: re.compile(r"\s*([^\s\[]+)(?:\[CALL_ID\]\w*)?\[ARGS\]\s*"),
    Body.ADDRESSED: re.compile(r"to=functions\.(\S+)\s+"),
    Body.GEMMA: re.compile(r"\s*call:([^\s{<]+)(?=\{)"),
    Body.PYTHON: re.compile(r"\s*([^\s(<]+)(?=\()"),
}
"""Each finds a call's name, and ends where its arguments begin."""
SPACES = re.compile(r"\s*")
PYTHON_WORDS = {"True": True, "False": False, "None": None}
"""The templates print values with Python's `str`, and the models have learnt that."""

Tools = Mapping[str, Mapping[str, bool]]
"""For each tool's name: its parameters that can be strings, and whether each can also be null."""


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
    """The format that a chat template teaches, or None if it teaches no known one.

    The architecture would not tell, since fine-tunes keep it and change the format.
    """
    if "tools" not in template or any(tag in template for tag in OTHER_FORMATS_TAGS):
        return None
    for style, syntax in SYNTAXES.items():
        is_qwens = syntax.opening == OPENING  # Others have its tags inside without it.
        if any(sign in template for sign in syntax.signs) and (OPENING in template or not is_qwens):
            return style
    return None


def parse_calls(
    text: str, style: CallFormat, tools: Tools, *, whole: bool, enforced: bool = False
) -> tuple[str, list[Call]]:
    """Returns the text around the calls, and the calls. All but well-formed calls of the `tools` stays text.

    `whole`: the answer was not cut off, so its last call may lack the closing tag.
    `enforced`: a grammar has shaped the calls, so a value may itself hold tags.
    """
    syntax = SYNTAXES[style]
    around = []
    calls = []
    position = 0
    while (start := text.find(syntax.opening, position)) >= 0:
        body = start + len(syntax.opening)
        parsed, stop = _block(text, body, syntax, tools, enforced)
        end = _end_of_block(text, stop, syntax, whole)
        if parsed and end is not None:
            calls += [Call(each.name, json.dumps(each.arguments, ensure_ascii=False)) for each in parsed]
            around.append(text[position:start])
            position = end
        else:
            around.append(text[position:body])
            position = body
        if not syntax.opening:
            break
    if not calls:
        return text, []
    around.append(text[position:])
    return "".join(around).strip(), calls


def _block(text: str, start: int, syntax: Syntax, tools: Tools, enforced: bool) -> tuple[list[_Parsed], int]:
    """Returns the calls that follow one opening, and where they end. There are none if any is faulty."""
    if not syntax.listed:
        call = _call(text, start, syntax.body, tools, enforced)
        return ([call], call.stop) if call else ([], start)
    calls: list[_Parsed] = []
    position = _after_spaces(text, start)
    while text.startswith("," if calls else "[", position):
        call = _call(text, position + 1, syntax.body, tools, enforced)
        if call is None:
            return [], start
        calls.append(call)
        position = _after_spaces(text, call.stop)
    return (calls, position + 1) if text.startswith("]", position) else ([], start)


def _end_of_block(text: str, stop: int, syntax: Syntax, whole: bool) -> int | None:
    """Returns the position after the closing that follows a block's calls, or None if they are not closed."""
    position = _after_spaces(text, stop)
    if syntax.opening and text.startswith(syntax.closing, position):
        return position + len(syntax.closing)
    return position if whole and position == len(text) else None


def _after_spaces(text: str, position: int) -> int:
    spaces = SPACES.match(text, position)
    return spaces.end() if spaces else position


def _call(text: str, start: int, body: Body, tools: Tools, enforced: bool) -> _Parsed | None:
    try:
        if body is Body.XML:
            call = _xml_call(text, start, tools, enforced)
        elif body is Body.OBJECT:
            call = _object_call(text, start)
        else:
            call = _named_call(text, start, body)
    except (ValueError, TypeError, KeyError, RecursionError):
        return None
    if call and isinstance(call.name, str) and call.name in tools and isinstance(call.arguments, dict):
        return call
    return None


def _object_call(text: str, start: int) -> _Parsed:
    call, stop = _DECODER.raw_decode(text, _after_spaces(text, start))
    name = call["name"]
    arguments = call.get("arguments", call.get("parameters", {}))
    if isinstance(arguments, str):
        arguments = _DECODER.decode(arguments)
    return _Parsed(name, arguments, stop)


def _named_call(text: str, start: int, body: Body) -> _Parsed | None:
    head = HEADS[body].match(text, start)
    if head is None:
        return None
    if body in (Body.NAMED_JSON, Body.ADDRESSED):
        return _Parsed(head[1], *_DECODER.raw_decode(text, head.end()))
    arguments, stop = as_json(text, head.end())
    return _Parsed(head[1], _DECODER.decode(arguments), stop)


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
