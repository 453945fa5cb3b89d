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
        """`thinking` says how the prompt leaves the thinking block, or is None if the answer has no such block.

        The block is kept apart from the text, and stop strings do not apply to it.
        """
        self._tokenizer = tokenizer
        self._max_tokens = max_tokens
        self._stops = [text.encode(errors="surrogatepass") for text in stop if text]
        self._control_stops = _ControlStops(self._stops)
        self._end_tokens = frozenset() if ignore_eos else tokenizer.end_tokens
        # Bytes, because a token may end inside a character. UTF-8 never matches from the middle of one.
        self._text = bytearray()
        self._reasoning = bytearray()
        self.tokens: list[int] = []
        self.markers = Markers.of(tokenizer) if thinking else None
        self.thinking = thinking if self.markers else None
        """None once the block is over, or can no longer begin."""
        self.reasoning_tokens = 0
        """How many of the first `tokens` are the thinking block, with its markers."""

    @property
    def text(self) -> str:
        """Without the thinking block, and cut before the stop string."""
        return self._text.decode(errors="replace")

    @property
    def reasoning(self) -> str | None:
        """The text of the thinking block, or None if there was none."""
        if not (self.markers and self.reasoning_tokens):
            return None
        unlabelled = self._reasoning.removeprefix(self.markers.label + b"\n")
        return unlabelled.strip(b"\n").decode(errors="replace")

    @property
    def block_tokens(self) -> int:
        """How many of the first `tokens` are a thinking block, which a grammar does not see."""
        return self.reasoning_tokens

    def append(self, token: int) -> FinishReason | None:
        """Adds a generated token. Returns why the answer has ended, or None if it goes on."""
        self.tokens.append(token)
        if token in self._end_tokens:
            self._add_to_text(token)  # A stop string may end with it.
            return "stop"
        if not (self.thinking and self._add_to_reasoning(token)):
            found_stop = self._add_to_text(token)
            if found_stop:
                return "stop"
        return "length" if len(self.tokens) >= self._max_tokens else None

    def _add_to_reasoning(self, token: int) -> bool:
        """Takes the token if it belongs to the thinking block, and returns whether it does."""
        if not (self.thinking and self.markers):
            return False
        if self.thinking is Thinking.POSSIBLE:
            if token != self.markers.start:
                self.thinking = None
                return False
            self.thinking = Thinking.OPEN
        elif token == self.markers.end:
            self.thinking = None
        else:
            self._reasoning += self._tokenizer.visible(token)
        self.reasoning_tokens += 1
        return True

    def _add_to_text(self, token: int) -> bool:
        """Returns whether a stop string has appeared. The text is then cut before the earliest."""
        searched = len(self._text)
        added = self._tokenizer.visible(token)
        is_control = not added
        if self.block_tokens and not self._text:  # These line breaks only set the text off from the block.
            added = added.lstrip(b"\n")
        self._text += added
        if not self._stops:
            return False
        found = (self._text.find(stop, max(0, searched - len(stop) + 1)) for stop in self._stops)
        starts = [start for start in found if start >= 0]
        if is_control:
            starts += self._control_stops.add_control(self._tokenizer.spelling(token))
        else:
            starts += self._control_stops.add_text(added)
        if starts:
            del self._text[min(starts) :]
        return bool(starts)


class _ControlStops:
    """Finds the stop strings that spell a control token, which an answer's text leaves out.

    Each method returns where in that text the stop strings begin that the new token has completed.
    """

    def __init__(self, stops: list[bytes]) -> None:
        self._all_stops = stops
        self._stops: set[bytes] = set()
        """Those that hold the whole of a control token that has appeared."""
        self._spelt = bytearray()
        """The answer's text with its control tokens."""
        self._controls: list[range] = []
        """Where those lie in it."""

    def add_control(self, spelling: bytes) -> list[int]:
        self._stops.update(stop for stop in self._all_stops if spelling and spelling in stop)
        self._controls.append(range(len(self._spelt), len(self._spelt) + len(spelling)))
        return self.add_text(spelling)

    def add_text(self, text: bytes) -> list[int]:
        searched = len(self._spelt)
        self._spelt += text
        found = (self._spelt.find(stop, max(0, searched - len(stop) + 1)) for stop in self._stops)
        return [self._without_controls(start) for start in found if start >= 0]

    def _without_controls(self, position: int) -> int:
        earlier = [control for control in self._controls if control.start < position]
        return position - sum(min(control.stop, position) - control.start for control in earlier)
