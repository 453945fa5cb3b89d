"""`truncate`: the stretches of a request's text that may be cut at their ends, so that its prompt fits the context."""

from abc import abstractmethod
from collections.abc import Callable
from itertools import pairwise
from typing import Self

from pydantic import Field, model_validator

from prefixq.protocol.requests import GenerationRequest
from prefixq.protocol.shape import Shape

MAX_SPANS = 1024
USUAL_ANSWER = 1024
"""Without `max_tokens`, so many tokens are left for the answer, or a quarter of the room if that is less."""
PRECISION = 128
"""The search ends when it knows the longest text that fits to one part in so many."""


class Span(Shape):
    """The characters from `start` up to `end` of a message's content, or of a completion's prompt."""

    message: int = Field(0, ge=0)
    start: int = Field(ge=0)
    end: int = Field(ge=0)


class TruncatableRequest(GenerationRequest):
    truncate: list[Span] = Field(default_factory=list, max_length=MAX_SPANS, fail_fast=True)

    @abstractmethod
    def texts(self) -> dict[int, str]:
        """Return the strings that a span may lie in, by its `message`."""

    @abstractmethod
    def with_texts(self, texts: dict[int, str]) -> Self:
        """Return a copy that has these in place of its `texts`."""

    @model_validator(mode="after")
    def _spans_lie_in_texts(self) -> Self:
        texts = self.texts() if self.truncate else {}
        for span in self.truncate:
            if span.message not in texts or not span.start <= span.end <= len(texts[span.message]):
                raise ValueError("each span of 'truncate' must lie in a 'content' or a 'prompt' that is a string")
        for earlier, later in pairwise(self.truncate):
            if (earlier.message, earlier.end) > (later.message, later.start):
                raise ValueError("give the spans of 'truncate' in order, and without overlaps")
        return self

    def fitted(self, context: int, count_tokens: Callable[[Self], int]) -> tuple[Self, int]:
        """Return a copy whose longest spans are cut so that prompt and answer fit, and the characters that it lost.

        A request that no cut would help comes back whole.
        """
        fixed_tokens = count_tokens(self._cut(0))
        answer_tokens = self.options().max_tokens
        if answer_tokens is None:
            answer_tokens = max(1, min(USUAL_ANSWER, (context - fixed_tokens) // 4))
        room = context - answer_tokens
        if fixed_tokens >= room or count_tokens(self) <= room:
            return self, 0

        lengths = [span.end - span.start for span in self.truncate]
        fitting, too_long = 0, max(lengths)
        while too_long - fitting > max(1, fitting // PRECISION):
            # Growing from a little, the search never tokenises much more than fits.
            tried = min((fitting + too_long) // 2, max(4 * fitting, room))
            if count_tokens(self._cut(tried)) <= room:
                fitting = tried
            else:
                too_long = tried
        if not fitting:
            return self, 0
        return self._cut(fitting), sum(max(0, length - fitting) for length in lengths)

    def _cut(self, characters: int) -> Self:
        """Return a copy in which no span is longer than that."""
        texts = self.texts()
        kept: dict[int, list[str]] = {index: [] for index in texts}
        resume_at = dict.fromkeys(texts, 0)
        for span in self.truncate:
            stop = min(span.end, span.start + characters)
            kept[span.message].append(texts[span.message][resume_at[span.message] : stop])
            resume_at[span.message] = span.end
        return self.with_texts(
            {index: "".join(kept[index]) + text[resume_at[index] :] for index, text in texts.items()}
        )
