"""Tokenizers and chat templates against llama.cpp's. Runs only where these variables are set:

LLAMA_SERVER, a binary, and LLAMA_TEMPLATES, the folder models/templates of its source.
"""

import json
import os
import random
import unicodedata
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer as Trained
from tokenizers import models, normalizers, pre_tokenizers, trainers

from benchmarks.process import serving
from prefixq_engine.text.chat.template import ChatTemplate
from prefixq_engine.text.tokenizers.splitting import SPLITTINGS
from prefixq_engine.text.tokenizers.tokenizer import Tokenizer
from tests.support.tiny_models import gguf_parts, hf_model, write_gguf

pytestmark = pytest.mark.skipif("LLAMA_SERVER" not in os.environ, reason="LLAMA_SERVER names no binary to compare with")

FRAGMENTS = [
    *"the Word WORD camelCase I'm WE'LL don't 'S 7 42 2026 3.14159 . ?! ... / // ( ) {} _ - $".split(),
    *"é e\u0301 naïve Straße नमस्ते ภาษาไทย مرحبا 漢字 かな 한국어 🦙 ½ ٣ \u200d".split(),
    *(" ", " ", " ", "  ", "    ", "\t", "\n", "\n\n", "\n\n\n", "\r\n", "\u00a0", "\u3000"),
]
_random = random.Random(0)
TEXTS = ["".join(_random.choices(FRAGMENTS, k=_random.randint(1, 14))) for _ in range(400)]
FAMILIES = list({splitting: name for name, splitting in reversed(SPLITTINGS.items())}.values())
# With these characters llama.cpp departs from the model's own pattern, and we don't. It takes no combining mark for
# part of a word there, and knows the case of ASCII letters only.
APPROXIMATED = dict.fromkeys(("tekken", "gpt-4o"), lambda each: unicodedata.category(each)[0] == "M" or each == "é")
APPROXIMATED["deepseek-coder"] = "\u3000".__eq__
# Nor does it compose an accent with its letter.
APPROXIMATED |= {name: "\u0301".__eq__ for name in FAMILIES if SPLITTINGS[name].composes}

TEMPLATES = [
    "CohereForAI-c4ai-command-r7b-12-2024-tool_use",
    "google-gemma-2-2b-it",
    "google-gemma-4-31B-it",
    "Qwen-Qwen2.5-7B-Instruct",
    "Qwen-Qwen3-0.6B",
    "Qwen3-Coder",
    "Qwen3.5-4B",
]
CALL = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Tromsø", "days": 2}'}}
TURNS = [
    {"role": "user", "content": "Hi <b> & {{ x }}"},
    {"role": "assistant", "content": "Hello."},
    {"role": "user", "content": " Go on.\n"},
]
CHATS = {
    "one turn": TURNS[:1],
    "three turns": TURNS,
    "system": [{"role": "system", "content": "Be brief."}, *TURNS],
    "thinking": [TURNS[0], TURNS[1] | {"reasoning_content": "A greeting."}, TURNS[2]],
    "tools": [
        TURNS[0],
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "1", "content": "Snow."},
    ],
}


def vocabulary(pre):
    """Its merges run across words, so wherever a text is cut differently, its tokens differ."""
    trained = Trained(models.BPE())
    if pre == "gemma4":
        trained.normalizer, alphabet = normalizers.Replace(" ", "▁"), []
        extra = [f"<0x{byte:02X}>" for byte in range(256)]
    else:
        trained.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        alphabet, extra = pre_tokenizers.ByteLevel.alphabet(), []
    trainer = trainers.BpeTrainer(vocab_size=6000, initial_alphabet=alphabet, show_progress=False)
    trained.train_from_iterator([text.replace("🦙", "") for text in TEXTS], trainer)
    model = json.loads(trained.to_str())["model"]
    tokens = ["<bos>", "<eos>", *extra, *model["vocab"]]
    fields = {
        "model": "gemma4" if extra else "gpt2",
        "pre": pre,
        "tokens": tokens,
        "bos_token_id": 0,
        "eos_token_id": 1,
    }
    fields["token_type"] = [3, 3] + [6] * len(extra) + [1] * len(model["vocab"])
    fields["merges"] = [" ".join(pair) for pair in model["merges"]]
    return {f"tokenizer.ggml.{key}": value for key, value in fields.items()}


def peer(folder, tokenizer):
    metadata, tensors = gguf_parts(hf_model("llama", tie_word_embeddings=True))
    tensors["token_embd.weight"] = np.zeros((len(tokenizer["tokenizer.ggml.tokens"]), 64), "f4")
    metadata = {key: value for key, value in metadata.items() if "tokenizer" not in key} | tokenizer
    path = write_gguf(folder / "model.gguf", metadata, tensors)
    return serving([os.environ["LLAMA_SERVER"], "-m", str(path), "--host", "127.0.0.1"], "/health", folder / "log")


@pytest.mark.parametrize("pre", sorted({*FAMILIES, "command-r", "gemma4"}))
def test_texts_are_cut_alike(pre, tmp_path):
    metadata = vocabulary(pre)
    ours = Tokenizer(metadata)
    texts = [text for text in TEXTS if not any(map(APPROXIMATED.get(pre, lambda _: False), text))]
    with peer(tmp_path, metadata) as client:
        theirs = [client.post("/tokenize", json={"content": text, "add_special": True}).json() for text in texts]
    assert [text for text, ids in zip(texts, theirs, strict=True) if ours.encode(text).tolist() != ids["tokens"]] == []


@pytest.mark.parametrize("name", TEMPLATES)
def test_chats_render_alike(name, tmp_path):
    source = Path(os.environ["LLAMA_TEMPLATES"], f"{name}.jinja").read_text()
    metadata = vocabulary("qwen2") | {"tokenizer.chat_template": source}
    ours = ChatTemplate(source, Tokenizer(metadata).marker_texts)
    with peer(tmp_path, metadata) as client:
        for chat, messages in CHATS.items():
            if "gemma-2" in name and chat in ("system", "tools"):  # The template refuses them.
                continue
            for variables in ({"enable_thinking": True}, {"enable_thinking": False}):
                body = {"messages": messages, "chat_template_kwargs": variables}
                theirs = client.post("/apply-template", json=body).raise_for_status().json()["prompt"]
                assert ours.render(messages, datetime.now(UTC), variables) == theirs, (chat, variables)
