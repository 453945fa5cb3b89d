"""Byte-level BPE (`tokenizer.ggml.model` is `gpt2`), run by the tokenizers library."""

import re
from functools import partial

from tokenizers import Regex, Tokenizer, models, pre_tokenizers

from prefixq_engine.text.tokenizers.lazy_encoder import LazyEncoder
from prefixq_engine.text.tokenizers.splitting import Splitting
from prefixq_engine.text.tokenizers.token_cache import token_cache

CHUNK = 512
"""Long texts are cut at the first `WORD_EDGE` after so many characters, and the chunks' tokens are cached."""
WORD_EDGE = re.compile(r"(?<=[a-z]) [a-z]")
"""Every `Splitting` starts a new word here, whatever the text around it is."""

# Vocabularies spell each byte as a printable character: itself where possible, else one from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHERS = [byte for byte in range(256) if byte not in _PRINTABLE]
BYTE_OF = {chr(byte): bytes([byte]) for byte in _PRINTABLE}
BYTE_OF |= {chr(0x100 + index): bytes([byte]) for index, byte in enumerate(_OTHERS)}


def usable_merges(ids: dict[str, int], merges: list[str]) -> list[tuple[str, str]]:
    """The merges as pairs, without those that need a token which the vocabulary lacks."""
    pairs = []
    for merge in merges:
        gap = merge.find(" ", 1)  # The left token may itself be a space.
        left = merge[:gap]
        right = merge[gap + 1 :]
        if left in ids and right in ids and left + right in ids:
            pairs.append((left, right))
    return pairs


class BytePairs:
    def __init__(self, ids: dict[str, int], merges: list[str], splitting: Splitting) -> None:
        self._encoder = LazyEncoder(partial(_build_tokenizer, ids, merges, splitting))
        self._chunks = token_cache(self._encoder.encode)

    def encode(self, text: str) -> list[int]:
        """Texts that begin alike are cut into the same chunks, so a shared prefix is tokenised once."""
        ids = []
        start = 0
        while edge := WORD_EDGE.search(text, start + CHUNK, start + 4 * CHUNK):
            ids += self._chunks[text[start : edge.start()]]
            start = edge.start()
        return ids + self._encoder.encode(text[start:])

    def spell(self, token: str) -> bytes:
        return b"".join(BYTE_OF.get(character) or character.encode() for character in token)


def _build_tokenizer(ids: dict[str, int], merges: list[str], splitting: Splitting) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE(ids, usable_merges(ids, merges), ignore_merges=splitting.whole_words))
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    return tokenizer
