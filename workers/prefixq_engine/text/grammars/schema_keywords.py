"""The keywords of JSON Schema that are enforced, and those that are refused. All others ask nothing of a value."""

import math
from collections.abc import Mapping
from typing import Any

from prefixq_engine.errors import PromptError

Schema = Mapping[str, Any]

TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
NUMBER = (int, float)
SUBSCHEMA = (dict, bool)
KEYWORDS: dict[str, dict[str, tuple[type, ...]]] = {
    "number": {
        "minimum": NUMBER,
        "maximum": NUMBER,
        "exclusiveMinimum": (*NUMBER, bool),
        "exclusiveMaximum": (*NUMBER, bool),
        "multipleOf": NUMBER,
    },
    "string": {"minLength": NUMBER, "maxLength": NUMBER, "pattern": (str,), "format": (str,)},
    "array": {
        "minItems": NUMBER,
        "maxItems": NUMBER,
        "prefixItems": (list,),
        "items": (*SUBSCHEMA, list),
        "additionalItems": SUBSCHEMA,
        "uniqueItems": (bool,),
    },
    "object": {
        "minProperties": NUMBER,
        "maxProperties": NUMBER,
        "required": (list,),
        "properties": (dict,),
        "patternProperties": (dict,),
        "additionalProperties": SUBSCHEMA,
        "propertyNames": SUBSCHEMA,
    },
}
"""For each type of value, the keywords that apply to it, with the types that they may have themselves."""
KEYWORDS["integer"] = KEYWORDS["number"]
COMBINATIONS = {"allOf": (list,), "anyOf": (list,), "oneOf": (list,), "enum": (list,), "$ref": (str,)}
NUMBER_KEYWORDS = set(KEYWORDS["number"])
COUNTS = {"minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"}
CONSTRAINTS = {"type", "discriminator"}.union(*KEYWORDS.values())
"""The keywords that a schema applies by itself."""
REFUSED = set(
    "if contains dependencies dependentRequired dependentSchemas unevaluatedItems unevaluatedProperties "
    "$dynamicRef $recursiveRef".split()
)
LARGEST_BOUND = 10**309


def unenforceable(keyword: str, when: str = "", fix: str = "Remove it") -> PromptError:
    circumstance = f" {when}" if when else ""
    return PromptError(f"The keyword {keyword!r} cannot be enforced{circumstance}. {fix}.", "invalid_schema")


def allows_nothing(schema: Any) -> bool:
    """Whether the schema is `false`, or `{"not": {}}`, which is how zod writes that."""
    return schema is False or (isinstance(schema, dict) and (schema.get("not") == {} or schema.get("not") is True))


def check_keywords(schema: Any) -> None:
    """Raises PromptError if one of the schema's own keywords is malformed, or can never be enforced."""
    if not isinstance(schema, dict):
        raise PromptError(f"A schema must be an object or a boolean, and {schema!r:.100} is not.", "invalid_schema")
    expected: dict[str, tuple[type, ...]] = dict(COMBINATIONS)
    for name in declared_types(schema):
        if name not in TYPES:
            raise _malformed("type", name)
        expected |= KEYWORDS.get(name, {})
    for keyword, value in schema.items():
        if keyword in REFUSED or (keyword == "not" and value is not False):
            raise unenforceable(keyword)
        if keyword in expected and not (type(value) in expected[keyword] and _is_in_range(keyword, value)):
            raise _malformed(keyword, value)


def declared_types(schema: Schema) -> list[Any]:
    declared = schema.get("type", list(TYPES))
    return declared if isinstance(declared, list) else [declared]


def _malformed(keyword: str, value: Any) -> PromptError:
    return PromptError(f"The keyword {keyword!r} cannot be {value!r:.100}. Correct it.", "invalid_schema")


def _is_in_range(keyword: str, value: Any) -> bool:
    if keyword in COUNTS:
        return bool(0 <= value < math.inf and value == int(value))
    if keyword == "multipleOf":
        return bool(0 < value < LARGEST_BOUND)
    if keyword in NUMBER_KEYWORDS:
        return bool(abs(value) < LARGEST_BOUND)
    if keyword == "required":
        return all(isinstance(name, str) for name in value)
    return True
