"""Harmony, the format of gpt-oss. A turn is several messages, and each one's header names its channel.

    <|start|>assistant<|channel|>analysis<|message|>Thinking.<|end|>
    <|start|>assistant<|channel|>final<|message|>The answer.<|return|>

Channels are found by their markers' ids, so text that only spells a marker opens none.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from prefixq_engine.errors import PromptError
from prefixq_engine.text.call_formats import HARMONY_MARKERS
from prefixq_engine.text.chat.thinking import Thinking
from prefixq_engine.text.tokenizers.tokenizer import Tokenizer
from prefixq_engine.tokens import Tokens

ROLE = "assistant"
ANALYSIS = "analysis"
COMMENTARY = "commentary"
FINAL = "final"
CHANNEL = re.compile(r"<\|channel\|>\s*([a-z]+)")
RECIPIENT = re.compile(r"\bto=([^\s<]+)")


@dataclass(frozen=True)
class Header:
    channel: str
    recipient: str | None = None
    """The tool that the message calls, such as `functions.find`."""

    @property
    def address(self) -> str:
        """What stands before the message in an answer's text."""
        return f"to={self.recipient} " if self.recipient else ""


@dataclass(frozen=True)
class Harmony:
    """The tokens that give a turn its structure."""

    start: int
    channel: int
    constrain: int
    message: int
    end: int

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> "Harmony | None":
        """None if the vocabulary lacks one of them."""
        ids = tokenizer.special_tokens.ids
        if not all(marker in ids for marker in HARMONY_MARKERS):
            return None
        return cls(*(ids[marker] for marker in HARMONY_MARKERS))

    def after(self, tokenizer: Tokenizer, prompt: Tokens) -> Thinking | None:
        """Where the prompt leaves its last message, or None if it is not in Harmony.

        Raises PromptError if it ends in a header that has more than the role.
        """
        starts = (prompt == self.start).nonzero()[0]
        if not len(starts):
            return None
        if self.is_between_messages(tokenizer, prompt):
            return Thinking.HEADER
        last = prompt[starts[-1] + 1 :].tolist()
        if self.message in last:
            header = read_header(tokenizer, last[: last.index(self.message)])
            return Thinking.ANALYSIS if header.channel == ANALYSIS else Thinking.FINAL
        if b"".join(map(tokenizer.spelling, last)).strip() != ROLE.encode():
            fix = f"End it with <|start|>{ROLE} or with <|message|>, or use /v1/completions with a prompt."
            raise PromptError(f"The chat template ends the prompt inside a header. {fix}", "chat_template_error")
        return Thinking.HEADER

    def is_between_messages(self, tokenizer: Tokenizer, prompt: Tokens) -> bool:
        last = int(prompt[-1])
        return last == self.end or last in tokenizer.end_tokens

    def way_to_final(self, tokenizer: Tokenizer, prompt: Tokens) -> str:
        """The text that takes the prompt into the final channel. Raises as `after` does."""
        place = self.after(tokenizer, prompt)
        if place in (None, Thinking.FINAL):
            return ""
        opening = f"<|channel|>{FINAL}<|message|>"
        if place is Thinking.ANALYSIS:
            return f"<|end|><|start|>{ROLE}{opening}"
        return f"<|start|>{ROLE}{opening}" if self.is_between_messages(tokenizer, prompt) else opening

    def written_call(self, tokenizer: Tokenizer, lead: Sequence[int], body: Sequence[int]) -> str:
        """An answer's last message as it stands in its text, if it has a recipient. Otherwise it is empty.

        `lead` has the answer's tokens up to the end of that message's header, and `body` the others.
        """
        header_start = max((index + 1 for index, token in enumerate(lead) if token == self.end), default=0)
        header = read_header(tokenizer, lead[header_start:])
        return header.address + tokenizer.decode(body) if header.recipient else ""


def read_header(tokenizer: Tokenizer, tokens: Sequence[int]) -> Header:
    """The recipient may stand before the channel or after it. A message without a channel is the answer."""
    text = b"".join(map(tokenizer.spelling, tokens)).decode(errors="replace")
    channel = CHANNEL.search(text)
    recipient = RECIPIENT.search(text)
    return Header(channel[1] if channel else FINAL, recipient[1] if recipient else None)
