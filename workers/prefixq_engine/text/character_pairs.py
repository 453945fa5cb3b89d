"""BPE over characters, with byte fallback and no cutting into words (`tokenizer.ggml.model` is `gemma4`)."""

import re

from tokenizers import Tokenizer, models

from prefixq_engine.text.byte_pairs import usable_merges
from prefixq_engine.text.sentence_pieces import SPACE

LINES = re.compile(r"[^\n]+|\n+")


class CharacterPairs:
    def __init__(self, ids: dict[str, int], merges: list[str]) -> None:
        self._tokenizer = Tokenizer(models.BPE(ids, usable_merges(ids, merges), byte_fallback=True))
        self._line_breaks = {text: [index] for text, index in ids.items() if not text.strip("\n")}

    def encode(self, text: str) -> list[int]:
        parts = LINES.findall(text.replace(" ", SPACE))
        encoded = zip(parts, self._tokenizer.encode_batch_fast(parts, add_special_tokens=False), strict=True)
        return [index for part, encoding in encoded for index in self._line_breaks.get(part) or encoding.ids]

    def spell(self, token: str) -> bytes:
        return token.replace(SPACE, " ").encode()
