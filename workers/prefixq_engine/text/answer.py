"""An answer as it grows, and the one place that decides when it has ended."""

from collections.abc import Sequence
from typing import Literal

from prefixq_engine.text.tokenizer import Tokenizer

FinishReason = Literal["stop", "length"]


class Answer:
    def __init__(self, tokenizer: Tokenizer, max_tokens: int, stop: Sequence[str], ignore_eos: bool) -> None:
        self._tokenizer = tokenizer
        self._max_tokens = max_tokens
        self._stops = [text.encode(errors="surrogatepass") for text in stop if text]
        self._end_tokens = frozenset() if ignore_eos else tokenizer.end_tokens
        # Bytes, because a token may end inside a character. UTF-8 never matches from the middle of one.
        self._bytes = bytearray()
        self.tokens: list[int] = []

    @property
    def text(self) -> str:
        return self._bytes.decode(errors="replace")

    def append(self, token: int) -> FinishReason | None:
        self.tokens.append(token)
        if token in self._end_tokens:
            return "stop"
        known = len(self._bytes)
        self._bytes += self._tokenizer.visible(token)
        found = (self._bytes.find(stop, max(0, known - len(stop) + 1)) for stop in self._stops)
        if starts := [start for start in found if start >= 0]:
            del self._bytes[min(starts) :]
            return "stop"
        return "length" if len(self.tokens) >= self._max_tokens else None
