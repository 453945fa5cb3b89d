"""Text to token ids and back, built from a GGUF's `tokenizer.*` metadata alone."""

import unicodedata
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any, Protocol

import numpy as np
from gguf import TokenType
from tokenizers import normalizers

from prefixq_engine.errors import ModelError, PromptError
from prefixq_engine.text.bounded_cache import BoundedCache
from prefixq_engine.text.call_formats import CALL_MARKERS, HARMONY_MARKERS
from prefixq_engine.text.tokenizers.byte_pairs import BytePairs
from prefixq_engine.text.tokenizers.character_pairs import CharacterPairs
from prefixq_engine.text.tokenizers.end_tokens import declared_end_tokens, end_markers
from prefixq_engine.text.tokenizers.fields import read_fields
from prefixq_engine.text.tokenizers.sentence_pieces import SentencePieces
from prefixq_engine.text.tokenizers.special_tokens import SpecialTokens
from prefixq_engine.text.tokenizers.splitting import SPLITTINGS
from prefixq_engine.text.tokenizers.token_cache import CACHE_BYTES
from prefixq_engine.tokens import Tokens, as_tokens

ALWAYS_CONTROL = ("<start_of_turn>", "<|START_RESPONSE|>", "<|END_RESPONSE|>")
"""Some conversions type these as text, and they would be cut into pieces in a prompt, or show in an answer."""
SPECIAL_TYPES = (TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN)
"""Such a token's text becomes its id wherever it stands."""
HIDDEN_TYPES = (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.UNUSED)
"""Such a token adds nothing to an answer's text."""
SHORT_TEXT = 1 << 18
"""In characters. Tokenising takes hundreds of bytes for each, so a longer text is first counted in blocks."""
COUNTED_BLOCK = 1 << 14
TOKENS_PER_CUT = 64
"""Far more than a text gains by being cut in one place."""
ALWAYS_ALLOWED_CHARACTERS = 1 << 20
MOST_CHARACTERS_PER_TOKEN = 16
APPENDED_TOKENS = "tokenizer.prefixq.appended_token_ids"
"""Our converter's key for what follows a text. llama.cpp's makes that token the EOS, which chat templates then see."""


class _Encoding(Protocol):
    def encode(self, text: str) -> list[int]:
        """The ids of a span that holds no special token."""

    def spell(self, token: str) -> bytes:
        """The bytes that an ordinary vocabulary entry stands for."""


class Tokenizer:
    def __init__(self, metadata: Mapping[str, Any]) -> None:
        """Raises ModelError if the file has no vocabulary, or a kind of tokenizer that is not supported."""
        fields = read_fields(metadata)
        self._texts: list[str] = fields["tokens"]
        self._longest_token = max(map(len, self._texts))
        ids = {text: index for index, text in enumerate(self._texts)}
        self._types = _read_types(fields, ids)

        declared = _read_declared_tokens(fields)
        self.marker_texts = {f"{role}_token": self._texts[index] for role, index in declared.items()}
        """For chat templates: `bos_token`, `eos_token` and so on."""
        self._bos = declared.get("bos")
        end = [declared["eos"]] if fields.get("add_eos_token") and "eos" in declared else []
        self.appended = as_tokens(fields.get(APPENDED_TOKENS, end))
        """What follows a text that is embedded. `encode` leaves it out, since an answer goes on from a prompt."""

        special = {text: index for text, index in ids.items() if text and self._types[index] in SPECIAL_TYPES}
        declared_ends = declared_end_tokens(fields)
        marked_ends = {text: ids[text] for text in end_markers(fields, ids)}
        self.end_tokens = frozenset(declared_ends | set(marked_ends.values()))
        """Each of these ends an answer."""
        for text, index in marked_ends.items():  # A file may type them as normal.
            if text != "</s>" or index in declared_ends:  # In Qwen's vocabulary, that is an ordinary word.
                special[text] = index
        control = {index for index in special.values() if self._types[index] in HIDDEN_TYPES or index == self._bos}
        self.special_tokens = SpecialTokens(special, control | self.end_tokens)

        self.space_prefix: bool = fields.get("model") == "llama" and fields["add_space_prefix"]
        """Whether encoding puts a space before a text, which is then no part of a reply."""
        for marker in self.special_tokens.markers:  # Or merges could make a marker of text that only spells it.
            del ids[marker]
        self._encoding, adds_bos = _read_encoding(fields, ids, self.space_prefix)
        self._composes = fields["model"] == "gpt2" and SPLITTINGS[fields["pre"]].composes
        self._adds_bos = adds_bos and self._bos is not None
        # A span that every prompt of a batch repeats is tokenised once.
        self._spans = BoundedCache(self._encode_span, lambda _, tokens: tokens.nbytes, CACHE_BYTES)
        self._special_arrays = {text: as_tokens([index]) for text, index in special.items()}
        self._spell = lru_cache(maxsize=1 << 14)(self._encoding.spell)
        self.visible = lru_cache(maxsize=1 << 14)(self._visible)
        """What a token adds to an answer: nothing, if it is a control token."""

        self.suppressed: list[int] = [index for index in fields.get("suppress_tokens", []) if 0 <= index < len(self)]
        """Tokens that the model must not generate, such as the placeholders of images."""

    def __len__(self) -> int:
        return len(self._texts)

    def encode(self, text: str, *, add_bos: bool = True, verbatim: bool = False) -> Tokens:
        """Special tokens in the text become their ids, unless they are escaped. A text's own BOS is not added again.

        The text is composed to NFC if the original tokenizer does so, unless its tokens must spell it `verbatim`.
        Raises PromptError for a lone surrogate.
        """
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise PromptError(
                f"The prompt holds a lone surrogate (U+{ord(text[error.start]):04X}), which is half of a character. "
                "Remove it, or cut the text between characters."
            ) from None
        parts = []
        for index, span in enumerate(self.special_tokens.split(text)):
            if index % 2:  # `split` gives ordinary text and special tokens in turn.
                parts.append(self._special_arrays[span])
            elif span:
                parts.append(self._spans[_composed(span) if self._composes and not verbatim else span])
        if add_bos and self._adds_bos:
            first_token = parts[0][:1].tolist() if parts else []
            if first_token != [self._bos]:
                parts.insert(0, np.array([self._bos], np.int32))
        return np.concatenate(parts) if parts else as_tokens([])

    def encode_fragment(self, text: str, *, parse_special: bool = True, verbatim: bool = True) -> list[int]:
        """The tokens of text in the middle of an answer: it gets no BOS, and no space before it.

        Without `parse_special`, the markers that it spells stay text. `verbatim` is as for `encode`.
        """
        if not parse_special:
            text, _ = self.special_tokens.escaped(text)
        if not self.space_prefix:
            return list(self.encode(text, add_bos=False, verbatim=verbatim).tolist())
        # A line break takes the space, and its tokens are then dropped.
        tokens = self.encode("\n" + text, add_bos=False, verbatim=verbatim)
        return list(tokens[len(self._spans["\n"]) :].tolist())

    def _encode_span(self, span: str) -> Tokens:
        return as_tokens(self._encoding.encode(span.replace(self.special_tokens.escape, "")))

    def special(self, text: str) -> int | None:
        """The id of the special token that is spelt so, if there is one."""
        return self.special_tokens.ids.get(text)

    def fewest_tokens(self, text: str, room: int) -> int:
        """A lower bound that takes little memory, to refuse a huge prompt without tokenising all of it.

        It stops counting beyond `room`. Raises PromptError as `encode` does, and for a text that might fit but is
        too long to tokenise, as megabytes of spaces are.
        """
        text = text.replace(self.special_tokens.escape, "")  # An escaped marker has no fewer tokens than a real one.
        fewest = len(text) // self._longest_token
        if fewest > room or len(text) <= SHORT_TEXT:
            return fewest
        counted = 0
        for start in range(0, len(text), COUNTED_BLOCK):
            counted += len(self.encode(text[start : start + COUNTED_BLOCK], add_bos=False)) - TOKENS_PER_CUT
            if counted > room:
                return counted
        most_characters = max(ALWAYS_ALLOWED_CHARACTERS, MOST_CHARACTERS_PER_TOKEN * room)
        if len(text) > most_characters:
            message = f"The prompt has {len(text):,} characters, and this model takes {most_characters:,}."
            raise PromptError(f"{message} Remove its padding, or shorten it.", "context_length_exceeded")
        return fewest

    def spelling(self, token: int) -> bytes:
        """A token's bytes, control tokens included."""
        if token >= len(self._texts):  # Embeddings may be padded beyond the vocabulary.
            return b""
        text = self._texts[token]
        kind = self._types[token]
        if kind == TokenType.BYTE:
            return bytes([int(text[3:5], 16)])  # Its text is like <0x0A>.
        return self._spell(text) if kind == TokenType.NORMAL else text.encode()

    def _visible(self, token: int) -> bytes:
        if token in self.end_tokens or token >= len(self._texts) or self._types[token] in HIDDEN_TYPES:
            return b""
        return self.spelling(token)

    def decode(self, tokens: Iterable[int]) -> str:
        """The visible text. Bytes that are not UTF-8 become U+FFFD."""
        return b"".join(map(self.visible, tokens)).decode(errors="replace")


def _composed(text: str) -> str:
    """Returns the text in NFC. Python's own `normalize` takes quadratic time for a long run of combining marks."""
    if unicodedata.is_normalized("NFC", text):
        return text
    return str(normalizers.NFC().normalize_str(text))


def _read_types(fields: Mapping[str, Any], ids: dict[str, int]) -> list[int]:
    types = list(fields.get("token_type") or [TokenType.NORMAL] * len(fields["tokens"]))
    for text in CALL_MARKERS:
        if text in ids and types[ids[text]] == TokenType.CONTROL:
            types[ids[text]] = TokenType.USER_DEFINED
    for text in ALWAYS_CONTROL:
        if text in ids:
            types[ids[text]] = TokenType.CONTROL
    if all(text in ids for text in HARMONY_MARKERS):  # As text, a format would let them into its strings.
        for text in HARMONY_MARKERS:
            types[ids[text]] = TokenType.CONTROL
    return types


def _read_encoding(fields: Mapping[str, Any], ids: dict[str, int], space_prefix: bool) -> tuple[_Encoding, bool]:
    """The file's way to encode ordinary text, and whether a prompt begins with a BOS."""
    model = fields.get("model")
    merges = fields.get("merges", [])
    if model == "llama":
        scores = fields.get("scores") or [0.0] * len(fields["tokens"])
        unknown = fields["tokens"].index("<unk>") if "<unk>" in fields["tokens"] else 0
        return SentencePieces(ids, scores, space_prefix, unknown), fields.get("add_bos_token", True)
    if model == "gemma4":
        if not merges:
            raise ModelError("the model file has Gemma 4's tokenizer without tokenizer.ggml.merges; convert it again")
        # Early conversions say that it takes no BOS, and the model is lost without one.
        return CharacterPairs(ids, merges), True
    if model != "gpt2":
        raise ModelError(f"tokenizer.ggml.model is {model!r}; supported: gpt2, llama, gemma4")
    splitting = SPLITTINGS.get(fields.get("pre", ""))
    if splitting is None:
        raise ModelError(
            f"tokenizer.ggml.pre is {fields.get('pre')!r}, which is not supported; "
            f"use a GGUF with one of: {', '.join(sorted(SPLITTINGS))}"
        )
    return BytePairs(ids, merges, splitting), fields.get("add_bos_token", splitting.adds_bos)


def _read_declared_tokens(fields: Mapping[str, Any]) -> dict[str, int]:
    """The ids that the file gives for the beginning of a sequence, and the end of a sequence, turn or message."""
    declared = {role: fields.get(f"{role}_token_id", -1) for role in ("bos", "eos", "eot", "eom")}
    return {role: index for role, index in declared.items() if 0 <= index < len(fields["tokens"])}
