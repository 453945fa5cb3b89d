"""Find where the messages of a chat start, from its tokens alone, so that prompts given as ids have them too."""

import re
from bisect import bisect_right
from functools import lru_cache
from itertools import accumulate

from prefixq_engine.text.chat.harmony import Harmony
from prefixq_engine.text.tokenizers.tokenizer import Tokenizer
from prefixq_engine.tokens import Tokens

LONGEST_HEADER = 16
"""In tokens."""
MARKER = re.compile(rb"<[^<>]+>")
CONTROL = b"\0"
"""Stands for any marker token, such as `<|im_start|>`, in the text that `HEADER` is matched against."""
ROLE = rb"(?:system|developer|user|assistant|model|tool|ipython)"
# What templates put between the end of one message and the text of the next.
HEADER = re.compile(rb"\0\s*\0+(?:" + ROLE + rb"(?:\0?\n{1,2}|(?:\0final)?\0))?")


class MessageStarts:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        harmony = Harmony.of(tokenizer)
        self._message_ends = tokenizer.end_tokens | {harmony.end} if harmony else tokenizer.end_tokens
        self._header_length = lru_cache(maxsize=4096)(self._measure_header)

    def __call__(self, tokens: Tokens) -> list[int]:
        """The position after the header of each message but the first, in order.

        Editing a message's text changes no token before its position.
        """
        starts = set()
        for end_token in self._message_ends:
            for end in (tokens == end_token).nonzero()[0].tolist():
                following = tuple(tokens[end : end + LONGEST_HEADER].tolist())
                starts.add(end + self._header_length(following))
        return sorted(starts)

    def _measure_header(self, tokens: tuple[int, ...]) -> int:
        """How many of these tokens, of which the first ends a message, come before the next message's text."""
        spellings = map(self._tokenizer.spelling, tokens)
        texts = [CONTROL if MARKER.fullmatch(text) else text for text in spellings]
        header = HEADER.match(b"".join(texts))
        if header is None:
            return 1
        token_ends = list(accumulate(map(len, texts)))
        return bisect_right(token_ends, header.end())
