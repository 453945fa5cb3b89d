"""What an answer may look like, written in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from prefixq_engine.errors import PromptError
from prefixq_engine.text.call_formats import GEMMA_QUOTE, NAME, SYNTAXES, Body, CallFormat, Syntax
from prefixq_engine.text.grammars.json_formats import FORMATS
from prefixq_engine.text.grammars.json_grammar import JsonGrammars
from prefixq_engine.text.grammars.lark_rules import literal, regex_literal
from prefixq_engine.text.grammars.parameters import (
    ANNOTATIONS,
    alternatives,
    flattened,
    is_text,
    listed_values,
    standalone,
)
from prefixq_engine.text.grammars.schema_keywords import Schema, allows_nothing
from prefixq_engine.text.grammars.schema_limits import SchemaSize, Steps, check_characters

ANYTHING = "/(?s:.*)/"
WITHOUT_PARAMETER_TAGS = f"({ANYTHING} & ~/(?s:.*<\\/?parameter.*)/)"
WITHOUT_GEMMA_QUOTE = f'({ANYTHING} & ~/(?s:.*<\\|"\\|>.*)/)'
NOT_AN_OBJECT = "/(?s:\\s*[^\\s{].*)/"
BARE_TEXT_KEYWORDS = {"type", "enum", "const", "minLength", "maxLength", *ANNOTATIONS}
"""What can be enforced on a string that is written without quotes or escapes."""
KEYWORD = re.compile(r"[\w$@.-]+(?: [\w$@.-]+)*")
"""What can be the name of a parameter without quotes."""
CROSS_PARAMETER_KEYWORDS = set(
    "$ref $dynamicRef allOf anyOf oneOf not if const enum minProperties maxProperties patternProperties propertyNames "
    "dependencies dependentRequired dependentSchemas".split()
)
"""These relate parameters to each other, so they cannot be enforced on one parameter at a time."""


class Grammar:
    """Collects the rules of one grammar.

    `choice`, `regex`, `json`, `arguments` and `calls` each return a Lark expression, and `text` joins those.
    They raise PromptError for a schema that cannot be enforced, and once the grammar is too large.
    """

    def __init__(self, json_grammars: JsonGrammars | None = None) -> None:
        """Grammars that share their `json_grammars` compile each schema once."""
        self._json_grammars = json_grammars or JsonGrammars()
        self._rules: list[str] = []
        self._characters = 0
        self._size = SchemaSize()
        self._steps = Steps()

    def text(self, expressions: Iterable[str], *, optional_space: bool = False) -> str:
        """The grammar of answers that fit one of the `expressions`."""
        space = '" "? ' if optional_space else ""
        return "\n".join([f"start: {space}{_one_of(expressions)}", *self._rules])

    def choice(self, texts: Iterable[str]) -> str:
        return self._terminal(" | ".join(map(literal, texts)))

    def regex(self, pattern: str) -> str:
        return self._terminal(regex_literal(pattern))

    def json(self, schema: Schema) -> str:
        text = json.dumps(schema)
        self._count(text)
        compiled = self._json_grammars.of(text)
        self._size += compiled.size
        self._steps.take(compiled.steps)
        name = f"rule{len(self._rules)}"
        self._rules.append(f"{name}: %lark {{\n{compiled.lark}\n}}")
        return name

    def arguments(self, schema: Schema) -> str:
        """A tool's arguments, as one JSON object."""
        return self.json(_closed(schema))

    def calls(
        self, style: CallFormat, tools: Mapping[str, tuple[Schema, bool]], *, several: bool, optional: bool
    ) -> str:
        """One tool call, or `several`. If calls are `optional`, text may come before them or instead of them.

        `tools` gives, for each name, the schema of its parameters and whether that is strict.
        """
        syntax = SYNTAXES[style]
        call = self._rule(_one_of(self._call(syntax, name, *tool) for name, tool in tools.items()))
        if not syntax.opening:
            return f"{self._terminal(NOT_AN_OBJECT)} | {call}" if optional else call
        if syntax.listed:
            more = f'(", " {call})*' if several else ""
            calls = f'"[" {call} {more} "]" {_optional_literal(syntax.closing)}'
        else:
            closed = f"{call} {_optional_literal(syntax.closing)}"
            more = f"({_optional_literal(syntax.between)} {literal(syntax.opening)} {closed})*" if several else ""
            calls = f"{closed} {more}"
        opening = literal(syntax.opening)
        if not optional:
            return f"{opening} {calls}"
        anything = self._terminal(ANYTHING)
        up_to_opening = self._rule(f"{anything} {opening}", "[lazy]")
        return f"{anything} | {up_to_opening} {calls}"

    def _call(self, syntax: Syntax, name: str, schema: Schema, strict: bool) -> str:
        spelt_name = json.dumps(name)[1:-1] if syntax.body is Body.OBJECT else name
        if syntax.body is Body.XML:
            arguments = self._xml_arguments(name, schema, strict)
        elif syntax.body in (Body.GEMMA, Body.PYTHON):
            arguments = self._keyword_arguments(syntax.body, name, schema)
        else:
            arguments = self.arguments(schema)
        return f"{literal(syntax.head.replace(NAME, spelt_name))} {arguments} {_optional_literal(syntax.tail)}"

    def _keyword_arguments(self, body: Body, name: str, schema: Schema) -> str:
        """The parameters in the order in which the template shows them, with commas between those that are there."""
        properties, required = _parameters(name, schema)
        is_gemma = body is Body.GEMMA
        keys = sorted(properties, key=str.lower) if is_gemma else list(properties)
        comma = literal("," if is_gemma else ", ")
        as_first = ""  # The parameters from one key on, if none came before it.
        as_later = ""
        for key in reversed(keys):
            options = [each for each in alternatives(properties[key], schema) if not allows_nothing(each)]
            if not options and key not in required:
                continue
            if not KEYWORD.fullmatch(key):
                message = f"This model writes the names of parameters bare, and cannot write {key!r} of {name!r}."
                raise PromptError(f"{message} Rename it.", "invalid_schema")
            if is_gemma and any(map(is_text, options)) and all(map(_is_plain, options)):
                value = _one_of(self._gemma_value(each, schema) for each in options)
            else:
                value = self.json(standalone(properties[key], schema))
            pair = self._rule(f"{literal(key + (':' if is_gemma else '='))} {value}")
            if key in required:
                as_first = self._rule(f"{pair} {as_later}")
                as_later = self._rule(f"{comma} {pair} {as_later}")
            else:
                as_first = self._rule(f"{pair} {as_later} | {as_first}" if as_first else f"({pair} {as_later})?")
                as_later = self._rule(f"({comma} {pair})? {as_later}")
        return as_first

    def _gemma_value(self, schema: Schema, root: Schema) -> str:
        """Strings stand between Gemma's own quotes, without escapes. All else is written as JSON."""
        if not is_text(schema):
            return self.json(standalone(schema, root))
        values = listed_values(schema)
        if values is not None:
            return self.choice(GEMMA_QUOTE + value + GEMMA_QUOTE for value in values)
        quote = literal(GEMMA_QUOTE)
        return self._terminal(f"{quote} {WITHOUT_GEMMA_QUOTE} {quote}")

    def _xml_arguments(self, name: str, schema: Schema, strict: bool) -> str:
        properties, required = _parameters(name, schema)
        parts = []
        for key, parameter in properties.items():
            options = [each for each in alternatives(parameter, schema) if not allows_nothing(each)]
            if not options and key not in required:
                continue
            if not any(map(is_text, options)):
                options = [parameter]  # As a whole, so that a `oneOf` stays one.
            values = [self._xml_value(each, schema, strict) for each in options]
            opening = literal(f"<parameter={key}>\n")
            quantifier = "" if key in required else "?"
            parts.append(f"({opening} {_one_of(values)}){quantifier}")
        return " ".join(parts)

    def _xml_value(self, schema: Any, root: Schema, strict: bool) -> str:
        """A parameter's value and its closing tag. Strings are written bare, and all else as JSON."""
        closing = literal("\n</parameter>\n")
        if not is_text(schema):
            return f"{self.json(standalone(schema, root))} {closing}"
        pattern = FORMATS.get(str(schema.get("format")))
        if pattern and schema.keys() - ANNOTATIONS == {"type", "format"}:
            return f"{self.regex(pattern)} {closing}"
        unsupported = sorted(schema.keys() - BARE_TEXT_KEYWORDS)
        if strict and unsupported:
            message = f"This model writes string parameters bare, and {unsupported[0]!r} cannot be enforced on them."
            raise PromptError(f"{message} Remove it, or 'strict'.", "invalid_schema")
        values = listed_values(schema)
        if values is not None:
            return f"{self.choice(map(_bare, values))} {closing}"
        least = _integer(schema, "minLength") or 0
        most = _integer(schema, "maxLength")
        if least == 0 and most is None:
            return self._terminal(f"{WITHOUT_PARAMETER_TAGS} {closing}")
        return self._rule(f"/(?s:{_of_length(max(least, 0), most)})/ {closing}", "[lazy]")

    def _rule(self, expression: str, attributes: str = "") -> str:
        """Adds a rule, and returns its name."""
        name = f"rule{len(self._rules)}"
        self._add(f"{name}{attributes}", expression)
        return name

    def _terminal(self, expression: str) -> str:
        """Adds a terminal, and returns its name."""
        name = f"TEXT{len(self._rules)}"
        self._add(name, expression)
        return name

    def _add(self, head: str, expression: str) -> None:
        self._count(expression)
        self._rules.append(f"{head}: {expression}")

    def _count(self, text: str) -> None:
        self._characters += len(text)
        check_characters(self._characters)


def _one_of(expressions: Iterable[str]) -> str:
    return f"({' | '.join(expressions)})"


def _optional_literal(text: str) -> str:
    return literal(text) if text else ""


def _is_plain(schema: Any) -> bool:
    """Whether a schema is of no string, of any string, or of a list of strings that Gemma's quotes can enclose."""
    if not is_text(schema):
        return isinstance(schema, dict)
    values = listed_values(schema)
    if values is not None and not all(isinstance(value, str) and GEMMA_QUOTE not in value for value in values):
        return False
    return values != [] and schema.keys() - ANNOTATIONS in ({"type"}, {"enum"}, {"type", "enum"}, {"type", "const"})


def _bare(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _integer(schema: Schema, keyword: str) -> int | None:
    value = schema.get(keyword)
    return value if type(value) is int else None  # Not `isinstance`, which takes booleans too.


def _of_length(least: int, most: int | None) -> str:
    """A regex for `least` to `most` characters.

    The closing tag must not begin among the first `least`, so these lack either line breaks or `<`. To exclude the tag
    itself would take an intersection with a counted repeat, which exhausts llguidance.
    """
    if most is not None and most < least:
        raise PromptError("A parameter's 'maxLength' is below its 'minLength'.", "invalid_schema")
    start = f"(?:[^\\n]{{{least}}}|[^<]{{{least - 1}}}[^<\\n])" if least else ""
    most_further = "" if most is None else most - least
    return f"{start}.{{0,{most_further}}}"


def _parameters(name: str, schema: Schema) -> tuple[dict[str, Any], list[Any]]:
    """A tool's properties, and the names of the required ones. Raises PromptError if they cannot stand one by one."""
    flat = flattened(schema)
    properties = flat.get("properties", {})
    required = flat.get("required", [])
    is_object = "object" in str(flat.get("type", "object"))
    if not (is_object and isinstance(properties, dict) and isinstance(required, list)):
        raise PromptError(f"The parameters of {name!r} are not a JSON schema of an object.", "invalid_schema")

    unsupported = sorted(flat.keys() & CROSS_PARAMETER_KEYWORDS)
    for keyword in ("additionalProperties", "unevaluatedProperties"):
        if not properties and flat.get(keyword, False) is not False:
            unsupported.append(keyword)
    if not all(isinstance(key, str) and key in properties for key in required):
        unsupported.append("required")
    if unsupported:
        raise PromptError(
            f"This model writes parameters one by one, and {unsupported[0]!r} cannot be enforced on those of {name!r}. "
            "List them all under 'properties'.",
            "invalid_schema",
        )
    return properties, required


def _closed(schema: Schema) -> Schema:
    """A tool that declares no parameters has none, unless its schema opens the object or is composed of others."""
    if schema.keys() & {"$ref", "allOf", "anyOf", "oneOf"}:
        return schema
    return {"type": "object", "properties": {}, **schema}
