"""Chooses how an answer is read, by how its prompt leaves the thinking."""

from collections.abc import Sequence

from prefixq_engine.text.answer_text import AnswerText
from prefixq_engine.text.answers.harmony_text import BEGUN_HEADERS, HarmonyText
from prefixq_engine.text.answers.spelt_text import SpeltText
from prefixq_engine.text.chat.harmony import Harmony
from prefixq_engine.text.chat.thinking import Thinking
from prefixq_engine.text.tokenizers.tokenizer import Tokenizer


def start_answer(
    tokenizer: Tokenizer,
    max_tokens: int,
    stop: Sequence[str],
    ignore_eos: bool,
    thinking: Thinking | None,
    *,
    is_constrained: bool,
) -> AnswerText:
    """Returns an answer without tokens."""
    if thinking is Thinking.SPELT:
        return SpeltText(tokenizer, max_tokens, stop, ignore_eos, is_constrained=is_constrained)
    if thinking and thinking in BEGUN_HEADERS and (harmony := Harmony.of(tokenizer)):
        return HarmonyText(tokenizer, max_tokens, stop, ignore_eos, harmony, BEGUN_HEADERS[thinking])
    return AnswerText(tokenizer, max_tokens, stop, ignore_eos, thinking)
