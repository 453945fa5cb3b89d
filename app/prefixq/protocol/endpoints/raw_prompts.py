"""Prompts that pass through no template: a text, a list of token ids, or a list of those."""

from collections.abc import Callable, Iterator
from typing import Any, TypeAlias, cast

from pydantic import SkipValidation

from prefixq.protocol.endpoints.prompts import Tokens, within_total
from prefixq.protocol.errors import RequestError

MAX_PROMPTS = 2048

RawPrompts: TypeAlias = SkipValidation[str | list[int] | list[str | list[int]]]
"""A field of this type needs `checked` as its validator. pydantic would copy each list of ids."""


def checked(value: Any) -> Any:
    """Return the value as `RawPrompts`. Raises ValueError if it is anything else, or has too many."""
    if _is_one_prompt(value):
        return value
    if not isinstance(value, list) or not all(map(_is_one_prompt, value)):
        raise ValueError("give a string, a list of token ids, or a list of those")
    if len(value) > MAX_PROMPTS:
        raise ValueError(f"give at most {MAX_PROMPTS:,} prompts; split the request")
    return value[0] if len(value) == 1 else value


def as_list(prompts: RawPrompts) -> list[str | list[int]]:
    several = isinstance(prompts, list) and prompts and not isinstance(prompts[0], int)
    return cast("list[str | list[int]]", prompts if several else [prompts])


def encode_all(
    prompts: RawPrompts, encode_text: Callable[[str], Tokens], encode_ids: Callable[[list[int]], Tokens], *, param: str
) -> list[Tokens]:
    """Return each prompt's tokens. Raises RequestError as soon as they are too many, or one cannot be encoded.

    The error names `param` and, if there are several prompts, that one's place.
    """
    listed = as_list(prompts)

    def encoded() -> Iterator[Tokens]:
        for index, each in enumerate(listed):
            try:
                yield encode_text(each) if isinstance(each, str) else encode_ids(each)
            except RequestError as error:
                if len(listed) == 1:
                    raise
                place = f"{param}[{index}]"
                raise RequestError(f"Invalid '{place}'. {error}", code=error.code, param=place) from None

    return within_total(encoded(), param)


def _is_one_prompt(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and all(type(token) is int for token in value))
