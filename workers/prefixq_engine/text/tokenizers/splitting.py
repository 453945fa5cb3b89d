"""How each family of byte-level BPE tokenizers cuts text into words, by its `tokenizer.ggml.pre` name.

The patterns are applied in turn, each to the pieces that the one before left.
"""

from dataclasses import dataclass

DIGIT = r"\p{N}"
THREE_DIGITS = r"\p{N}{1,3}"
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
    composes: bool = False
    """The original tokenizer first normalises text to NFC. A GGUF file does not record that."""


_FAMILIES = {
    "gpt-2 phi-2 mellum gigachat a.x-4.0 exaone4 jais trillion granite-docling": Splitting((GPT2_WORDS,)),
    "olmo mpt": Splitting((GPT2_WORDS,), composes=True),
    "smollm starcoder refact codeshell exaone minerva-7b mellum2": Splitting((DIGIT, GPT2_WORDS)),
    "command-r": Splitting((DIGIT, GPT2_WORDS), composes=True),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 pixtral midm-2.0 lfm2 jina-v5-nano": Splitting(
        (_words(THREE_DIGITS),), whole_words=True, adds_bos=True
    ),
    "smaug-bpe dbrx glm4 chatglm-bpe": Splitting((_words(THREE_DIGITS),)),
    "qwen2 deepseek-r1-qwen f2llmv2": Splitting((_words(DIGIT),), composes=True),
    "stablelm2 megrez kormo hunyuan solar-open grok-2": Splitting((_words(DIGIT),)),
    "qwen35": Splitting(
        (rf"{_CONTRACTION}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}",),
        composes=True,
    ),
    "tekken": Splitting((_cased_words("", DIGIT),), whole_words=True, adds_bos=True),
    "gpt-4o llama4 kanana2 talkie minimax-m2": Splitting((_cased_words(f"{_CONTRACTION}?", THREE_DIGITS),)),
    "deepseek-coder": Splitting(
        (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+", DIGIT)
    ),
}
SPLITTINGS = {name: splitting for names, splitting in _FAMILIES.items() for name in names.split()}
