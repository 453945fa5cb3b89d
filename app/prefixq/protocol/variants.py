"""Fields that take one of several shapes.

For a union, pydantic reports one error for each member. These pick the member first, so an error names one path.
"""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field, TypeAdapter, ValidatorFunctionWrapHandler, WrapValidator

from prefixq.protocol.errors import quoted
from prefixq.protocol.shape import Shape


def by_type(shapes: Mapping[str, type[Shape]], advice: str, default: str | None = None) -> WrapValidator:
    """Pick an object's shape by its `type`, or by `default` if it has none. `advice` follows any other type's name."""

    def check(value: Any, _union: ValidatorFunctionWrapHandler) -> Shape:
        if not isinstance(value, dict):
            raise ValueError("give an object")
        name = value.get("type") or default
        if name is None:
            raise ValueError("give its 'type'")
        if not isinstance(name, str) or name not in shapes:
            raise ValueError(f"the type {quoted(name)} is not supported; {advice}")
        return shapes[name].model_validate(value)

    return WrapValidator(check)


def string_or_list(entry: Any, *, min_length: int = 0, max_length: int) -> WrapValidator:
    """Take a string as it is, and check a list's entries against the type `entry`."""
    bounds = Field(min_length=min_length, max_length=max_length, fail_fast=True)
    entries: TypeAdapter[list[Any]] = TypeAdapter(Annotated[list[entry], bounds])

    def check(value: Any, _union: ValidatorFunctionWrapHandler) -> str | list[Any]:
        if isinstance(value, str):
            return value
        if not isinstance(value, list):
            raise ValueError("give a string or a list")
        if len(value) > max_length:
            raise ValueError(f"give at most {max_length:,} entries")
        return entries.validate_python(value)

    return WrapValidator(check)
