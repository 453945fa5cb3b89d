"""What was computed lately, whether or not it is still cached. It is how a miss is noticed and explained."""

from collections import deque
from enum import StrEnum

from prefixq_engine.cache.prompt_trie import Entry, Fork, PromptTrie
from prefixq_engine.tokens import Tokens

MOST_SEQUENCES = 50_000
MOST_TOKENS = 8_000_000


class Miss(StrEnum):
    """Why tokens that earlier work had computed were computed again."""

    EVICTED = "evicted"
    """Their keys and values had made room for newer prompts."""
    NO_SNAPSHOT = "no_snapshot"
    """They lie between the last snapshot and a fork that nothing had announced."""
    OVER_BUDGET = "over_budget"
    """A snapshot that would have saved them was given up for lack of memory."""
    CHECKPOINT_FAILED = "checkpoint_failed"
    """Their checkpoint was damaged, gone or out of reach."""


class History:
    def __init__(self) -> None:
        self._trie = PromptTrie()
        self._entries: deque[Entry] = deque()

    def add(self, salt: str, tokens: Tokens) -> None:
        self._entries.append(self._trie.add(salt, tokens))
        while len(self._entries) > MOST_SEQUENCES or self._trie.size > MOST_TOKENS:
            self._trie.remove(self._entries.popleft())

    def forks(self, salt: str | None, tokens: Tokens) -> list[Fork]:
        return list(self._trie.forks(salt, tokens))
