"""Compiles a JSON schema to a grammar whose answers all fit it, and end unless they hold free text or endless lists.

llguidance's own compiler is used for strings only. It has no way to bound a number's digits, or to close an object
that is put together from several schemas.
"""

import json
from collections import deque
from dataclasses import dataclass
from typing import Any

from prefixq_engine.errors import PromptError
from prefixq_engine.text.bounded_cache import BoundedCache
from prefixq_engine.text.grammars.json_arrays import Arrays
from prefixq_engine.text.grammars.json_numbers import NO_NUMBER, Range, number_rule
from prefixq_engine.text.grammars.json_objects import Objects
from prefixq_engine.text.grammars.json_strings import Strings
from prefixq_engine.text.grammars.lark_rules import Rules, literal
from prefixq_engine.text.grammars.one_of import OneOf
from prefixq_engine.text.grammars.schema_cases import VALUES_PER_STEP, Case, Cases, type_of, with_values_merged
from prefixq_engine.text.grammars.schema_keywords import TYPES, Schema
from prefixq_engine.text.grammars.schema_limits import SchemaSize, Steps, check_depth

CACHE_BYTES = 16 << 20
CONSTANTS = {"null": '"null"', "boolean": '"true" | "false"'}
NO_CASE = "its 'type', 'const' and 'enum' leave no value, or it is 'false', or a '$ref' leads only to itself"


@dataclass(frozen=True)
class JsonGrammar:
    lark: str
    size: SchemaSize
    steps: int


class JsonGrammars:
    """Keeps the latest compiled schemas and refusals, since thousands of a batch's lines carry the same schema."""

    def __init__(self) -> None:
        self._compiled = BoundedCache(_compile, _bytes, CACHE_BYTES)

    def of(self, schema_text: str) -> JsonGrammar:
        """Raises PromptError, which names the keyword, if the schema cannot be enforced."""
        compiled = self._compiled[schema_text]
        if isinstance(compiled, str):
            raise PromptError(compiled, "invalid_schema")
        return compiled


def _compile(schema_text: str) -> JsonGrammar | str:
    schema = json.loads(schema_text)
    steps = Steps()
    try:
        size = SchemaSize.of(schema)
        check_depth(schema)
        return JsonGrammar(_Compiler(schema, steps).text(), size, steps.taken)
    except PromptError as error:
        return str(error)


def _bytes(schema_text: str, compiled: JsonGrammar | str) -> int:
    return len(compiled if isinstance(compiled, str) else compiled.lark)


class _Compiler:
    """Makes one rule for each case. It works through a queue, so a deep schema needs no deep recursion."""

    def __init__(self, root: Schema, steps: Steps) -> None:
        self._root = root
        self._steps = steps
        self._rules = Rules(steps)
        self._cases = Cases(root, steps)
        self._strings = Strings(self._rules, steps)
        self._arrays = Arrays(self._rules, self._cases, self._strings, self._value_rule)
        self._objects = Objects(self._rules, self._cases, self._strings, steps, self._value_rule)
        self._one_of = OneOf(self._cases, self._strings, self._objects, steps)
        self._names: dict[tuple[Case, ...], str] = {}
        self._unwritten: deque[tuple[str, Case]] = deque()

    def text(self) -> str:
        start = self._value_rule([self._root])
        while self._unwritten:
            name, case = self._unwritten.popleft()
            self._rules.extend(name, [self._expression(case, kind) for kind in _types_to_write(case)])
        return self._rules.text(start)

    def _value_rule(self, schemas: list[Any]) -> str:
        """The name of the rule of a value that fits all the schemas."""
        return self._union(self._cases.of_all(schemas))

    def _union(self, cases: tuple[Case, ...]) -> str:
        if cases not in self._names:
            if not any(case.types for case in cases):
                self._names[cases] = self._rules.impossible(NO_CASE)
            elif len(cases) == 1:
                self._names[cases] = self._rules.add()
                self._unwritten.append((self._names[cases], cases[0]))
            else:
                self._steps.take(sum(len(case.values or ()) for case in cases) // VALUES_PER_STEP + len(cases))
                self._names[cases] = self._rules.add([self._union((case,)) for case in with_values_merged(cases)])
        return self._names[cases]

    def _expression(self, case: Case, kind: str) -> str:
        """For the case's values of one type."""
        self._steps.take(len(case.parts))
        if kind == "object":
            return self._objects.rule(case, self._one_of.keys(case))
        self._one_of.check(case, kind)
        if kind == "array":
            return self._arrays.rule(case)
        if kind == "string":
            return self._strings.rule(case)
        if case.values is not None:
            return self._listed(case, case.values, kind)
        if kind in CONSTANTS:
            return self._rules.terminal(CONSTANTS[kind])
        return number_rule(case, self._rules)

    def _listed(self, case: Case, values: dict[str, Any], kind: str) -> str:
        """Listed values are written as they are, however many digits they have."""
        self._steps.take(len(values))
        texts = [text for text, value in values.items() if type_of(value) == kind]
        if kind not in CONSTANTS:
            numbers = Range.of(case)
            texts = [text for text in texts if numbers.holds(values[text])]
        if not texts:
            return self._rules.impossible(NO_NUMBER)
        return self._rules.terminal(" | ".join(map(literal, texts)))


def _types_to_write(case: Case) -> list[str]:
    """A schema with `properties` means an object, also if it names no type."""
    if len(case.types) == len(TYPES) and case.all("properties") and not case.all("type"):
        return ["object"]
    return [kind for kind in TYPES if kind in case.types]
