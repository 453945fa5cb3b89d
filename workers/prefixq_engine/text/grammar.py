"""What an answer may look like, written in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from prefixq_engine.errors import PromptError
from prefixq_engine.text.tool_calls import CLOSING, OPENING, CallFormat, alternatives, is_text

Schema = Mapping[str, Any]

LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
"""Free whitespace would let a model pad its answer until `max_tokens`."""
ANYTHING = "/(?s:.*)/"
ANNOTATIONS = {"type", "title", "description", "default", "examples", "enum", "const", "minLength", "maxLength"}


class Grammar:
    """Each method returns an expression, and `text` makes the whole of some."""

    def __init__(self) -> None:
        self._rules: list[str] = []

    def text(self, expressions: Iterable[str], *, optional_space: bool = False) -> str:
        """The answer fits one of the `expressions`."""
        space = '" "? ' if optional_space else ""
        return "\n".join([f"start: {space}({' | '.join(expressions)})", *self._rules])

    def choice(self, texts: Iterable[str]) -> str:
        return self._terminal(" | ".join(map(_literal, texts)))

    def regex(self, pattern: str) -> str:
        escaped = re.sub(r"\\.|[/\n]|\\", lambda found: _IN_REGEX.get(found[0], found[0]), pattern, flags=re.DOTALL)
        return self._terminal(f"/(?:{escaped})/")

    def json(self, schema: Schema) -> str:
        return self._rule(f"%json {json.dumps({**schema, 'x-guidance': LAYOUT})}")

    def calls(
        self, style: CallFormat, tools: Mapping[str, tuple[Schema, bool]], *, several: bool, optional: bool
    ) -> str:
        """Each tool has its parameters and whether they are strict. If calls are `optional`, text may come first."""
        body = self._json_call if style is CallFormat.JSON else self._xml_call
        call = self._rule(f"({' | '.join(body(name, *tool) for name, tool in tools.items())}) {_literal(CLOSING)}")
        more = f'("\\n" {_literal(OPENING)} {call})*' if several else ""
        if not optional:
            return f"{_literal(OPENING)} {call} {more}"
        anything = self._terminal(ANYTHING)
        return f"{anything} | {self._rule(f'{anything} {_literal(OPENING)}', '[lazy]')} {call} {more}"

    def _json_call(self, name: str, schema: Schema, strict: bool) -> str:
        opening = _literal(f'\n{{"name": {json.dumps(name)}, "arguments": ')
        return f'{opening} {self.json(_closed(schema))} "}}\\n"'

    def _xml_call(self, name: str, schema: Schema, strict: bool) -> str:
        properties, required = schema.get("properties", {}), schema.get("required", [])
        if not (isinstance(properties, dict) and isinstance(required, list)):
            raise PromptError(f"The parameters of {name!r} are not a JSON schema of an object.", "invalid_schema")
        parts = [_literal(f"\n<function={name}>\n")]
        for key, own in properties.items():
            values = [self._xml_value(each, schema, strict) for each in alternatives(own, schema)]
            opening = _literal(f"<parameter={key}>\n")
            parts.append(f"({opening} ({' | '.join(values)})){'' if key in required else '?'}")
        return self._rule(" ".join([*parts, _literal("</function>\n")]))

    def _xml_value(self, schema: Any, root: Schema, strict: bool) -> str:
        closing = _literal("\n</parameter>\n")
        if not is_text(schema):
            definitions = {key: root[key] for key in ("$defs", "definitions") if key in root}
            return f"{self.json(definitions | (schema if isinstance(schema, dict) else {}))} {closing}"
        if strict and (unknown := sorted(schema.keys() - ANNOTATIONS)):
            message = f"This model writes string parameters bare, and {unknown[0]!r} cannot be enforced on them."
            raise PromptError(f"{message} Remove it, or 'strict'.", "invalid_schema")
        if isinstance(values := [schema["const"]] if "const" in schema else schema.get("enum"), list):
            return f"{self.choice(_bare(values))} {closing}"
        least, most = (schema[key] if type(schema.get(key)) is int else "" for key in ("minLength", "maxLength"))
        return self._terminal(f"(/(?s:.{{{least or 0},{most}}})/ & ~/(?s:.*<\\/?parameter.*)/) {closing}")

    def _rule(self, expression: str, attributes: str = "") -> str:
        self._rules.append(f"rule{len(self._rules)}{attributes}: {expression}")
        return f"rule{len(self._rules) - 1}"

    def _terminal(self, expression: str) -> str:
        self._rules.append(f"TEXT{len(self._rules)}: {expression}")
        return f"TEXT{len(self._rules) - 1}"


_IN_REGEX = {"/": "\\/", "\n": "\\n", "\\\n": "\\n", "\\": "\\\\"}


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def _bare(values: Sequence[Any]) -> list[str]:
    return [value if isinstance(value, str) else json.dumps(value) for value in values]


def _closed(schema: Schema) -> Schema:
    """A function takes the parameters that it declares, unless it says otherwise."""
    composed = schema.keys() & {"$ref", "allOf", "anyOf", "oneOf"}
    return schema if composed else {"type": "object", "additionalProperties": False, **schema}
