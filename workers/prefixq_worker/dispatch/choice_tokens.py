"""Gives each of a request's choices the one tokenisation that an answer may have."""

from collections.abc import Iterable, Sequence
from itertools import pairwise

from prefixq.protocol.errors import quoted
from prefixq_engine.errors import PromptError
from prefixq_engine.text.tokenizers.tokenizer import Tokenizer

MAX_CHARACTERS = 4 << 20
MAX_TOKENS = 1 << 20
"""Both count all choices of a request."""


def encode_choices(tokenizer: Tokenizer, lists: Sequence[Sequence[str]]) -> list[list[list[int]]]:
    """Takes lists of distinct texts. Raises PromptError if they are too large, or if the model cannot write one."""
    if sum(len(text) for texts in lists for text in texts) > MAX_CHARACTERS:
        raise PromptError(f"The choices may have {MAX_CHARACTERS:,} characters in all. Shorten them.", "invalid_schema")
    room = MAX_TOKENS
    encoded_lists = []
    for texts in lists:
        encoded = []
        for text in texts:
            encoded.append(_encode(tokenizer, text))
            room -= len(encoded[-1])
            if room < 0:
                raise PromptError(f"The choices may have {MAX_TOKENS:,} tokens in all. Shorten them.", "invalid_schema")
        if not tokenizer.end_tokens:
            _check_none_begins_another(encoded)
        encoded_lists.append(encoded)
    return encoded_lists


def _encode(tokenizer: Tokenizer, text: str) -> list[int]:
    tokens = tokenizer.encode_fragment(text, parse_special=False)
    if b"".join(map(tokenizer.visible, tokens)) != text.encode():
        raise PromptError(f"This model's vocabulary cannot spell {quoted(text)}. Reword it.", "invalid_schema")
    return tokens


def _check_none_begins_another(choices: Iterable[list[int]]) -> None:
    if any(later[: len(earlier)] == earlier for earlier, later in pairwise(sorted(choices))):
        message = "One choice is the beginning of another, and this model has no token to end it with. Reword it."
        raise PromptError(message, "invalid_schema")
