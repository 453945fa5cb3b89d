"""A tool's schema taken apart, since XML writes each parameter by itself, and strings without quotes."""

from collections.abc import Mapping
from typing import Any

from prefixq_engine.text.grammars.schema_limits import DEFINITIONS, pointed_at, references

NOTES = {"title", "description", "default", "examples", "$comment", "$schema", "$id", *DEFINITIONS}
MOST_STEPS = 256
"""For one schema. What is left unresolved then is written as JSON, or refused."""


def text_parameters(schema: Mapping[str, Any]) -> dict[str, bool]:
    """The parameters that can be strings, and whether each can be null too. Only the schema tells "1" from 1."""
    properties = whole(schema).get("properties")
    kinds = (
        {name: alternatives(own, schema) for name, own in properties.items()} if isinstance(properties, dict) else {}
    )
    return {name: any(map(_is_null, own)) for name, own in kinds.items() if any(map(is_text, own))}


def whole(schema: Mapping[str, Any]) -> dict[str, Any]:
    """With its own `$ref` and `allOf` merged into it, where that can be done."""
    return dict(_Resolver(schema).flat(schema))


def alternatives(schema: Any, root: Mapping[str, Any]) -> list[Any]:
    """The schemas of which a value must fit one, with local references followed."""
    return _Resolver(root).alternatives(schema)


def is_text(schema: Any) -> bool:
    if not isinstance(schema, dict) or schema.keys() & {"$ref", "allOf"}:
        return False
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return schema.get("type") == "string" or (isinstance(values, list) and any(isinstance(v, str) for v in values))


def standalone(schema: Any, root: Mapping[str, Any]) -> dict[str, Any]:
    """A part of `root` as a document of its own, whose references lead where they did."""
    if not isinstance(schema, dict):
        return {}
    if not any(references(schema)):
        return schema
    kept = {key: value for key, value in root.items() if key not in ("$id", "$schema")}
    return {**_moved(schema), "$defs": {"parameters": _moved(kept)}}


class _Resolver:
    def __init__(self, root: Mapping[str, Any]) -> None:
        self._root, self._steps = root, 0

    def flat(self, schema: Any) -> Any:
        self._steps += 1
        if not isinstance(schema, dict) or self._steps > MOST_STEPS or not isinstance(schema.get("allOf", []), list):
            return schema
        referred = [pointed_at(str(schema["$ref"]), self._root)] if "$ref" in schema else []
        merged = _without(schema, "$ref", "allOf")
        for part in [*referred, *schema.get("allOf", [])]:
            if (both := _both(merged, self.flat(part))) is None:
                return schema
            merged = both
        return merged

    def alternatives(self, schema: Any) -> list[Any]:
        schema = self.flat(schema)
        if not isinstance(schema, dict) or self._steps > MOST_STEPS:
            return [schema]
        key = "anyOf" if "anyOf" in schema else "oneOf"
        if isinstance(branches := schema.get(key), list) and 0 < len(branches) <= 16:
            found = [each for branch in branches for each in self.alternatives(branch)]
            if not (beside := _without(schema, key, *NOTES)):
                return found
            return [_both(beside, each) or {"allOf": [beside, each]} for each in found]
        if isinstance(schema.get("type"), list) and 0 < len(schema["type"]) <= 16 and "enum" not in schema:
            return [schema | {"type": kind} for kind in schema["type"]]
        return [schema]


def _both(one: dict[str, Any], other: Any) -> dict[str, Any] | None:
    """One schema that asks for all that the two ask for, or None if their keywords clash."""
    if not isinstance(other, dict):
        return None
    merged, own, theirs = other | one, one.get("properties", {}), other.get("properties", {})
    if not (isinstance(own, dict) and isinstance(theirs, dict)):
        return None
    for schema, added in ((one, theirs.keys() - own), (other, own.keys() - theirs)):
        if added and schema.get("additionalProperties", True) is not True:
            return None
    for key in (one.keys() & other.keys()) - NOTES:
        pair = [one[key], other[key]]
        if key == "properties":
            merged[key] = theirs | own | {name: {"allOf": [own[name], theirs[name]]} for name in own if name in theirs}
        elif key == "required" and all(isinstance(each, list) for each in pair):
            merged[key] = pair[0] + [name for name in pair[1] if name not in pair[0]]
        elif key in ("minLength", "maxLength") and all(type(each) is int for each in pair):
            merged[key] = max(pair) if key == "minLength" else min(pair)
        elif pair[0] != pair[1]:
            return None
    return merged


def _moved(value: Any, *, names: bool = False) -> Any:
    """With `names`, the keys are the user's and not keywords."""
    if isinstance(value, list):
        return list(map(_moved, value))
    if not isinstance(value, dict):
        return value
    if names:
        return {name: _moved(each) for name, each in value.items()}
    moved = {
        key: each if key in ("const", "enum") else _moved(each, names=key in ("properties", *DEFINITIONS))
        for key, each in value.items()
    }
    if isinstance(reference := value.get("$ref"), str) and reference.split("/")[0] == "#":
        moved["$ref"] = f"#/$defs/parameters{reference[1:]}"
    return moved


def _without(schema: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in schema.items() if key not in keys}


def _is_null(schema: Any) -> bool:
    values = schema.get("enum") if isinstance(schema, dict) else None
    return isinstance(schema, dict) and (schema.get("type") == "null" or (isinstance(values, list) and None in values))
