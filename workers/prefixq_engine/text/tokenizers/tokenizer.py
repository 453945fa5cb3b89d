"""Text to token ids and back, built from a GGUF's `tokenizer.*` metadata alone."""

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from itertools import groupby
from typing import Any, Protocol

import numpy as np
from gguf import TokenType

from prefixq_engine.errors import ModelError, PromptError
from prefixq_engine.text.tokenizers.byte_pairs import BytePairs
from prefixq_engine.text.tokenizers.character_pairs import CharacterPairs
from prefixq_engine.text.tokenizers.sentence_pieces import SentencePieces
from prefixq_engine.text.tokenizers.splitting import SPLITTINGS
from prefixq_engine.tokens import Tokens, as_tokens

END_MARKERS = frozenset(
    {
        "<|im_end|>",
        "<|endoftext|>",
        "<|eot_id|>",
        "<|eom_id|>",
        "<|end_of_text|>",
        "<|end|>",
        "<end_of_turn>",
        "<end_of_utterance>",
        "<turn|>",
        "<|tool_response>",
        "<|END_OF_TURN_TOKEN|>",
        "<eos>",
        "</s>",
        "<EOT>",
        "<\uff5cend\u2581of\u2581sentence\uff5c>",
    }
)
"""These end generation wherever the vocabulary has them as control tokens, whatever it declares as its EOS."""
ALWAYS_VISIBLE = ("<tool_call>", "</tool_call>")
"""Some conversions make control tokens of these, and tool calls would vanish."""


class _Encoding(Protocol):
    def encode(self, text: str) -> list[int]:
        """The ids of a span that holds no special token."""

    def spell(self, token: str) -> bytes:
        """The bytes that an ordinary vocabulary entry stands for."""


class Tokenizer:
    def __init__(self, metadata: Mapping[str, Any]) -> None:
        fields = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
        if not fields.get("tokens"):
            raise ModelError("the model file has no vocabulary (tokenizer.ggml.tokens); convert it again")
        self._texts: list[str] = fields["tokens"]
        self._types: list[int] = list(fields.get("token_type") or [TokenType.NORMAL] * len(self._texts))
        ids = {text: index for index, text in enumerate(self._texts)}
        for text in ALWAYS_VISIBLE:
            if text in ids and self._types[ids[text]] == TokenType.CONTROL:
                self._types[ids[text]] = TokenType.USER_DEFINED

        self._encoding: _Encoding
        self.space_prefix = False
        """Whether encoding puts a space before a text, which is then no part of a reply."""
        if fields.get("model") == "llama":
            self.space_prefix, adds_bos = fields.get("add_space_prefix", True), True
            self._encoding = SentencePieces(ids, fields.get("scores") or [0.0] * len(self._texts), self.space_prefix)
            fields = {"bos_token_id": 1, "eos_token_id": 2} | fields
        elif fields.get("model") == "gemma4" or fields.get("pre") == "gemma4":
            self._encoding, adds_bos = CharacterPairs(ids, fields.get("merges", [])), True
            fields["add_bos_token"] = True  # Early conversions say false, and the model is lost without it.
        elif fields.get("model") == "gpt2":
            if (splitting := SPLITTINGS.get(fields.get("pre", ""))) is None:
                raise ModelError(
                    f"tokenizer.ggml.pre is {fields.get('pre')!r}, which is not supported; "
                    f"use a GGUF with one of: {', '.join(sorted(SPLITTINGS))}"
                )
            self._encoding, adds_bos = BytePairs(ids, fields.get("merges", []), splitting), splitting.adds_bos
        else:
            raise ModelError(f"tokenizer.ggml.model is {fields.get('model')!r}; supported: gpt2, llama, gemma4")

        declared = {role: fields.get(f"{role}_token_id", -1) for role in ("bos", "eos", "eot", "eom")}
        declared = {role: index for role, index in declared.items() if 0 <= index < len(self._texts)}
        self.marker_texts = {f"{role}_token": self._texts[index] for role, index in declared.items()}
        self._bos = declared.pop("bos", None)
        self._adds_bos = self._bos is not None and fields.get("add_bos_token", adds_bos)
        special = (TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN)
        self._special = {text: index for text, index in ids.items() if text and self._types[index] in special}
        # Gemma, which has <eos>, has </s> as one of many HTML tags.
        markers = END_MARKERS - {"</s>"} if "<eos>" in self._special else END_MARKERS
        self.end_tokens = frozenset(declared.values()) | {self._special[text] for text in markers & set(self._special)}
        self.suppressed: list[int] = [index for index in fields.get("suppress_tokens", []) if 0 <= index < len(self)]
        """Tokens that the model must not generate, such as the placeholders of images."""
        self._special |= {self._texts[index]: index for index in self.end_tokens if self._texts[index] in END_MARKERS}
        self._special_pattern = re.compile(f"({_longest_of(sorted(self._special)) or '(?!)'})")
        self._longest_token = max(map(len, self._texts))
        # A rubric that every line of a batch repeats is one span, so it is tokenised once.
        self._encode_span = lru_cache(maxsize=256)(lambda span: as_tokens(self._encoding.encode(span)))

    def __len__(self) -> int:
        return len(self._texts)

    def encode(self, text: str, *, add_bos: bool = True) -> Tokens:
        """Special tokens in the text become their ids. A BOS that the text brings is not added again."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise PromptError(
                f"The prompt holds a lone surrogate (U+{ord(text[error.start]):04X}), which is half of a character. "
                "Remove it, or cut the text between characters."
            ) from None
        parts = [
            as_tokens([self._special[part]]) if index % 2 else self._encode_span(part)
            for index, part in enumerate(self._special_pattern.split(text))
            if part
        ]
        if add_bos and self._adds_bos and not (parts and parts[0][:1].tolist() == [self._bos]):
            parts.insert(0, np.array([self._bos], np.int32))
        return np.concatenate(parts) if parts else as_tokens([])

    def encode_fragment(self, text: str) -> list[int]:
        """Text in the middle of an answer: it gets no BOS, and no space before it."""
        if not self.space_prefix:
            return list(self.encode(text, add_bos=False).tolist())
        return list(self.encode("\n" + text, add_bos=False).tolist()[len(self._encode_span("\n")) :])

    def special(self, text: str) -> int | None:
        return self._special.get(text)

    def fewest_tokens(self, text: str) -> int:
        """A bound that costs nothing, to refuse a huge prompt without tokenising it."""
        return len(text) // self._longest_token

    def spelling(self, token: int) -> bytes:
        """A token's bytes, control tokens included."""
        if token >= len(self._texts):  # Embeddings may be padded beyond the vocabulary.
            return b""
        text, kind = self._texts[token], self._types[token]
        if kind == TokenType.BYTE:
            return bytes([int(text[3:5], 16)])
        return self._encoding.spell(text) if kind == TokenType.NORMAL else text.encode()

    def visible(self, token: int) -> bytes:
        """What a token adds to an answer: nothing, if it is a control token."""
        hidden = (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.UNUSED)
        if token in self.end_tokens or token >= len(self._texts) or self._types[token] in hidden:
            return b""
        return self.spelling(token)

    def decode(self, tokens: Iterable[int]) -> str:
        return b"".join(map(self.visible, tokens)).decode(errors="replace")


def _longest_of(texts: list[str]) -> str:
    """A pattern for the longest of these sorted texts, shaped as a trie: there may be thousands."""
    if len(texts) == 1:
        return re.escape(texts[0])
    branches = [
        re.escape(first) + _longest_of([text[1:] for text in group]) if first else ""
        for first, group in groupby(texts, key=lambda text: text[:1])
    ]
    return f"(?:{'|'.join(reversed(branches))})" if branches else ""
