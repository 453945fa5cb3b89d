"""The base of every body that users send, and examples for the bodies that they get."""

from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from prefixq.protocol.errors import invalid


class Shape(BaseModel):
    """Nothing is coerced or ignored, and null means the default."""

    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False, frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {key: value for key, value in data.items() if value is not None}


ShapeT = TypeVar("ShapeT", bound=Shape)


def validated(shape: type[ShapeT], data: Any) -> ShapeT:
    """Return `data` as that shape. Raises RequestError for the first thing that is wrong with it."""
    try:
        return shape.model_validate(data)
    except ValidationError as error:
        raise invalid(error) from None


def example(value: Any, description: str | None = None) -> Any:
    """Declare a required field that the OpenAPI page shows with this value."""
    return Field(examples=[value], description=description)
