"""A tool's schema taken apart, since XML writes each parameter by itself, and strings without quotes."""

from collections.abc import Mapping
from typing import Any

from prefixq_engine.text.grammars.schema_limits import DEFINITIONS, pointed_at, references

ANNOTATIONS = {"title", "description", "default", "examples", "$comment", "$schema", "$id", *DEFINITIONS}
"""Keywords that ask nothing of a value."""
MOST_STEPS = 256
"""For resolving one schema. What is left unresolved then is written as JSON, or refused."""
MOST_BRANCHES = 16
"""A longer `anyOf`, `oneOf` or list of types is not taken apart."""


def text_parameters(schema: Mapping[str, Any]) -> dict[str, bool]:
    """The parameters that can be strings, and whether each can be null too. Only the schema tells "1" from 1."""
    properties = flattened(schema).get("properties")
    if not isinstance(properties, dict):
        return {}
    nullable = {}
    for name, parameter in properties.items():
        options = alternatives(parameter, schema)
        if any(map(is_text, options)):
            nullable[name] = any(map(_is_null, options))
    return nullable


def flattened(schema: Mapping[str, Any]) -> dict[str, Any]:
    """The schema with its own `$ref` and `allOf` merged into it, where that can be done."""
    return dict(_Resolver(schema).flatten(schema))


def alternatives(schema: Any, root: Mapping[str, Any]) -> list[Any]:
    """The schemas of which a value must fit one, with references into `root` followed."""
    return _Resolver(root).alternatives(schema)


def listed_values(schema: Mapping[str, Any]) -> list[Any] | None:
    """The values that `const` or `enum` allows, or None if the schema lists none."""
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else None


def is_text(schema: Any) -> bool:
    """Whether one of the `alternatives` is known to allow strings."""
    if not isinstance(schema, dict) or schema.keys() & {"$ref", "allOf"}:
        return False
    if schema.get("type") == "string":
        return True
    return any(isinstance(value, str) for value in listed_values(schema) or [])


def standalone(schema: Any, root: Mapping[str, Any]) -> dict[str, Any]:
    """A part of `root` as a document of its own, whose references lead where they did."""
    if not isinstance(schema, dict):
        return {"allOf": [schema]}
    if not any(references(schema)):
        return schema
    embedded = _without(root, "$id", "$schema")
    return {**_redirected(schema), "$defs": {"parameters": _redirected(embedded)}}


class _Resolver:
    """Follows references into one root. It gives up after `MOST_STEPS`, since they may form a cycle."""

    def __init__(self, root: Mapping[str, Any]) -> None:
        self._root = root
        self._steps = 0

    def flatten(self, schema: Any) -> Any:
        """The schema with its `$ref` and `allOf` merged into it, or as it is if they cannot be."""
        self._steps += 1
        if not isinstance(schema, dict) or self._steps > MOST_STEPS:
            return schema
        parts = schema.get("allOf", [])
        if not isinstance(parts, list):
            return schema
        if "$ref" in schema:
            parts = [pointed_at(str(schema["$ref"]), self._root), *parts]
        merged = _without(schema, "$ref", "allOf")
        for part in parts:
            both = _intersection(merged, self.flatten(part))
            if both is None:
                return schema
            merged = both
        return merged

    def alternatives(self, schema: Any) -> list[Any]:
        schema = self.flatten(schema)
        if not isinstance(schema, dict) or self._steps > MOST_STEPS:
            return [schema]
        keyword = "anyOf" if "anyOf" in schema else "oneOf"
        if _is_short_list(schema.get(keyword)):
            options = []
            for branch in schema[keyword]:
                options += self.alternatives(branch)
            common = _without(schema, keyword, *ANNOTATIONS)
            if not common:
                return options
            return [_intersection(common, option) or _all_of(common, option) for option in options]
        if _is_short_list(schema.get("type")) and "enum" not in schema:
            return [schema | {"type": kind} for kind in schema["type"]]
        return [schema]


def _is_short_list(value: Any) -> bool:
    return isinstance(value, list) and 0 < len(value) <= MOST_BRANCHES


def _intersection(first: dict[str, Any], second: Any) -> dict[str, Any] | None:
    """One schema that asks for all that the two ask for, or None if their keywords clash."""
    if not isinstance(second, dict):
        return None
    if not all(isinstance(schema.get("properties", {}), dict) for schema in (first, second)):
        return None
    if _restricts_properties_of(first, second) or _restricts_properties_of(second, first):
        return None
    merged = second | first
    for keyword in (first.keys() & second.keys()) - ANNOTATIONS:
        a = first[keyword]
        b = second[keyword]
        if keyword == "properties":
            in_both = {name: _all_of(a[name], b[name]) for name in a if name in b}
            merged[keyword] = b | a | in_both
        elif keyword == "required" and isinstance(a, list) and isinstance(b, list):
            merged[keyword] = a + [name for name in b if name not in a]
        elif keyword == "minLength" and type(a) is int and type(b) is int:
            merged[keyword] = max(a, b)
        elif keyword == "maxLength" and type(a) is int and type(b) is int:
            merged[keyword] = min(a, b)
        elif a != b:
            return None
    return merged


def _all_of(*schemas: Any) -> dict[str, Any]:
    """One flat `allOf` without repeats. Each turn through a cycle of references would nest it one level deeper."""
    parts: list[Any] = []
    for schema in schemas:
        is_all_of = isinstance(schema, dict) and schema.keys() == {"allOf"} and isinstance(schema["allOf"], list)
        parts += schema["allOf"] if is_all_of else [schema]
    return {"allOf": list({id(part): part for part in parts}.values())}


def _restricts_properties_of(schema: dict[str, Any], other: dict[str, Any]) -> bool:
    """Whether the schema's `additionalProperties` applies to a property that only the other declares."""
    undeclared = other.get("properties", {}).keys() - schema.get("properties", {})
    return bool(undeclared) and schema.get("additionalProperties", True) is not True


def _redirected(value: Any, *, keys_are_names: bool = False) -> Any:
    """A copy whose local references lead into `#/$defs/parameters`.

    Under `properties` and the like, the keys are the user's names, which may look like keywords.
    """
    if isinstance(value, list):
        return list(map(_redirected, value))
    if not isinstance(value, dict):
        return value
    if keys_are_names:
        return {name: _redirected(each) for name, each in value.items()}
    copy = dict(value)
    for keyword, each in value.items():
        if keyword not in ("const", "enum"):  # These hold data, not schemas.
            copy[keyword] = _redirected(each, keys_are_names=keyword in ("properties", *DEFINITIONS))
    reference = value.get("$ref")
    if isinstance(reference, str) and reference.split("/")[0] == "#":
        copy["$ref"] = f"#/$defs/parameters{reference[1:]}"
    return copy


def _without(schema: Mapping[str, Any], *keywords: str) -> dict[str, Any]:
    return {keyword: value for keyword, value in schema.items() if keyword not in keywords}


def _is_null(schema: Any) -> bool:
    if not isinstance(schema, dict):
        return False
    values = schema.get("enum")
    return schema.get("type") == "null" or (isinstance(values, list) and None in values)
