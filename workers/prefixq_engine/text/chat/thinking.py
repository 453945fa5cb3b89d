"""The block in which a model thinks before it answers, and how a prompt leaves it."""

from dataclasses import dataclass
from enum import StrEnum

from prefixq_engine.text.tokenizers.tokenizer import Tokenizer
from prefixq_engine.tokens import Tokens

SPELLINGS = (("<think>", "</think>", b""), ("<|channel>", "<channel|>", b"thought"))
"""Qwen's and DeepSeek's, and Gemma 4's, which names its channel."""
LONGEST_OPENING = 4


class Thinking(StrEnum):
    OPEN = "open"
    """The prompt ends inside the block."""
    POSSIBLE = "possible"
    """The answer may begin with the block."""


@dataclass(frozen=True)
class Markers:
    start: int
    end: int
    label: bytes

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> "Markers | None":
        for *texts, label in SPELLINGS:
            start, end = map(tokenizer.special, texts)
            if start is not None and end is not None:
                return cls(start, end, label)
        return None

    def after(self, tokenizer: Tokenizer, prompt: Tokens) -> Thinking | None:
        """A template may open the block for the model, or close an empty one to keep it from thinking."""
        following = b""
        for token in prompt[: -LONGEST_OPENING - 2 : -1].tolist():
            if token in (self.start, self.end) and following.strip() in (b"", self.label):
                return Thinking.OPEN if token == self.start else None
            following = tokenizer.spelling(token) + following
        return Thinking.POSSIBLE
