"""The block in which a model thinks before it answers, and how a prompt leaves it."""

from dataclasses import dataclass
from enum import StrEnum

from prefixq_engine.text.tokenizers.tokenizer import Tokenizer
from prefixq_engine.tokens import Tokens

SPELLINGS = (
    ("<think>", "</think>", b""),  # Qwen and DeepSeek.
    ("<|channel>", "<channel|>", b"thought"),  # Gemma 4.
    ("[THINK]", "[/THINK]", b""),  # Magistral and Ministral.
    ("<|START_THINKING|>", "<|END_THINKING|>", b""),  # Cohere.
)
"""The start marker, the end marker and the label."""
SPELT_START, SPELT_END, _ = SPELLINGS[0]
"""Some vocabularies have no tokens for these, and their models write them as ordinary text."""
LONGEST_OPENING = 4
"""The most tokens that a template puts after a marker at the end of a prompt."""


class Thinking(StrEnum):
    OPEN = "open"
    """The prompt ends inside the block."""
    POSSIBLE = "possible"
    """The answer may begin with the block."""
    SPELT = "spelt"
    """The prompt ends inside a block whose markers are ordinary text."""
    HEADER = "header"
    """In Harmony: the answer goes on with a header, and so chooses its channel."""
    ANALYSIS = "analysis"
    """In Harmony: the prompt ends inside the analysis channel."""
    FINAL = "final"
    """In Harmony: the prompt ends inside the final channel."""


def opens_spelt_block(tokenizer: Tokenizer, prompt: Tokens) -> bool:
    """Whether the prompt ends with `SPELT_START`. Ask only for a vocabulary without `Markers`."""
    tail = prompt[-(len(SPELT_START) + LONGEST_OPENING) :].tolist()
    return b"".join(map(tokenizer.spelling, tail)).rstrip().endswith(SPELT_START.encode())


@dataclass(frozen=True)
class Markers:
    """The tokens that enclose a thinking block."""

    start: int
    end: int
    label: bytes
    """What follows the start marker to name the block. It is no part of the reasoning."""

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> "Markers | None":
        """None if the vocabulary has no known pair of markers."""
        for start_text, end_text, label in SPELLINGS:
            start = tokenizer.special(start_text)
            end = tokenizer.special(end_text)
            if start is not None and end is not None:
                return cls(start, end, label)
        return None

    def after(self, tokenizer: Tokenizer, prompt: Tokens) -> Thinking | None:
        """How the prompt leaves the block. None if it has closed one, as templates do to keep a model from thinking."""
        tail = prompt[-(LONGEST_OPENING + 1) :].tolist()
        following = b""
        for token in reversed(tail):
            if token in (self.start, self.end) and following.strip() in (b"", self.label):
                return Thinking.OPEN if token == self.start else None
            following = tokenizer.spelling(token) + following
        return Thinking.POSSIBLE

    def closing(self, tokenizer: Tokenizer) -> str:
        """The text that ends an empty block, as templates that can turn thinking off write it."""
        end = tokenizer.spelling(self.end).decode()
        return f"\n{end}\n\n" if end == "</think>" else end

    def within_message(self, tokenizer: Tokenizer, prompt: Tokens) -> Thinking | None:
        """How a prompt that ends in mid-message leaves the block. It is too late to begin one."""
        for token in reversed(prompt.tolist()):
            if token == self.start:
                return Thinking.OPEN
            if token == self.end or token in tokenizer.end_tokens:
                break
        return None
