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


class Constraints:
    """For one vocabulary. Compiles each grammar once."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.tokens = [tokenizer.visible(token) or HIDDEN + b"<[%d]>" % token for token in range(len(tokenizer))]
        self.eos_token_id, self.bos_token_id = len(self.tokens), None
        self.tokens.append(HIDDEN + b"<end>")  # Stands for all of the model's end tokens, of which there may be none.
        self._vocabulary = LLTokenizer(TokenizerWrapper(self))
        self._line_breaks = [token for token, text in enumerate(self.tokens) if text in (b"\n", b"\n\n")]
        self._compiled = lru_cache(maxsize=256)(self._compile)

    def __call__(self, text: bytes) -> list[int]:
        """For llguidance, which spells forced text as the model would."""
        tokens = self._tokenizer.encode_fragment(text.decode())
        if b"".join(self.tokens[token] for token in tokens) == text or not hasattr(self, "_vocabulary"):
            return tokens
        return self._vocabulary.greedy_tokenize(text.decode())

    def check(self, grammar: str) -> None:
        """Raises PromptError, which names what is unsupported."""
        self._matcher(grammar)

    def start(self, grammar: str, answer: AnswerText) -> "Constraint":
        matcher = self._matcher(grammar).deep_copy()
        return Constraint(matcher, answer, len(self._tokenizer), list(self._tokenizer.end_tokens), self._line_breaks)

    def _matcher(self, grammar: str) -> LLMatcher:
        if isinstance(compiled := self._compiled(grammar), str):
            raise PromptError(compiled, "invalid_schema")
        return compiled

    def _compile(self, grammar: str) -> LLMatcher | str:
        """A refusal is returned as its message, so that it is cached too."""
        try:
            matcher = LLMatcher(self._vocabulary, LLMatcher.grammar_from_lark(grammar), log_level=0, limits=LIMITS)
        except UnicodeError:
            return "The answer's format holds a lone surrogate. Remove it."
        matcher.compute_bitmask()
        return str(_refusal(matcher)) if matcher.is_error() else matcher


class Constraint:
    """It follows the `answer`, and begins after the thinking block and the line breaks behind that."""

    def __init__(
        self, matcher: LLMatcher, answer: AnswerText, size: int, ends: list[int], line_breaks: list[int]
    ) -> None:
        self._matcher, self._answer, self._size = matcher, answer, size
        self._ends, self._line_breaks = ends, line_breaks
        self._begun = False

    def allowed(self) -> NDArray[np.bool_]:
        """For each token of the vocabulary. Raises PromptError if the grammar is too complex to go on."""
        answer = self._answer
        if answer.thinking is Thinking.OPEN:
            allowed = np.ones(self._size, np.bool_)
            allowed[self._ends] = False
            return allowed
        bits = np.unpackbits(np.frombuffer(self._matcher.compute_bitmask(), np.uint8), bitorder="little")
        if self._matcher.is_error():
            raise _refusal(self._matcher)
        allowed = bits[: self._size].view(np.bool_)
        allowed[self._ends] = bits[self._size]
        if answer.thinking and answer.markers:
            allowed[answer.markers.start] = True
        elif self._breaks_lines(len(answer.tokens) + 1):
            allowed[self._line_breaks] = True
        return allowed

    def advance(self) -> bool:
        """Call when the answer has a new token. Returns whether nothing more can follow."""
        tokens = self._answer.tokens
        thought = len(tokens) <= self._answer.reasoning_tokens
        if thought or (tokens[-1] in self._line_breaks and self._breaks_lines(len(tokens))):
            return False
        self._begun = True
        if tokens[-1] in self._ends:
            return True
        if not self._matcher.consume_token(tokens[-1]):
            raise _refusal(self._matcher)
        return self._matcher.is_stopped()

    def _breaks_lines(self, length: int) -> bool:
        thought = self._answer.reasoning_tokens
        return not self._begun and 0 < thought < length <= thought + 2


def _refusal(matcher: LLMatcher) -> PromptError:
    """Without the place in the grammar and its excerpt, which the user never wrote."""
    lines = [line for line in matcher.get_error().splitlines() if not re.match(r"\s*\d*\s*\||\s*$|<state>", line)]
    cause = re.sub(r"^at \d+\(\d+\): |failed to compile JSON schema: ", "", " ".join(map(str.strip, lines)))
    message = f"The answer's format cannot be enforced: {cause[:300].rstrip('.')}. Remove or simplify that part."
    return PromptError(message, "invalid_schema")
