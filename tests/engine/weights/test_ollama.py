"""Files with the headers that Ollama's converter writes give the answers of the models that they were made from."""

import random

import numpy as np
import pytest

from prefixq_engine.weights.gguf_file import read_gguf
from tests.support.engines import complete, load, logprobs, request
from tests.support.tiny_models import VOCABULARY, gguf_parts, hf_logprobs, hf_model, write_gguf

ANY_TENSOR = np.ones((2, 8), np.float32)
FEW_LAYERS = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
LOCAL_ROPE = {"rope_type": "default", "rope_theta": 1e4}
GEMMA_1B = FEW_LAYERS | {
    "rope_parameters": {
        "full_attention": LOCAL_ROPE | {"rope_theta": 5e5},
        "sliding_attention": LOCAL_ROPE | {"rope_theta": 3e3},
    }
}
GEMMA_4B = FEW_LAYERS | {
    "max_position_embeddings": 131072,
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
        "sliding_attention": LOCAL_ROPE,
    },
}
GEMMA_EXPERTS = {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 24}


def gemma3_1b(metadata, tensors):
    metadata["gemma3.attention.sliding_window_pattern"] = [True, False]
    metadata["gemma3.rope.global.freq_base"] = metadata.pop("gemma3.rope.freq_base")
    metadata["gemma3.rope.local.freq_base"] = metadata.pop("gemma3.rope.freq_base_swa")
    metadata["gemma3.final_logit_softcapping"] = 30.0
    metadata["tokenizer.ggml.tokens"] += ["<image_soft_token>"]
    metadata["tokenizer.ggml.token_type"] += [4]


def gemma3_4b(metadata, tensors):
    metadata["gemma3.attention.sliding_window_pattern"] = [True, False]
    for key in [key for key in metadata if ".rope." in key or key.endswith("epsilon")]:
        del metadata[key]
    tensors |= dict.fromkeys(["v.blk.0.attn_q.weight", "mm.mm_input_projection.weight"], ANY_TENSOR)


def gemma4(metadata, tensors):
    for name in [name for name in tensors if name.endswith("ffn_down_exps.scale")]:
        tensors[name.replace("ffn_down_exps.scale", "ffn_gate_inp.per_expert_scale")] = tensors.pop(name)
    tensors |= dict.fromkeys(["a.conv1d.0.weight", "v.clamp_data", "model.vision_tower.std_bias"], ANY_TENSOR)


def qwen35(metadata, tensors):
    del metadata["qwen35.full_attention_interval"]
    metadata["qwen35.attention.head_count_kv"] = [0, 2, 0]
    metadata |= {"qwen35.ssm.v_head_reordered": True, "qwen35.rope.mrope_interleaved": True}
    for name in [name for name in tensors if name.endswith("ssm_dt.bias")]:
        tensors[name.removesuffix(".bias")] = tensors.pop(name)
    tensors |= dict.fromkeys(["mtp.fc.weight", "v.patch_embed.weight"], ANY_TENSOR)


def qwen35_in_the_original_order(metadata, tensors):
    metadata["qwen35.ssm.v_head_reordered"] = False


@pytest.mark.parametrize(
    ("model_type", "changes", "rewrite"),
    [
        ("gemma3_text", GEMMA_1B, gemma3_1b),
        ("gemma3_text", GEMMA_4B, gemma3_4b),
        ("gemma4_text", GEMMA_EXPERTS, gemma4),
        ("qwen3_5_text", {}, qwen35),
        ("qwen3_5_text", {}, qwen35_in_the_original_order),
    ],
)
def test_answers_agree_with_transformers(model_type, changes, rewrite, tmp_path, monkeypatch):
    if rewrite is qwen35_in_the_original_order:
        monkeypatch.setattr("tests.support.conversion._tile_value_heads", lambda config, name, value: value)
    model = hf_model(model_type, **changes)
    metadata, tensors = gguf_parts(model)
    rewrite(metadata, tensors)
    prompt = random.Random(0).choices(range(VOCABULARY), k=60)
    (answer,) = complete(load(write_gguf(tmp_path / "m.gguf", metadata, tensors)), [request(0, prompt, 3)])
    expected, best = hf_logprobs(model, prompt, answer.tokens)
    assert answer.tokens == best
    assert logprobs(answer) == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize(
    ("stored", "factor", "cap"),
    [
        ({"block_count": 34, "context_length": 8192, "mm.tokens_per_image": 256}, 8, None),
        ({"block_count": 26, "rope.local.freq_base": 1e4, "final_logit_softcapping": 30.0}, None, None),
        ({"block_count": 32, "rope.local.freq_base": 1e4, "final_logit_softcapping": 30.0}, None, 30),
        ({"block_count": 26, "context_length": 131072, "final_logit_softcapping": 30.0}, None, 30),  # Not Ollama's.
    ],
)
def test_only_the_sizes_that_ollama_corrects_are_corrected(stored, factor, cap, tmp_path):
    metadata = {"general.architecture": "gemma3"} | {f"gemma3.{key}": value for key, value in stored.items()}
    file = read_gguf(write_gguf(tmp_path / "m.gguf", metadata, {"token_embd.weight": ANY_TENSOR}))
    assert (file.get("rope.scaling.factor"), file.get("final_logit_softcapping")) == (factor, cap)
