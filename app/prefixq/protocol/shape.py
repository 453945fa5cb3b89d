"""The base of every body that users send, and examples for the bodies that they get."""

from typing import Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from prefixq.protocol.errors import invalid

MAX_FIELDS = 256


class Shape(BaseModel):
    """Nothing is coerced or ignored, and null means the default.

    pydantic builds an error for each wrong entry. So give a list `max_length` and `fail_fast`, and a dict `at_most`.
    """

    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False, frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        fields = {key: value for key, value in data.items() if value is not None}
        if len(fields) > MAX_FIELDS:
            raise ValueError(f"give at most {MAX_FIELDS} fields")
        return fields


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
