"""Score-driven SentencePiece with byte fallback (`tokenizer.ggml.model` is `llama`).

The best-scoring adjacent pair merges first, and the leftmost among equals. A list of merges, as the tokenizers
library needs it, cannot express that tie, which decides how runs of spaces are cut.
"""

import heapq
import re
from collections.abc import Iterable
from itertools import pairwise

from prefixq_engine.text.tokenizers.token_cache import token_cache

SPACE = "\u2581"
CACHED_WORD_LENGTH = 64
"""The tokens of shorter words are cached."""


class SentencePieces:
    def __init__(self, ids: dict[str, int], scores: list[float], space_prefix: bool, unknown: int) -> None:
        self._ids = ids
        self._scores = scores
        self._prefix = SPACE if space_prefix else ""
        self._unknown = unknown
        self._word_start = _word_start(ids)
        self._words = token_cache(self._encode_word)

    def encode(self, text: str) -> list[int]:
        ids: list[int] = []
        for word in self._word_start.split(self._prefix + text.replace(" ", SPACE)):
            ids += self._words[word] if len(word) < CACHED_WORD_LENGTH else self._encode_word(word)
        return ids

    def spell(self, token: str) -> bytes:
        return token.replace(SPACE, " ").encode()

    def _encode_word(self, word: str) -> list[int]:
        ids = []
        for piece in self._merge(word):
            if piece in self._ids:
                ids.append(self._ids[piece])
            else:
                ids += [self._ids.get(f"<0x{byte:02X}>", self._unknown) for byte in piece.encode()]
        return ids

    def _merge(self, word: str) -> list[str]:
        """Starts with one piece for each character, and merges neighbours until no pair is in the vocabulary."""
        length = len(word)
        # A piece is known by its start. Its end becomes 0 once it is merged into its left neighbour.
        ends = list(range(1, length + 1))
        previous = list(range(-1, length))
        queue: list[tuple[float, int, int, int]] = []  # The negated score, both pieces, and the right one's end.

        def offer(left: int, right: int) -> None:
            if left < 0 or right >= length:
                return
            index = self._ids.get(word[left : ends[right]])
            if index is not None:
                heapq.heappush(queue, (-self._scores[index], left, right, ends[right]))

        for start in range(1, length):
            offer(start - 1, start)
        while queue:
            _, left, right, end = heapq.heappop(queue)
            if ends[left] == right and ends[right] == end:  # Neither piece has changed since the offer.
                ends[left] = end
                ends[right] = 0
                previous[end] = left
                offer(previous[left], left)
                offer(left, end)
        return [word[start:end] for start, end in enumerate(ends) if end]


def _word_start(vocabulary: Iterable[str]) -> re.Pattern[str]:
    """Matches before each space that no merge can cross, because no token has the character before it there."""
    before_space = {SPACE}
    for token in vocabulary:
        if SPACE in token[1:]:
            before_space.update(left for left, right in pairwise(token) if right == SPACE)
    characters = re.escape("".join(sorted(before_space)))
    return re.compile(f"(?<![{characters}])(?={SPACE})")
