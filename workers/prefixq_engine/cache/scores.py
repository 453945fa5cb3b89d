"""The logprobs of prompts' own tokens, kept with their prefixes, so that a shared prefix is scored once."""

from collections import OrderedDict
from collections.abc import Hashable

from prefixq_engine.request import TokenLogprobs

MOST_BYTES = 128 << 20
SCORE_BYTES = 500
ALTERNATIVE_BYTES = 120
"""About what Python takes for a score, and for each of its alternatives."""


class TokenScore:
    """The logprobs of one token behind one prefix. It exists once its row is planned, so others can count on it."""

    __slots__ = ("logprobs", "size")

    def __init__(self, alternatives: int) -> None:
        self.logprobs: TokenLogprobs | None = None
        """None until that step is finished."""
        self.size = SCORE_BYTES + alternatives * ALTERNATIVE_BYTES

    def fill(self, logprobs: TokenLogprobs) -> None:
        self.logprobs = logprobs


class ScoreCache:
    """A trie in one dict: a score is found by what stands `before` its token, which is usually another score.

    The least recently used go when all take `most_bytes`.
    """

    def __init__(self, most_bytes: int = MOST_BYTES) -> None:
        self._scores: OrderedDict[tuple[Hashable, int], TokenScore] = OrderedDict()
        self._room = most_bytes

    def find(self, before: Hashable, token: int) -> TokenScore | None:
        score = self._scores.get((before, token))
        if score is not None:
            self._scores.move_to_end((before, token))
        return score

    def add(self, before: Hashable, token: int, score: TokenScore) -> None:
        """Takes a score that `find` does not have."""
        self._scores[before, token] = score
        self._room -= score.size
        while self._room < 0:
            _, oldest = self._scores.popitem(last=False)
            self._room += oldest.size
