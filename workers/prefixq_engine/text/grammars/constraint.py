"""Keeps an answer inside its grammar, token by token, with llguidance."""

import re
from functools import lru_cache

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from prefixq_engine.errors import PromptError
from prefixq_engine.text.answer_text import AnswerText
from prefixq_engine.text.chat.thinking import Thinking
from prefixq_engine.text.tokenizers.tokenizer import Tokenizer

LIMITS = LLParserLimits(verbose_errors=False)
HIDDEN = b"\xff"
"""llguidance's mark for a token that no text may be spelt with."""
EXCERPT_LINE = re.compile(r"\s*\d*\s*\||\s*$|<state>")
ERROR_PREFIX = re.compile(r"^at \d+\(\d+\): |failed to compile JSON schema: ")
LINE_BREAKS_AFTER_THINKING = 2
"""So many tokens of line breaks may stand between the thinking block and the constrained text."""


class Constraints:
    """Makes a `Constraint` for each answer, over one vocabulary. Compiles each grammar once.

    It also serves llguidance as its tokenizer, through `tokens`, `eos_token_id`, `bos_token_id` and `__call__`.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.tokens = [tokenizer.visible(token) or HIDDEN + b"<[%d]>" % token for token in range(len(tokenizer))]
        # One more token stands for all of the model's end tokens, of which there may be none.
        self.tokens.append(HIDDEN + b"<end>")
        self.eos_token_id = len(tokenizer)
        self.bos_token_id = None
        self._vocabulary = LLTokenizer(TokenizerWrapper(self))
        self._line_breaks = [token for token, text in enumerate(self.tokens) if text in (b"\n", b"\n\n")]
        self._compiled = lru_cache(maxsize=256)(self._compile)

    def __call__(self, text: bytes) -> list[int]:
        """The tokens of text that a grammar forces: those that the model would write, if they spell it exactly."""
        tokens = self._tokenizer.encode_fragment(text.decode())
        is_exact = b"".join(self.tokens[token] for token in tokens) == text
        if is_exact or not hasattr(self, "_vocabulary"):  # llguidance already calls this while it builds that.
            return tokens
        return self._vocabulary.greedy_tokenize(text.decode())

    def check(self, grammar: str) -> None:
        """Raises PromptError, which names what is unsupported, if the grammar cannot be enforced."""
        self._matcher(grammar)

    def start(self, grammar: str, answer: AnswerText) -> "Constraint":
        """The constraint of an answer that has no tokens yet. Raises as `check` does."""
        return Constraint(
            matcher=self._matcher(grammar).deep_copy(),
            answer=answer,
            vocabulary_size=len(self._tokenizer),
            end_tokens=list(self._tokenizer.end_tokens),
            line_breaks=self._line_breaks,
        )

    def _matcher(self, grammar: str) -> LLMatcher:
        compiled = self._compiled(grammar)
        if isinstance(compiled, str):
            raise PromptError(compiled, "invalid_schema")
        return compiled

    def _compile(self, grammar: str) -> LLMatcher | str:
        """A refusal is returned as its message, so that it is cached too."""
        try:
            lark = LLMatcher.grammar_from_lark(grammar)
            matcher = LLMatcher(self._vocabulary, lark, log_level=0, limits=LIMITS)
        except UnicodeError:
            return "The answer's format holds a lone surrogate. Remove it."
        matcher.compute_bitmask()
        return str(_refusal(matcher)) if matcher.is_error() else matcher


class Constraint:
    """Follows one answer through its grammar, which begins after the thinking block and the line breaks after that."""

    def __init__(
        self,
        matcher: LLMatcher,
        answer: AnswerText,
        vocabulary_size: int,
        end_tokens: list[int],
        line_breaks: list[int],
    ) -> None:
        self._matcher = matcher
        self._answer = answer
        self._size = vocabulary_size
        self._end_tokens = end_tokens
        self._line_breaks = line_breaks
        self._begun = False

    def allowed(self) -> NDArray[np.bool_]:
        """Whether each token may come next. Raises PromptError if the grammar is too complex to go on."""
        answer = self._answer
        if answer.thinking is Thinking.OPEN:
            allowed = np.ones(self._size, np.bool_)
            allowed[self._end_tokens] = False
            return allowed
        bitmask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._matcher.is_error():
            raise _refusal(self._matcher)
        bits = np.unpackbits(bitmask, bitorder="little")
        allowed = bits[: self._size].view(np.bool_)
        allowed[self._end_tokens] = bits[self._size]  # The token that stands for them all.
        if answer.thinking and answer.markers:
            allowed[answer.markers.start] = True
        elif self._may_break_line(len(answer.tokens)):
            allowed[self._line_breaks] = True
        return allowed

    def advance(self) -> bool:
        """Takes the answer's newest token. Returns whether nothing more can follow. Raises as `allowed` does."""
        index = len(self._answer.tokens) - 1
        if index < self._answer.reasoning_tokens:
            return False
        token = self._answer.tokens[index]
        if token in self._line_breaks and self._may_break_line(index):
            return False
        self._begun = True
        if token in self._end_tokens:
            return True
        if not self._matcher.consume_token(token):
            raise _refusal(self._matcher)
        return self._matcher.is_stopped()

    def _may_break_line(self, index: int) -> bool:
        """Whether the answer's token at `index` may be a line break that the grammar does not see."""
        block_end = self._answer.reasoning_tokens
        if self._begun or block_end == 0:
            return False
        return block_end <= index < block_end + LINE_BREAKS_AFTER_THINKING


def _refusal(matcher: LLMatcher) -> PromptError:
    """The matcher's error, without the place in the grammar and its excerpt, which the user never wrote."""
    lines = [line.strip() for line in matcher.get_error().splitlines() if not EXCERPT_LINE.match(line)]
    cause = ERROR_PREFIX.sub("", " ".join(lines))
    message = f"The answer's format cannot be enforced: {cause[:300].rstrip('.')}. Remove or simplify that part."
    return PromptError(message, "invalid_schema")
