"""One answer as the scheduler sees it: its tokens so far. Its place in the cache is the scheduler's `Cursor`."""

from collections.abc import Iterable

import numpy as np

from prefixq_engine.cache.scores import ScoreCache
from prefixq_engine.scheduling.scored_prompt import ScoredPrompt
from prefixq_engine.scheduling.shares import Party
from prefixq_engine.scheduling.usage import TokenUsage
from prefixq_engine.tokens import Tokens, as_tokens

ROOM_AHEAD = 64
"""The tokens are copied only once for so many new ones."""
SHORT_ANSWER = 8


class Sequence:
    def __init__(
        self,
        key: int,
        prompt: Tokens,
        max_tokens: int,
        priority: int = 0,
        salt: str | None = "",
        *,
        message_starts: Iterable[int] = (),
        scored_alternatives: int | None = None,
        tenant: str = "",
    ) -> None:
        """With `scored_alternatives`, the prompt is scored, with so many alternatives for each token."""
        self.key = key
        self.priority = priority
        self.party = Party(priority, tenant)
        self.prompt_length = len(prompt)
        self.most_slots = len(prompt) + max_tokens - 1
        """The last generated token is never fed to the model."""
        self.message_starts = tuple(message_starts)
        """The positions at which the text of each of the prompt's messages starts, but for the first."""
        self.scored = None if scored_alternatives is None else ScoredPrompt(prompt, salt, scored_alternatives)

        self.tokens = prompt
        """The prompt, then what has been generated. The array is replaced as it grows, and never changed."""
        self.salt = salt
        """Only sequences with the same salt share prefixes. None shares nothing."""
        self.inexact = False
        """Whether it may go on from a checkpoint of other numerics."""
        self.usage = TokenUsage(len(prompt))
        self._buffer = prompt
        """Its tokens, and room for more."""

    def append(self, token: int) -> None:
        length = len(self.tokens)
        if length == len(self._buffer):
            self._buffer = np.concatenate([self.tokens, np.empty(ROOM_AHEAD, np.int32)])
        self._buffer[length] = token
        self.tokens = self._buffer[: length + 1]

    @property
    def likely_further_tokens(self) -> int:
        """A guess: an answer goes on for as long again as it has, and for a few words at least."""
        generated = len(self.tokens) - self.prompt_length
        return min(self.most_slots + 1 - len(self.tokens), max(generated, SHORT_ANSWER))

    def skippable(self, scores: ScoreCache) -> int:
        """The most tokens that the cache may spare it. The last always runs, and so does a row that is to be scored."""
        unscored = self.scored.catch_up(scores) if self.scored else None
        return len(self.tokens) - 1 if unscored is None else unscored

    def fork(self, key: int) -> "Sequence":
        """Another answer to the prompt that this one has just computed."""
        max_tokens = self.most_slots - self.prompt_length + 1
        return self._relative(key, self.tokens, max_tokens, computed=len(self.tokens))

    def probe(self, key: int, start: int, tokens: Iterable[int]) -> "Sequence":
        """A sequence that has these tokens behind this one's first `start`, and ends with their logits."""
        return self._relative(key, np.concatenate([self.tokens[:start], as_tokens(tokens)]), 1, computed=start)

    def make_inexact(self) -> None:
        """Gives it a salt that no exact sequence has, so that none ever reads its state."""
        self.inexact = True
        self.salt = f"\0inexact {self.salt}"

    def _relative(self, key: int, prompt: Tokens, max_tokens: int, computed: int) -> "Sequence":
        other = Sequence(key, prompt, max_tokens, self.priority, self.salt, tenant=self.party.tenant)
        other.inexact = self.inexact
        other.usage.note_forked(computed)
        return other
