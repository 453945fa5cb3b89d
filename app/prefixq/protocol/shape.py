"""The base of every body that users send, and examples for the bodies that they get."""

from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, TypeVar, Union, get_args, get_origin

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from prefixq.protocol.errors import invalid

MAX_FIELDS = 256


class Shape(BaseModel):
    """Nothing is ignored, and null means the default. Only 8.0 is coerced to an integer, and 0 and 1 to booleans.

    pydantic builds an error for each wrong entry. So give a list `max_length` and `fail_fast`, and a dict `at_most`.
    It also deep-copies a default of `[]` or `{}` each time, so shapes that each line needs use `default_factory`.
    """

    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False, frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _normalise(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        fields = {key: value for key, value in data.items() if value is not None}
        if len(fields) > MAX_FIELDS:
            raise ValueError(f"give at most {MAX_FIELDS} fields")
        kinds = _integers_and_booleans(cls)
        for name in kinds.keys() & fields.keys():
            value = fields[name]
            if type(value) is not kinds[name] and _is_exactly(value, kinds[name]):
                fields[name] = kinds[name](value)
        return fields


def _is_exactly(value: Any, kind: type) -> bool:
    """Return whether a value of another type is an integer or a boolean in all but its spelling."""
    return value in (0, 1) if kind is bool else type(value) is float and value.is_integer()


@cache
def _integers_and_booleans(shape: type[BaseModel]) -> dict[str, type]:
    """Return the type of each field that takes one of these two, and nothing else but null."""
    kinds: dict[str, type] = {}
    for name, field in shape.model_fields.items():
        kind = _bare_type(field.annotation)
        if kind in (int, bool):
            kinds[field.alias or name] = kind
    return kinds


def _bare_type(annotation: Any) -> Any:
    """Return `X` for `X | None` and `Annotated[X, ...]`."""
    arguments = get_args(annotation)
    is_optional = get_origin(annotation) in (Union, UnionType) and arguments[1:] == (NoneType,)
    if is_optional or get_origin(annotation) is Annotated:
        return _bare_type(arguments[0])
    return annotation


ShapeT = TypeVar("ShapeT", bound=Shape)


def validated(shape: type[ShapeT], data: Any) -> ShapeT:
    """Return `data` as that shape. Raises RequestError for the first thing that is wrong with it."""
    try:
        return shape.model_validate(data)
    except ValidationError as error:
        raise invalid(error) from None


def at_most(entries: int) -> BeforeValidator:
    """Bound a dict before its entries are checked. `max_length` does so only afterwards."""

    def check(value: Any) -> Any:
        if isinstance(value, dict) and len(value) > entries:
            raise ValueError(f"give at most {entries:,} entries")
        return value

    return BeforeValidator(check)


def example(value: Any, description: str | None = None) -> Any:
    """Declare a required field that the OpenAPI page shows with this value."""
    return Field(examples=[value], description=description)
