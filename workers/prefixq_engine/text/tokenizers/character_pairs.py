"""BPE over characters, with byte fallback and no cutting into words (`tokenizer.ggml.model` is `gemma4`)."""

import re

from tokenizers import Tokenizer, models

from prefixq_engine.text.tokenizers.byte_pairs import usable_merges
from prefixq_engine.text.tokenizers.lazy_encoder import LazyEncoder
from prefixq_engine.text.tokenizers.sentence_pieces import SPACE
from prefixq_engine.text.tokenizers.token_cache import token_cache

LINES = re.compile(r"[^\n]+|\n+")


class CharacterPairs:
    def __init__(self, ids: dict[str, int], merges: list[str]) -> None:
        self._encoder = LazyEncoder(lambda: Tokenizer(models.BPE(ids, usable_merges(ids, merges), byte_fallback=True)))
        self._line_breaks = {text: [index] for text, index in ids.items() if not text.strip("\n")}
        self._lines = token_cache(self._encode_line)  # Lines that prompts share are tokenised once.

    def encode(self, text: str) -> list[int]:
        ids = []
        for line in LINES.findall(text.replace(" ", SPACE)):
            ids += self._lines[line]
        return ids

    def _encode_line(self, line: str) -> list[int]:
        """A run of line breaks that the vocabulary has is one token, whatever the merges say."""
        if line in self._line_breaks:
            return self._line_breaks[line]
        return self._encoder.encode(line)

    def spell(self, token: str) -> bytes:
        return token.replace(SPACE, " ").encode()
