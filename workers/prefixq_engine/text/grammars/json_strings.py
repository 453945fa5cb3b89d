"""JSON strings, which llguidance compiles from a schema that is written here."""

import json
import re
from collections.abc import Sequence
from typing import Any

from prefixq_engine.text.grammars.generated_patterns import ZOD_EMAIL, without_lookahead
from prefixq_engine.text.grammars.json_formats import COSTLY_FORMATS, FORMATS, LLGUIDANCE_FORMATS, PLAIN_FORMATS
from prefixq_engine.text.grammars.lark_rules import Rules
from prefixq_engine.text.grammars.schema_cases import Case
from prefixq_engine.text.grammars.schema_keywords import Schema, unenforceable
from prefixq_engine.text.grammars.schema_limits import MAX_DIGITS, Steps

ATOM = r"\\[pPxu]\{[^{}]*\}|\\x..|\\u....|\\.|\[\^?\]?(?:\[:\w+:\]|\\.|[^\]\\])*\]?|."
"""One character of a pattern, an escape or a class."""
REPEATED_ATOM = re.compile(rf"({ATOM})([*+]|\{{[0-9]{{1,9}},\}})?", re.DOTALL)
DIGIT = re.compile(r"\\d|[0-9]|\[(?:\\d|[0-9](?:-[0-9])?)+\]")
EXPONENT = re.compile(r"(?<!\\)(\[(?:eE|Ee)\]\[(?:\+-|-\+)\]\?)(?:\\d|\[0-9\])\+")
STEPS_PER_PROBE = 50
LONGEST_STRING = 1 << 30


class Strings:
    """Makes the rules of strings, and answers questions about patterns with llguidance's reading of them."""

    def __init__(self, rules: Rules, steps: Steps) -> None:
        self._rules = rules
        self._steps = steps
        self._empty: dict[str, bool] = {}

    def rule(self, case: Case, also_matching: Sequence[str] = ()) -> str:
        """The rule of the case's strings."""
        schema = self._schema(case, also_matching)
        if schema is None:
            return self._rules.impossible("no string has its 'minLength', 'maxLength', 'pattern' and 'format' at once")
        return self._rules.embedded(_block(schema))

    def allows(self, case: Case, text: str) -> bool:
        """Whether the text is one of the case's strings."""
        self._steps.take_text(text)
        key = json.dumps(text)
        if "string" not in case.types or (case.values is not None and key not in case.values):
            return False
        return self._schema(Case(case.parts, values={key: text}), ()) is not None

    def matches(self, pattern: str, text: str) -> bool:
        return not self._is_empty({"const": text, "pattern": pattern})

    def may_overlap(self, first: str, second: str) -> bool:
        return not self._is_empty({"pattern": first, "allOf": [{"pattern": second}]})

    def _schema(self, case: Case, also_matching: Sequence[str]) -> Schema | None:
        """The case's strings in the keywords that llguidance has, or None if there are none."""
        least, most = case.counts("Length")
        longest = LONGEST_STRING if most is None else min(most, LONGEST_STRING)
        if longest < least:
            return None
        schema: dict[str, Any] = {"minLength": least} if most is None else {"minLength": least, "maxLength": longest}
        given = [*case.all("pattern"), *also_matching]
        limits = len(given) + (least > 0 or most is not None) + (case.values is not None)
        patterns = [without_lookahead(pattern, is_alone=limits == 1) for pattern in given]
        if case.values is not None:
            texts = [value for value in case.values.values() if isinstance(value, str)]
            schema["enum"] = [text for text in texts if least <= len(text) <= longest]
            if not schema["enum"]:
                return None
        elif most is None:
            patterns = [with_bounded_digits(pattern, MAX_DIGITS + least) for pattern in patterns]

        formats = [name for name in dict.fromkeys(case.all("format")) if name not in PLAIN_FORMATS]
        if ZOD_EMAIL in given and "email" in formats:
            formats.remove("email")  # It adds nothing.
        if not patterns and not formats:
            return schema
        schema["allOf"] = [{"pattern": pattern} for pattern in patterns]
        for name in formats:
            schema = self._with_format(schema, name, has_pattern=bool(patterns), is_alone=limits == 0)
        return None if self._is_empty(schema) else schema

    def _with_format(self, schema: dict[str, Any], name: str, *, has_pattern: bool, is_alone: bool) -> dict[str, Any]:
        """Listed values are not held to our bounds, and neither they nor a pattern need a format to be known."""
        is_listed = "enum" in schema
        prefers_llguidance = is_listed or (name in COSTLY_FORMATS and not is_alone)
        if name in LLGUIDANCE_FORMATS and (prefers_llguidance or name not in FORMATS):
            parts = [*schema["allOf"], {"format": name}]
        elif name in FORMATS:
            parts = [*schema["allOf"], {"pattern": f"^(?:{FORMATS[name]})$"}]
        elif has_pattern or is_listed:
            return schema
        else:
            raise unenforceable("format", f"for {name[:100]!r}", "Remove it, or give a 'pattern' beside it")

        # A pattern overrules a format that it contradicts: zod's `time` has no zone, and the standard's must.
        return schema if has_pattern and self._is_empty({"allOf": parts}) else schema | {"allOf": parts}

    def _is_empty(self, schema: Schema) -> bool:
        """Whether no string fits. Any other fault is reported when the whole grammar is compiled."""
        from llguidance import LLMatcher  # A host that uses no patterns or formats may lack llguidance.

        block = _block(schema)
        self._steps.take_text(block)
        if block not in self._empty:
            self._steps.take(STEPS_PER_PROBE)
            error = LLMatcher.validate_grammar(LLMatcher.grammar_from_lark(f"start: {block}"))
            self._empty[block] = "schema: Unsatisfiable schema" in error.partition("\n")[0]
        return self._empty[block]


def with_bounded_digits(pattern: str, most: int) -> str:
    """The pattern with each endless repeat of a digit cut to `most`, and an exponent to two digits."""

    def bounded(found: re.Match[str]) -> str:
        atom, repeat = found.groups()
        if not repeat or not DIGIT.fullmatch(atom):
            return found[0]
        least = {"*": 0, "+": 1}.get(repeat)
        if least is not None:
            return f"{atom}{{{least},{most}}}"
        least = int(repeat[1:-2])
        return f"{atom}{{{least},{least + most}}}"

    return REPEATED_ATOM.sub(bounded, EXPONENT.sub(r"\1[0-9]{1,2}", pattern))


def _block(schema: Schema) -> str:
    return f"%json {json.dumps({'type': 'string', **schema, 'x-guidance': {'whitespace_flexible': False}})}"
