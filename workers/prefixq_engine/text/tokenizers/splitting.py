"""How each family of byte-level BPE tokenizers cuts text into words, by its `tokenizer.ggml.pre` name.

The patterns are applied in turn, each to the pieces that the one before left.
"""

from dataclasses import dataclass

DIGIT = r"\p{N}"
GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _words(number: str) -> str:
    """GPT-4's pattern, with a family's own pattern for numbers."""
    return rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|{number}|{_SYMBOLS}[\r\n]*|{_SPACES}"


def _cased_words(suffix: str, number: str) -> str:
    """GPT-4o's pattern, which also cuts where a capital follows a small letter."""
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return rf"{words}|{number}|{_SYMBOLS}[\r\n/]*|{_SPACES}"


@dataclass(frozen=True)
class Splitting:
    patterns: tuple[str, ...]
    whole_words: bool = False
    """A word that is in the vocabulary is one token, whatever the merges say."""
    adds_bos: bool = False
    """Applies where the file has no `add_bos_token`."""


_FAMILIES = {
    "gpt-2 phi-2 olmo mpt mellum": Splitting((GPT2_WORDS,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b": Splitting((DIGIT, GPT2_WORDS)),
    "llama-bpe llama3 llama-v3 falcon3 pixtral": Splitting((_words(r"\p{N}{1,3}"),), whole_words=True, adds_bos=True),
    "smaug-bpe dbrx": Splitting((_words(r"\p{N}{1,3}"),)),
    "qwen2 deepseek-r1-qwen stablelm2 megrez": Splitting((_words(DIGIT),)),
    "qwen35": Splitting(
        (rf"{_CONTRACTION}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}",)
    ),
    "tekken": Splitting((_cased_words("", DIGIT),), whole_words=True, adds_bos=True),
    "gpt-4o llama4": Splitting((_cased_words(f"{_CONTRACTION}?", r"\p{N}{1,3}"),)),
    "deepseek-coder": Splitting(
        (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+", DIGIT)
    ),
}
SPLITTINGS = {name: splitting for names, splitting in _FAMILIES.items() for name in names.split()}
