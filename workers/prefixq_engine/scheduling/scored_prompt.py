"""Which of a prompt's rows must still be scored."""

from collections.abc import Hashable
from itertools import takewhile

from prefixq_engine.cache.scores import ScoreCache, TokenScore
from prefixq_engine.request import TokenLogprobs
from prefixq_engine.scheduling.piece import Scoring
from prefixq_engine.tokens import Tokens


class ScoredPrompt:
    """The scores of a prompt's tokens from the second on. The row at position p scores the token at p + 1.

    So a prompt that leaves a scored one must compute their last common row again.
    """

    def __init__(self, prompt: Tokens, salt: str | None, alternatives: int) -> None:
        self._prompt = prompt
        self._alternatives = alternatives
        self._shares = salt is not None
        self._root = (salt, alternatives, int(prompt[0]))
        self._scores: list[TokenScore] = []
        self._may_be_lost = False

    def catch_up(self, cache: ScoreCache) -> int | None:
        """Takes the scores that others have or have planned. Returns the first row that lacks one, if any does."""
        if self._may_be_lost:
            self._scores = list(takewhile(lambda score: score.logprobs is not None, self._scores))
            self._may_be_lost = False
        for position in range(len(self._scores) + 1, len(self._prompt)):
            score = cache.find(self._before(), int(self._prompt[position]))
            if score is None:
                return position - 1
            self._scores.append(score)
        return None

    def plan(self, cache: ScoreCache, stop: int) -> Scoring | None:
        """Returns what a piece that ends at `stop` has to score. Call `catch_up` first, and skip no row from its on."""
        rows = range(len(self._scores), min(stop, len(self._prompt) - 1))
        if not rows:
            return None
        next_tokens = self._prompt[rows.start + 1 : rows.stop + 1]
        for token in next_tokens.tolist():
            score = TokenScore(self._alternatives)
            if self._shares:
                cache.add(self._before(), token, score)
            self._scores.append(score)
        return Scoring(rows, next_tokens, self._alternatives, self._scores[rows.start :])

    def note_step_lost(self) -> None:
        """Call if a planned step does not run, and empty the cache. The step before it may still be finished."""
        self._may_be_lost = True

    def logprobs(self) -> list[TokenLogprobs]:
        """Call once the step that completes the prompt is finished."""
        known = [score.logprobs for score in self._scores if score.logprobs is not None]
        assert len(known) == len(self._prompt) - 1
        return known

    def _before(self) -> Hashable:
        return self._scores[-1] if self._scores else self._root
