"""An answer as it grows, and the one place that decides when it has ended."""

from collections.abc import Sequence
from typing import Literal

from prefixq_engine.text.chat.thinking import Markers, Thinking
from prefixq_engine.text.tokenizers.tokenizer import Tokenizer

FinishReason = Literal["stop", "length"]


class AnswerText:
    def __init__(
        self,
        tokenizer: Tokenizer,
        max_tokens: int,
        stop: Sequence[str],
        ignore_eos: bool,
        thinking: Thinking | None = None,
    ) -> None:
        """With `thinking`, that block is kept apart from the text, and stop strings don't apply to it."""
        self._tokenizer = tokenizer
        self._max_tokens = max_tokens
        self._stops = [text.encode(errors="surrogatepass") for text in stop if text]
        self._end_tokens = frozenset() if ignore_eos else tokenizer.end_tokens
        # Bytes, because a token may end inside a character. UTF-8 never matches from the middle of one.
        self._bytes, self._thoughts = bytearray(), bytearray()
        self.tokens: list[int] = []
        self.markers = Markers.of(tokenizer) if thinking else None
        self.thinking = thinking if self.markers else None
        """None once the block is over, or can no longer begin."""
        self.reasoning_tokens = 0

    @property
    def text(self) -> str:
        return self._bytes.decode(errors="replace")

    @property
    def reasoning(self) -> str | None:
        if not (self.markers and self.reasoning_tokens):
            return None
        return self._thoughts.removeprefix(self.markers.label + b"\n").strip(b"\n").decode(errors="replace")

    def append(self, token: int) -> FinishReason | None:
        self.tokens.append(token)
        if token in self._end_tokens or (not self._think(token) and self._say(token)):
            return "stop"
        return "length" if len(self.tokens) >= self._max_tokens else None

    def _think(self, token: int) -> bool:
        """Returns whether the token belongs to the thinking block."""
        if not (self.thinking and self.markers):
            return False
        if self.thinking is Thinking.POSSIBLE:
            self.thinking = Thinking.OPEN if token == self.markers.start else None
            self.reasoning_tokens += bool(self.thinking)
            return bool(self.thinking)
        self.reasoning_tokens += 1
        if token == self.markers.end:
            self.thinking = None
        else:
            self._thoughts += self._tokenizer.visible(token)
        return True

    def _say(self, token: int) -> bool:
        """Returns whether a stop string has appeared."""
        known, added = len(self._bytes), self._tokenizer.visible(token)
        self._bytes += added.lstrip(b"\n") if self.reasoning_tokens and not known else added
        found = (self._bytes.find(stop, max(0, known - len(stop) + 1)) for stop in self._stops)
        if starts := [start for start in found if start >= 0]:
            del self._bytes[min(starts) :]
        return bool(starts)
