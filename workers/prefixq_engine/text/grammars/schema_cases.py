"""Takes a schema apart into cases, which hold no `$ref`, `allOf`, `anyOf` or `oneOf`. A value must fit one of them."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from prefixq_engine.text.grammars.generated_patterns import narrowed_decimal
from prefixq_engine.text.grammars.schema_keywords import (
    CONSTRAINTS,
    TYPES,
    Schema,
    allows_nothing,
    check_keywords,
    declared_types,
)
from prefixq_engine.text.grammars.schema_limits import MAX_DEPTH, Steps, too_deep
from prefixq_engine.text.grammars.schema_references import References

ALL_TYPES = frozenset(TYPES)
TYPE_NAMES = {type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string"}
VALUES_PER_STEP = 16


@dataclass(frozen=True, eq=False)
class Branch:
    """One of the branches of a `oneOf`, which are given by their cases."""

    index: int
    branches: Sequence[Sequence["Case"]]


@dataclass(frozen=True, eq=False)
class Case:
    """What a value must fit all at once."""

    parts: tuple[Schema, ...] = ()
    """Schemas of which only the `CONSTRAINTS` count. Properties are written in their order."""
    types: frozenset[str] = ALL_TYPES
    """Here `number` stands for the numbers that are no integers."""
    values: dict[str, Any] | None = None
    """The only values that `const` and `enum` allow, by their JSON text. None of them is an array or an object."""
    chosen: tuple[Branch, ...] = ()
    """The value must not fit any other branch of these."""

    def all(self, keyword: str) -> list[Any]:
        """The keyword's value in each part that has it."""
        return [part[keyword] for part in self.parts if keyword in part]

    def counts(self, noun: str) -> tuple[int, int | None]:
        """The least and the most `Length`, `Items` or `Properties`."""
        least = max(map(int, self.all(f"min{noun}")), default=0)
        most = min(map(int, self.all(f"max{noun}")), default=None)
        return least, most

    @cached_property
    def required(self) -> dict[str, None]:
        return dict.fromkeys(name for names in self.all("required") for name in names)

    @cached_property
    def names(self) -> dict[str, None]:
        """The properties that are declared or required, in order."""
        return dict.fromkeys(name for names in self.all("properties") for name in names) | self.required


ANYTHING = (Case(),)


class Cases:
    """Finds the cases of the schemas in one document, once for each. Raises PromptError for what is refused."""

    def __init__(self, root: Schema, steps: Steps) -> None:
        self._references = References(root)
        self._steps = steps
        self._depth = 0
        self._found: dict[int, tuple[Any, tuple[Case, ...]]] = {}
        """By a schema's `id`, its cases. The schema is kept too, so that no other gets that `id`."""
        self._joined: dict[tuple[Case, Case], Case] = {}

    def of_all(self, schemas: Iterable[Any]) -> tuple[Case, ...]:
        """The cases of a value that must fit all the schemas."""
        cases: tuple[Case, ...] = ANYTHING
        for schema in schemas:
            cases = self._product(cases, self._of(schema))
        return cases

    def _of(self, schema: Any) -> tuple[Case, ...]:
        self._steps.take(1)
        if schema is True:
            return ANYTHING
        if allows_nothing(schema):
            return ()
        if id(schema) not in self._found:
            check_keywords(schema)
            self._depth += 1
            if self._depth > MAX_DEPTH + 1:
                raise too_deep()
            self._found[id(schema)] = (schema, ())  # A schema that leads straight back to itself adds no case.
            self._found[id(schema)] = (schema, self._expand(schema))
            self._depth -= 1
        return self._found[id(schema)][1]

    def _expand(self, schema: Schema) -> tuple[Case, ...]:
        """Goes through the keywords in their order, which decides the order of properties."""
        own = (_own_case(schema),) if schema.keys() & CONSTRAINTS else ANYTHING
        factors: list[tuple[Case, ...]] = []
        for keyword, value in schema.items():
            if keyword == "properties":
                factors.append(own)
            elif keyword == "$ref":
                factors.append(self._of(self._references.target(schema)))
            elif keyword == "allOf":
                factors += map(self._of, value)
            elif keyword == "anyOf":
                branches = list(map(self._of, narrowed_decimal(value)))
                factors.append(self._union(branches))
            elif keyword == "oneOf":
                branches = list(map(self._of, value))
                factors.append(self._union(self._exclusive(branches)))
            elif keyword in ("const", "enum"):
                factors.append(self._listed(value if keyword == "enum" else [value]))
        if "properties" not in schema:
            factors.append(own)

        cases: tuple[Case, ...] = ANYTHING
        for factor in factors:
            cases = self._product(cases, factor)
        return cases

    def _listed(self, values: list[Any]) -> tuple[Case, ...]:
        scalars = {}
        branches = []
        for value in values:
            if isinstance(value, dict | list):
                branches.append(self._of(_schema_of(value)))
            else:
                is_whole = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
                scalar = int(value) if is_whole else value
                scalars[json.dumps(scalar)] = scalar
        if scalars:
            branches.append((Case(types=_types_of(scalars), values=scalars),))
        return self._union(branches)

    def _exclusive(self, branches: list[tuple[Case, ...]]) -> list[tuple[Case, ...]]:
        """Marks each case of a `oneOf` with its branch, unless the branches only list different values."""
        cases = [case for branch in branches for case in branch]
        self._steps.take(sum(1 + len(case.values or ()) // VALUES_PER_STEP for case in cases))
        listed = [text for case in cases for text in case.values or ()]
        if all(case.values for case in cases) and len(set(listed)) == len(listed):
            return branches
        return [
            tuple(replace(case, chosen=(*case.chosen, Branch(index, branches))) for case in branch)
            for index, branch in enumerate(branches)
        ]

    def _union(self, branches: list[tuple[Case, ...]]) -> tuple[Case, ...]:
        self._steps.take(sum(map(len, branches)))
        return tuple(dict.fromkeys(case for branch in branches for case in branch))

    def _product(self, firsts: tuple[Case, ...], seconds: tuple[Case, ...]) -> tuple[Case, ...]:
        if firsts is ANYTHING:
            return seconds
        if seconds is ANYTHING:
            return firsts
        self._steps.take(len(firsts) * len(seconds))
        joined = dict.fromkeys(self._join(first, second) for first in firsts for second in seconds)
        return tuple(case for case in joined if case.types)

    def _join(self, first: Case, second: Case) -> Case:
        """Gives the same object for the same pair, so that recursive schemas lead back to cases that are known."""
        if (first, second) in self._joined:
            return self._joined[first, second]
        types = first.types & second.types
        values = second.values if first.values is None else first.values
        if values is not None:
            self._steps.take(len(values) // VALUES_PER_STEP)
            also = values if second.values is None else second.values
            values = {text: value for text, value in values.items() if text in also and type_of(value) in types}
            types = _types_of(values)
        parts = {id(part): part for part in first.parts + second.parts}
        chosen = dict.fromkeys(first.chosen + second.chosen)
        self._steps.take(len(parts) + len(chosen))
        self._joined[first, second] = Case(tuple(parts.values()), types, values, tuple(chosen))
        return self._joined[first, second]


def with_values_merged(cases: Iterable[Case]) -> list[Case]:
    """The cases, with those that only list values made into one. llguidance can follow only so many at a time."""
    values: dict[str, Any] = {}
    others = []
    for case in cases:
        only_typed = all(part.keys() & CONSTRAINTS == {"type"} for part in case.parts)
        if case.values and only_typed and not case.chosen:
            values |= case.values
        else:
            others.append(case)
    return [Case(types=_types_of(values), values=values), *others] if values else others


def type_of(scalar: Any) -> str:
    return "integer" if isinstance(scalar, float) and scalar.is_integer() else TYPE_NAMES[type(scalar)]


def _types_of(values: dict[str, Any]) -> frozenset[str]:
    return frozenset(map(type_of, values.values()))


def _own_case(schema: Schema) -> Case:
    types = set(declared_types(schema))
    if "number" in types:
        types.add("integer")
    return Case((schema,), frozenset(types))


def _schema_of(value: dict[str, Any] | list[Any]) -> Schema:
    """A schema that only this array or object fits."""
    if isinstance(value, list):
        items = [{"const": item} for item in value]
        return {"type": "array", "prefixItems": items, "minItems": len(items), "maxItems": len(items)}
    properties = {name: {"const": item} for name, item in value.items()}
    return {"type": "object", "properties": properties, "required": list(value), "additionalProperties": False}
