"""What was computed lately, whether or not it is still cached. It is how a miss is noticed and explained."""

from collections import deque

from prefixq_engine.cache.prompt_trie import Entry, Fork, PromptTrie
from prefixq_engine.tokens import Tokens

MOST_SEQUENCES = 50_000
MOST_TOKENS = 8_000_000


class History:
    def __init__(self) -> None:
        self._trie = PromptTrie()
        self._entries: deque[Entry] = deque()

    def add(self, salt: str, tokens: Tokens) -> None:
        """Remembers a computed sequence, and forgets the oldest ones beyond the limits."""
        self._entries.append(self._trie.add(salt, tokens))
        while len(self._entries) > MOST_SEQUENCES or self._trie.size > MOST_TOKENS:
            self._trie.remove(self._entries.popleft())

    def forks(self, salt: str | None, tokens: Tokens) -> list[Fork]:
        """Where remembered sequences part from this one, in order."""
        return list(self._trie.forks(salt, tokens))
