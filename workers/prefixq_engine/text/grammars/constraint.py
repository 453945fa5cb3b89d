"""Keeps an answer inside its grammar or its choices, token by token. Grammars are llguidance's work."""

import json
import re
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache, partial

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from llguidance.numpy import fill_next_token_bitmask, fill_next_token_bitmask_par, get_bitmask_shape
from numpy.typing import NDArray

from prefixq_engine.errors import PromptError
from prefixq_engine.text.answer_text import AnswerText
from prefixq_engine.text.bounded_cache import BoundedCache
from prefixq_engine.text.chat.thinking import Thinking
from prefixq_engine.text.grammars.choices import END, ChoiceMatcher
from prefixq_engine.text.tokenizers.tokenizer import Tokenizer

LIMITS = LLParserLimits(verbose_errors=False)
HIDDEN = b"\xff"
"""llguidance's mark for a token that no text may be spelt with."""
EXCERPT_LINE = re.compile(r"\s*\d*\s*\||\s*$|<state>")
NOT_FOR_USERS = re.compile(r"^at \d+\(\d+\): |failed to compile JSON schema: |\s*<non-verbose/>|; consider making.*")
LINE_BREAKS_AFTER_THINKING = 2
"""So many tokens of line breaks may stand between the thinking block and the constrained text."""
MOST_THREADS = 8
REMEMBERED_TEXTS = 4096
LONGEST_REMEMBERED = 256
"""In bytes. A grammar forces the same short texts in every answer, such as a schema's keys."""
MATCHER_CACHE_BYTES = 128 << 20
VERDICT_CACHE_BYTES = 16 << 20
WRITTEN = "\n// Already written: "
"""Begins a grammar's last line, a comment, if the prompt ends with the first part of a text that fits it."""


def continuing(grammar: str, written: str) -> str:
    """The grammar of what may follow `written`, so that both together fit `grammar`."""
    return grammar + WRITTEN + json.dumps(written)


class Constraints:
    """Makes a `Constraint` for each answer, over one vocabulary. Keeps the latest compiled grammars.

    It also serves llguidance as its tokenizer, through `tokens`, `eos_token_id`, `bos_token_id` and `__call__`.
    """

    def __init__(self, tokenizer: Tokenizer, threads: int = 1, matcher_bytes: int = MATCHER_CACHE_BYTES) -> None:
        """A process that only checks grammars needs no `matcher_bytes`."""
        self._tokenizer = tokenizer
        self.tokens = [tokenizer.visible(token) or HIDDEN + b"<[%d]>" % token for token in range(len(tokenizer))]
        # One more token stands for all of the model's end tokens, of which there may be none.
        self.tokens.append(HIDDEN + b"<end>")
        self.eos_token_id = len(tokenizer)
        self.bos_token_id = None
        self.mask_bytes = 4 * get_bitmask_shape(1, len(self.tokens))[1]
        self._remembered = lru_cache(REMEMBERED_TEXTS)(self._forced_tokens)
        self._vocabulary = LLTokenizer(TokenizerWrapper(self))
        self._remembered.cache_clear()
        self._line_breaks = [token for token, text in enumerate(self.tokens) if text in (b"\n", b"\n\n")]
        self._compiled = BoundedCache(self._compile, _matcher_bytes, matcher_bytes)
        self._refusals = BoundedCache(self._find_refusal, lambda _, text: len(text or ""), VERDICT_CACHE_BYTES)
        self._threads = min(MOST_THREADS, threads)

    def __call__(self, text: bytes) -> list[int]:
        return self._remembered(text) if len(text) <= LONGEST_REMEMBERED else self._forced_tokens(text)

    def _forced_tokens(self, text: bytes) -> list[int]:
        """The tokens of text that a grammar forces: those that the model would write, if they spell it exactly."""
        tokens = self._tokenizer.encode_fragment(text.decode())
        is_exact = b"".join(self.tokens[token] for token in tokens) == text
        if is_exact or not hasattr(self, "_vocabulary"):  # llguidance already calls this while it builds that.
            return tokens
        return self._vocabulary.greedy_tokenize(text.decode())

    def check(self, grammar: str) -> None:
        """Raises PromptError, which names what is unsupported, if the grammar cannot be enforced."""
        refusal = self._refusals[grammar]
        if refusal is not None:
            raise PromptError(refusal, "invalid_schema")

    def start(self, grammar: str, answer: AnswerText) -> "Constraint":
        """The constraint of an answer that has no tokens yet. Raises as `check` does."""
        self.check(grammar)
        return Constraint(partial(self._new_matcher, grammar), answer, self._tokenizer.end_tokens, self._line_breaks)

    def follow(self, matcher: ChoiceMatcher, answer: AnswerText, lead: str | None = None) -> "Constraint":
        """The constraint of an answer that has no tokens yet, and must be one of some choices.

        `lead` is a grammar for what comes before the choice. It is refused as by `check`.
        """
        if lead is None:
            return Constraint(lambda: matcher, answer, self._tokenizer.end_tokens, self._line_breaks)
        self.check(lead)
        new_matcher = partial(self._new_matcher, lead)
        return Constraint(new_matcher, answer, self._tokenizer.end_tokens, self._line_breaks, matcher)

    def fill_masks(self, constraints: Sequence["Constraint"], masks: NDArray[np.uint8]) -> None:
        """Gives each a line of `mask_bytes`, with a bit for each token that may come next.

        The line of a constraint that has an `error` afterwards means nothing, and nor do the bits beyond the tokens.
        """
        binds = np.array([constraint.binds for constraint in constraints])
        words = masks.view(np.int32)
        side_by_side = []
        for line in binds.nonzero()[0].tolist():
            matcher = constraints[line].matcher
            if isinstance(matcher, ChoiceMatcher):
                self._fill_choice_mask(matcher, masks[line])
            elif matcher.compute_ff_bytes():  # llguidance will call `__call__`, which is slow from its own threads.
                fill_next_token_bitmask(matcher, words, line)
            else:
                side_by_side.append((matcher, line))
        if side_by_side:
            fill_next_token_bitmask_par(self._executor, side_by_side, words)
        masks[~binds] = 255

        may_end = masks[:, self.eos_token_id // 8] >> self.eos_token_id % 8 & 1
        may_end &= binds
        for token in self._tokenizer.end_tokens:
            masks[:, token // 8] &= ~np.uint8(1 << token % 8)
            masks[:, token // 8] |= may_end << token % 8
        for line, constraint in enumerate(constraints):
            for token in constraint.also_allowed():
                masks[line, token // 8] |= 1 << token % 8

    def _fill_choice_mask(self, matcher: ChoiceMatcher, mask: NDArray[np.uint8]) -> None:
        allowed = np.array([self.eos_token_id if token == END else token for token in matcher.branch.children])
        mask[:] = 0
        np.bitwise_or.at(mask, allowed // 8, (1 << allowed % 8).astype(np.uint8))

    @cached_property
    def _executor(self) -> LLExecutor:
        return LLExecutor(self._threads)

    def _find_refusal(self, grammar: str) -> str | None:
        compiled = self._compiled[grammar]
        return compiled if isinstance(compiled, str) else None

    def _new_matcher(self, grammar: str) -> LLMatcher:
        compiled = self._compiled[grammar]
        if isinstance(compiled, str):
            raise PromptError(compiled, "invalid_schema")
        return compiled.deep_copy()

    def _compile(self, grammar: str) -> LLMatcher | str:
        """A refusal is returned as its message, so that it is cached too."""
        grammar, _, written = grammar.partition(WRITTEN)
        try:
            lark = LLMatcher.grammar_from_lark(grammar)
            matcher = LLMatcher(self._vocabulary, lark, log_level=0, limits=LIMITS)
        except UnicodeError:
            return "The answer's format holds a lone surrogate. Remove it."
        if written and not matcher.is_error():
            tokens = self._vocabulary.greedy_tokenize(json.loads(written))
            if matcher.try_consume_tokens(tokens) < len(tokens):
                return "The last message begins JSON that does not fit it. Write one line, in the schema's order."
        matcher.compute_bitmask()
        return str(_refusal(matcher)) if matcher.is_error() else matcher


class Constraint:
    """Follows one answer through its grammar, which begins after the thinking block and the line breaks after that."""

    def __init__(
        self,
        new_matcher: Callable[[], LLMatcher | ChoiceMatcher],
        answer: AnswerText,
        end_tokens: frozenset[int],
        line_breaks: list[int],
        later_choices: ChoiceMatcher | None = None,
    ) -> None:
        """`later_choices` take over where the first matcher ends."""
        self._later_choices = later_choices
        self._new_matcher = new_matcher
        self._answer = answer
        self._end_tokens = end_tokens
        self._line_breaks = line_breaks
        self._begun = False

    @cached_property
    def matcher(self) -> LLMatcher | ChoiceMatcher:
        """It is made for the first token, so that an answer that waits keeps no compiled grammar in memory."""
        return self._new_matcher()

    @property
    def binds(self) -> bool:
        """Whether the grammar decides the next token. In a thinking block, all but the end tokens are allowed."""
        return self._answer.thinking is not Thinking.OPEN

    @property
    def has_reached_answer(self) -> bool:
        """Whether the thinking is over, and so is any grammar that leads to the choices."""
        return self.binds and self._later_choices is None

    def also_allowed(self) -> Sequence[int]:
        """The tokens that may come next although the grammar does not know them."""
        answer = self._answer
        if answer.thinking and answer.markers:
            return [answer.markers.start] if self.binds else ()
        return self._line_breaks if self._may_break_line(len(answer.tokens)) else ()

    def error(self) -> PromptError | None:
        """Why it cannot go on, if computing its mask has found the grammar too complex."""
        matcher = self.matcher
        return _refusal(matcher) if isinstance(matcher, LLMatcher) and matcher.is_error() else None

    def advance(self) -> bool:
        """Takes the answer's newest token. Returns whether nothing more can follow, or raises PromptError."""
        index = len(self._answer.tokens) - 1
        if index < self._answer.block_tokens:
            return False
        token = self._answer.tokens[index]
        if token in self._line_breaks and self._may_break_line(index):
            return False
        self._begun = True
        if token in self._end_tokens:
            return True
        self.matcher.consume_token(token)
        if error := self.error():
            raise error
        if self._later_choices and self.matcher.is_stopped():
            self.matcher = self._later_choices
            self._later_choices = None
        return self.matcher.is_stopped()

    def _may_break_line(self, index: int) -> bool:
        """Whether the answer's token at `index` may be a line break that the grammar does not see."""
        block_end = self._answer.block_tokens
        if self._begun or block_end == 0:
            return False
        return block_end <= index < block_end + LINE_BREAKS_AFTER_THINKING


def _matcher_bytes(grammar: str, compiled: LLMatcher | str) -> int:
    """An estimate on the high side, since llguidance does not tell.

    A short grammar takes up to 1 MiB. A schema's rules take about 128 bytes for each character of their source, until
    llguidance's own limits stop them. Literal text takes about 16.
    """
    if isinstance(compiled, str):
        return len(compiled)
    return (1 << 20) + min(128 * len(grammar), 32 << 20) + 16 * len(grammar)


def _refusal(matcher: LLMatcher) -> PromptError:
    """The matcher's error, without its places, excerpts and advice on a grammar that the user never wrote."""
    lines = [line.strip() for line in matcher.get_error().splitlines() if not EXCERPT_LINE.match(line)]
    cause = NOT_FOR_USERS.sub("", " ".join(lines))
    message = f"The answer's format cannot be enforced: {cause[:300].rstrip('.')}. Remove or simplify that part."
    return PromptError(message, "invalid_schema")
