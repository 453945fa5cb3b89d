"""Real vocabularies against the original tokenizers. Each family runs only where its variable is set:

TOKENIZER_QWEN, TOKENIZER_GEMMA, TOKENIZER_LLAMA3 and TOKENIZER_GPT_OSS each name a model's tokenizer.json. With
VOCABULARY_QWEN and so on, a GGUF file of that model gives our vocabulary. Otherwise it is made from the tokenizer.json.
"""

import json
import os
import random
import unicodedata
from pathlib import Path

import pytest
from tokenizers import Tokenizer as Original

from prefixq_engine.text.tokenizers.tokenizer import Tokenizer
from prefixq_engine.weights.gguf_file import read_gguf

FAMILIES = {"QWEN": "qwen2", "GEMMA": None, "LLAMA3": "llama-bpe", "GPT_OSS": "gpt-4o"}
"""Each one's `tokenizer.ggml.pre`. Gemma 3 has SentencePiece."""
SENTENCES = [
    "I'm sure WE'LL pay the nurse's $1,234,567.89 bill by 2026-03-01, won't we?",
    "Die Straßenbahn fährt über die Brücke. L'élève naïve a déjà répondu : « Ça va ! »",
    "Tiếng Việt có nhiều dấu thanh. İstanbul'da çalışıyorum.",  # noqa: RUF001
    "Съешь же ещё этих мягких булок. Καλημέρα κόσμε.",
    "مَرْحَبًا بالعالم ١٢٣. שָׁלוֹם עוֹלָם",
    "नमस्ते दुनिया, ज़रा सुनिए। আমার বা\u09dcি ঢাকা\u09df। வணக்கம் உலகம்",
    "ภาษาไทยไม่มีช่องว่างระหว่างคำ",
    "今天天气很好。\u3000東京でコーヒーを飲みました。한국어 문장입니다.",
    "🦙 👩\u200d👩\u200d👧 ½ \u212b ﬁ \u00a0\u2028\x00",
    "<table><tr><td>a</td></tr></table> <s>old</s> https://example.org/a/b?c=1&d=%20",
    'int main() {\r\n\tfor (i = 0; i<10; ++i)   puts("a\\n"); // camelCase HTTPServer\r\n}\n\n\n',
]


def texts():
    sources = sorted(Path(__file__).parents[2].glob("workers/prefixq_engine/backends/cpu/**/*.[chp]*"))
    code = [path.read_text() for path in sources if path.suffix in (".c", ".h", ".py")]
    decomposed = [unicodedata.normalize("NFD", sentence) for sentence in SENTENCES]
    fragments = [*" ".join(SENTENCES + decomposed).split(" "), *[" "] * 60, "  ", " " * 40, "\n", "\n\n", "\t"]
    chooser = random.Random(0)
    mixed = ["".join(chooser.choices(fragments, k=chooser.randint(1, 20))) for _ in range(2000)]
    return [*SENTENCES, *decomposed, *code, *mixed, " ".join(mixed)]


def metadata_from(described, pre):
    """The `tokenizer.*` metadata of a GGUF file with this tokenizer.json."""
    added = described["added_tokens"]
    ids = described["model"]["vocab"] | {token["content"]: token["id"] for token in added}
    spellings = {index: text for text, index in ids.items()}
    tokens = [spellings.get(index, f"[PAD{index}]") for index in range(max(spellings) + 1)]
    types = {token["id"]: 3 if token["special"] else 4 for token in added}
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in described["model"]["merges"]]
    fields = {"model": "gpt2", "pre": pre, "merges": merges}
    if pre is None:  # SentencePiece numbers its pieces by falling score.
        fields = {"model": "llama", "scores": [-float(index) for index in range(len(tokens))]}
        fields |= {"bos_token_id": ids["<bos>"], "eos_token_id": ids["<eos>"]}
        types |= {ids[f"<0x{byte:02X}>"]: 6 for byte in range(256)}
    fields |= {"tokens": tokens, "token_type": [types.get(index, 1) for index in range(len(tokens))]}
    return {f"tokenizer.ggml.{key}": value for key, value in fields.items()}


@pytest.mark.parametrize("family", FAMILIES)
def test_multilingual_text_and_code_get_the_original_tokenizers_ids(family):
    path = os.environ.get(f"TOKENIZER_{family}")
    if not path:
        pytest.skip(f"TOKENIZER_{family} names no tokenizer.json")
    original = Original.from_file(path)
    if model := os.environ.get(f"VOCABULARY_{family}"):
        ours = Tokenizer(read_gguf(Path(model)).metadata)
    else:
        ours = Tokenizer(metadata_from(json.loads(Path(path).read_text()), FAMILIES[family]))
    for text in texts():
        assert ours.encode(text, add_bos=False).tolist() == original.encode(text, add_special_tokens=False).ids, text
