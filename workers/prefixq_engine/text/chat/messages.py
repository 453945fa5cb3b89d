"""Find where the messages of a chat start, from its tokens alone, so that prompts given as ids have them too."""

import re
from functools import lru_cache
from itertools import accumulate

import numpy as np

from prefixq_engine.text.tokenizers.tokenizer import Tokenizer
from prefixq_engine.tokens import Tokens

LONGEST_HEADER = 16
MARKER = re.compile(rb"<[^<>]+>")
CONTROL = b"\0"
# What templates put between the end of one message and the text of the next.
HEADER = re.compile(rb"\0\s*\0+(?:(?:system|developer|user|assistant|model|tool|ipython)\0?\n{1,2})?")


class MessageStarts:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._end_tokens = np.array(sorted(tokenizer.end_tokens))
        self._header_length = lru_cache(maxsize=4096)(self._measure_header)

    def __call__(self, tokens: Tokens) -> list[int]:
        """The position behind the header of each message but the first. Editing its text leaves all before as it is."""
        ends = np.flatnonzero(np.isin(tokens, self._end_tokens)).tolist()
        return sorted({end + self._header_length(tuple(tokens[end : end + LONGEST_HEADER].tolist())) for end in ends})

    def _measure_header(self, tokens: tuple[int, ...]) -> int:
        texts = [CONTROL if MARKER.fullmatch(text) else text for text in map(self._tokenizer.spelling, tokens)]
        header = HEADER.match(b"".join(texts))
        return sum(length <= header.end() for length in accumulate(map(len, texts))) if header else 1
