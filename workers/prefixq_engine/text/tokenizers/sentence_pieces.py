"""Score-driven SentencePiece with byte fallback (`tokenizer.ggml.model` is `llama`).

The best-scoring adjacent pair merges first, and the leftmost among equals. A list of merges, as the tokenizers
library needs it, cannot express that tie, which decides how runs of spaces are cut.
"""

import heapq
import re
from functools import lru_cache

SPACE = "\u2581"


class SentencePieces:
    def __init__(self, ids: dict[str, int], scores: list[float], space_prefix: bool) -> None:
        self._ids = ids
        self._scores = scores
        self._prefix = SPACE if space_prefix else ""
        # Nothing merges across a space unless some token has the character before it, so words can be remembered.
        joining = {SPACE} | {token[at - 1] for token in ids for at in _positions(token, SPACE) if at}
        self._word_start = re.compile(f"(?<![{re.escape(''.join(sorted(joining)))}])(?={SPACE})")
        self._remembered_word = lru_cache(maxsize=1 << 16)(self._encode_word)

    def encode(self, text: str) -> list[int]:
        ids: list[int] = []
        for word in self._word_start.split(self._prefix + text.replace(" ", SPACE)):
            ids += self._remembered_word(word) if len(word) < 64 else self._encode_word(word)
        return ids

    def spell(self, token: str) -> bytes:
        return token.replace(SPACE, " ").encode()

    def _encode_word(self, word: str) -> list[int]:
        length = len(word)
        ends = list(range(1, length + 1))  # By a piece's start; 0 once it is merged into its left neighbour.
        previous = list(range(-1, length))
        queue: list[tuple[float, int, int, int]] = []

        def offer(left: int, right: int) -> None:
            if left >= 0 and right < length and (index := self._ids.get(word[left : ends[right]])) is not None:
                heapq.heappush(queue, (-self._scores[index], left, right, ends[right]))

        for start in range(1, length):
            offer(start - 1, start)
        while queue:
            _, left, right, end = heapq.heappop(queue)
            if ends[left] == right and ends[right] == end:
                ends[left], ends[right], previous[end] = end, 0, left
                offer(previous[left], left)
                offer(left, end)

        ids = []
        for piece in (word[start:end] for start, end in enumerate(ends) if end):
            names = [piece] if piece in self._ids else [f"<0x{byte:02X}>" for byte in piece.encode()]
            ids += [self._ids.get(name, self._ids.get("<unk>", 0)) for name in names]
        return ids


def _positions(text: str, character: str) -> list[int]:
    return [at for at, found in enumerate(text) if found == character] if character in text[1:] else []
