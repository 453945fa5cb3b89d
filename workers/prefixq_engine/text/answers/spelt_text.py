"""An answer that begins in a thinking block whose end marker is ordinary text, as that of Nemotron Nano 2 is."""

from collections.abc import Sequence

from prefixq_engine.text.answer_text import AnswerText
from prefixq_engine.text.chat.thinking import SPELT_END, Thinking
from prefixq_engine.text.tokenizers.tokenizer import Tokenizer

END = SPELT_END.encode()


class SpeltText(AnswerText):
    def __init__(
        self, tokenizer: Tokenizer, max_tokens: int, stop: Sequence[str], ignore_eos: bool, *, is_constrained: bool
    ) -> None:
        """The marker's last token may hold more text. No grammar has seen that, so a constrained answer drops it."""
        super().__init__(tokenizer, max_tokens, stop, ignore_eos)
        self._is_constrained = is_constrained
        self.thinking = Thinking.OPEN

    @property
    def reasoning(self) -> str | None:
        return self._reasoning.strip(b"\n").decode(errors="replace")

    def _add_to_reasoning(self, token: int) -> bool:
        searched = max(0, len(self._reasoning) - len(END))
        self._reasoning += self._tokenizer.visible(token)
        self.reasoning_tokens += 1
        end = self._reasoning.find(END, searched)
        if end >= 0:
            if not self._is_constrained:
                self._text += self._reasoning[end + len(END) :].lstrip(b"\n")
            del self._reasoning[end:]
            self.thinking = None
        return True
