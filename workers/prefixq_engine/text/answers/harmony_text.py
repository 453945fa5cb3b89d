"""An answer in Harmony as it grows: each message goes to the reasoning or to the text, by its header."""

from collections.abc import Sequence

from prefixq_engine.text.answer_text import AnswerText, FinishReason
from prefixq_engine.text.chat.harmony import ANALYSIS, COMMENTARY, FINAL, ROLE, Harmony, Header, read_header
from prefixq_engine.text.chat.thinking import Thinking
from prefixq_engine.text.tokenizers.tokenizer import Tokenizer

BEGUN_HEADERS = {Thinking.HEADER: None, Thinking.ANALYSIS: Header(ANALYSIS), Thinking.FINAL: Header(FINAL)}
"""The header of the message in which a prompt ends. None if the answer has yet to write it."""
BETWEEN_MESSAGES = b"\n\n"


class HarmonyText(AnswerText):
    """Its text is the final channel, or else the commentary and the call. Stop strings see only the final channel.

    Its `reasoning_tokens` are all that come before the body of its last message, unless that is analysis too.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        max_tokens: int,
        stop: Sequence[str],
        ignore_eos: bool,
        harmony: Harmony,
        header: Header | None,
    ) -> None:
        super().__init__(tokenizer, max_tokens, stop, ignore_eos)
        self._harmony = harmony
        self._header = header
        """None while one is being written."""
        self._header_start = 0
        self._has_reasoned = header == Header(ANALYSIS)

    @property
    def reasoning(self) -> str | None:
        return self._reasoning.decode(errors="replace") if self._has_reasoned else None

    @property
    def block_tokens(self) -> int:
        """There are none, since its grammar also covers the headers and the analysis."""
        return 0

    def append(self, token: int) -> FinishReason | None:
        self.tokens.append(token)
        has_ended = self._add_to_message(self._header, token) if self._header else self._add_to_header(token)
        if has_ended:
            return "stop"
        return "length" if len(self.tokens) >= self._max_tokens else None

    def _add_to_header(self, token: int) -> bool:
        """Returns whether the answer has ended."""
        if token in self._end_tokens:  # The model wrote no header after all, so what it wrote is its answer.
            written = b"".join(map(self._tokenizer.visible, self.tokens[self._header_start :]))
            has_role = self.tokens[self._header_start] == self._harmony.start
            self._text += written.removeprefix(ROLE.encode()) if has_role else written
            self.reasoning_tokens = self._header_start
            return True
        self.reasoning_tokens = len(self.tokens)
        if token == self._harmony.message:
            self._begin_message(read_header(self._tokenizer, self.tokens[self._header_start :]))
        return False

    def _begin_message(self, header: Header) -> None:
        self._header = header
        if header == Header(ANALYSIS):
            self._begin_reasoning()
        elif _is_answer(header) and self._text:  # Commentary that leads to no call is no part of the answer.
            self._begin_reasoning()
            self._reasoning += self._text
            self._text.clear()
        else:
            self._text += BETWEEN_MESSAGES if self._text else b""
            self._text += header.address.encode()

    def _begin_reasoning(self) -> None:
        self._has_reasoned = True
        self._reasoning += BETWEEN_MESSAGES if self._reasoning else b""

    def _add_to_message(self, header: Header, token: int) -> bool:
        """Returns whether the answer has ended."""
        if header == Header(ANALYSIS):
            self._reasoning += self._tokenizer.visible(token)
            self.reasoning_tokens = len(self.tokens)
        elif not _is_answer(header):
            self._text += self._tokenizer.visible(token)
        elif self._add_to_text(token):
            return True
        if token != self._harmony.end:
            return token in self._end_tokens
        if header.recipient or _is_answer(header):  # No message follows these.
            return bool(self._end_tokens)
        self._header = None
        self._header_start = len(self.tokens)
        return False


def _is_answer(header: Header) -> bool:
    return header.recipient is None and header.channel not in (ANALYSIS, COMMENTARY)
