import json
import random

import pytest
import torch

from prefixq_engine.errors import ModelError
from prefixq_engine.text.tokenizers.tokenizer import Tokenizer
from prefixq_engine.weights.gguf_file import read_gguf
from prefixq_engine.weights.source import default_name, resolve
from tests.support.engines import complete, load, logprobs, request
from tests.support.tiny_models import CHATML, VOCABULARY, hf_logprobs, hf_model, hf_tokenizer

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 128,
}


def save(model, folder):
    model.save_pretrained(folder, max_shard_size="200KB")
    hf_tokenizer().save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|im_end|>", "chat_template": CHATML}))
    return str(folder)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_safetensors_folder_is_converted_once_and_answers_as_transformers(dtype, tmp_path):
    model = hf_model("llama", rope_parameters=LLAMA3_ROPE, attention_bias=True)
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    path = resolve(save(model, tmp_path))
    written = path.stat().st_mtime_ns
    assert (resolve(str(tmp_path)), path.stat().st_mtime_ns) == (path, written)

    prompt = random.Random(0).choices(range(VOCABULARY), k=200)
    (answer,) = complete(load(path), [request(0, prompt, 8)])
    assert logprobs(answer) == pytest.approx(hf_logprobs(model.float(), prompt, answer.tokens)[0], abs=2e-3)
    assert read_gguf(path).metadata["tokenizer.chat_template"] == CHATML


def test_a_sentencepiece_style_tokenizer_is_converted(tmp_path):
    from tokenizers import Tokenizer as Reference
    from tokenizers import models, normalizers, processors

    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "ab", "▁a", "▁ab"]
    merges = [("a", "b"), ("▁", "a"), ("▁", "ab")]
    reference = Reference(models.BPE({piece: at for at, piece in enumerate(pieces)}, merges, byte_fallback=True))
    reference.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    reference.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    save(hf_model("llama"), tmp_path)
    reference.save(str(tmp_path / "tokenizer.json"))
    tokenizer = Tokenizer(read_gguf(resolve(str(tmp_path))).metadata)
    assert tokenizer.encode("ab aab é b").tolist() == reference.encode("ab aab é b").ids


def test_what_cannot_be_resolved_says_what_to_give(tmp_path):
    with pytest.raises(ModelError, match="does not exist"):
        resolve("models/absent.gguf")
    with pytest.raises(ModelError, match=r"holds no \.safetensors"):
        resolve(str(tmp_path))
    with pytest.raises(ModelError, match=r"qwen2 model.*use a GGUF"):
        resolve(save(hf_model("qwen2"), tmp_path))


def test_a_model_is_named_after_its_file_or_repository(tmp_path):
    (tmp_path / "big-00001-of-00002.gguf").touch()
    assert default_name(str(tmp_path / "big-00001-of-00002.gguf")) == "big"
    assert default_name("owner/repo:Q4_K_M") == "owner/repo:Q4_K_M"
