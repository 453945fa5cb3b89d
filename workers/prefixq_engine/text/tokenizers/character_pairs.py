"""BPE over characters, with byte fallback and no cutting into words (`tokenizer.ggml.model` is `gemma4`)."""

import re
from functools import lru_cache

from tokenizers import Tokenizer, models

from prefixq_engine.text.tokenizers.byte_pairs import usable_merges
from prefixq_engine.text.tokenizers.sentence_pieces import SPACE

LINES = re.compile(r"[^\n]+|\n+")


class CharacterPairs:
    def __init__(self, ids: dict[str, int], merges: list[str]) -> None:
        self._tokenizer = Tokenizer(models.BPE(ids, usable_merges(ids, merges), byte_fallback=True))
        self._line_breaks = {text: [index] for text, index in ids.items() if not text.strip("\n")}
        self._remembered = lru_cache(maxsize=1024)(self._encode_line)  # A rubric's lines are tokenised once.

    def encode(self, text: str) -> list[int]:
        return [index for line in LINES.findall(text.replace(" ", SPACE)) for index in self._remembered(line)]

    def _encode_line(self, line: str) -> list[int]:
        return self._line_breaks.get(line) or self._tokenizer.encode_batch_fast([line], add_special_tokens=False)[0].ids

    def spell(self, token: str) -> bytes:
        return token.replace(SPACE, " ").encode()
