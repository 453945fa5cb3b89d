"""Remembers the tokens of the pieces of text that prompts share."""

from collections.abc import Callable

from prefixq_engine.text.bounded_cache import BoundedCache

CACHE_BYTES = 16 << 20
LISTED_ID_BYTES = 40
"""A Python integer and the pointer to it."""


def token_cache(encode: Callable[[str], list[int]]) -> BoundedCache[list[int]]:
    return BoundedCache(encode, lambda _, ids: LISTED_ID_BYTES * len(ids), CACHE_BYTES)
