"""What an answer may look like, written in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from prefixq_engine.errors import PromptError
from prefixq_engine.text.chat.tool_calls import CLOSING, OPENING, CallFormat
from prefixq_engine.text.grammars.parameters import NOTES, alternatives, is_text, standalone, whole
from prefixq_engine.text.grammars.schema_limits import check_depth, check_patterns, patterns

Schema = Mapping[str, Any]

LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
"""Free whitespace would let a model pad its answer until `max_tokens`."""
ANYTHING = "/(?s:.*)/"
OF_BARE_TEXT = {"type", "enum", "const", "minLength", "maxLength", *NOTES}
ACROSS_PARAMETERS = set(
    "$ref $dynamicRef allOf anyOf oneOf not if const enum minProperties maxProperties patternProperties propertyNames "
    "dependencies dependentRequired dependentSchemas".split()
)


class Grammar:
    """Each method returns an expression, and `text` makes the whole of some."""

    def __init__(self) -> None:
        self._rules: list[str] = []
        self._patterns: set[str] = set()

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
        check_depth(schema)
        self._patterns.update(patterns(schema))
        check_patterns(self._patterns)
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
        properties, required = _parameters(name, schema)
        parts = [_literal(f"\n<function={name}>\n")]
        for key, own in properties.items():
            values = [self._xml_value(each, schema, strict) for each in alternatives(own, schema)]
            opening = _literal(f"<parameter={key}>\n")
            parts.append(f"({opening} ({' | '.join(values)})){'' if key in required else '?'}")
        return self._rule(" ".join([*parts, _literal("</function>\n")]))

    def _xml_value(self, schema: Any, root: Schema, strict: bool) -> str:
        closing = _literal("\n</parameter>\n")
        if not is_text(schema):
            return f"{self.json(standalone(schema, root))} {closing}"
        if strict and (unknown := sorted(schema.keys() - OF_BARE_TEXT)):
            message = f"This model writes string parameters bare, and {unknown[0]!r} cannot be enforced on them."
            raise PromptError(f"{message} Remove it, or 'strict'.", "invalid_schema")
        if isinstance(values := [schema["const"]] if "const" in schema else schema.get("enum"), list):
            return f"{self.choice(_bare(values))} {closing}"
        least, most = (schema[key] if type(schema.get(key)) is int else None for key in ("minLength", "maxLength"))
        if not least and most is None:
            return self._terminal(f"({ANYTHING} & ~/(?s:.*<\\/?parameter.*)/) {closing}")
        return self._rule(f"/(?s:{_of_length(max(least or 0, 0), most)})/ {closing}", "[lazy]")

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


def _of_length(least: int, most: int | None) -> str:
    """Intersecting a counted repeat exhausts llguidance. So that the closing tag cannot begin among the `least`
    characters, these lack either line breaks or `<`."""
    if most is not None and most < least:
        raise PromptError("A parameter's 'maxLength' is below its 'minLength'.", "invalid_schema")
    start = f"(?:[^\\n]{{{least}}}|[^<]{{{least - 1}}}[^<\\n])" if least else ""
    return f"{start}.{{0,{'' if most is None else most - least}}}"


def _parameters(name: str, schema: Schema) -> tuple[dict[str, Any], list[Any]]:
    """The properties, and the names of the required ones."""
    own = whole(schema)
    properties, required, kind = own.get("properties", {}), own.get("required", []), own.get("type", "object")
    if not (isinstance(properties, dict) and isinstance(required, list) and "object" in str(kind)):
        raise PromptError(f"The parameters of {name!r} are not a JSON schema of an object.", "invalid_schema")
    unknown = sorted(own.keys() & ACROSS_PARAMETERS)
    unknown += [
        key
        for key in ("additionalProperties", "unevaluatedProperties")
        if own.get(key, False) is not False and not properties
    ]
    unknown += ["required" for key in required if not isinstance(key, str) or key not in properties]
    if unknown:
        message = (
            f"This model writes parameters one by one, and {unknown[0]!r} cannot be enforced on those of {name!r}."
        )
        raise PromptError(f"{message} List them all under 'properties'.", "invalid_schema")
    return properties, required


def _closed(schema: Schema) -> Schema:
    """A function takes the parameters that it declares, unless it says otherwise."""
    composed = schema.keys() & {"$ref", "allOf", "anyOf", "oneOf"}
    return schema if composed else {"type": "object", "additionalProperties": False, **schema}
