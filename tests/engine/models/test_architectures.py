import json
import random

import numpy as np
import pytest

from prefixq_engine.errors import ModelError
from tests.support.engines import SHARED, complete, load, logprobs, needs_shared, request
from tests.support.tiny_models import MISTRAL_YARN, VOCABULARY, gguf_parts, hf_logprobs, hf_model, write_gguf

YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4, "original_max_position_embeddings": 8192}
GEMMA_LINEAR = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 3e3},
}
GEMMA_LARGE = {
    "num_kv_shared_layers": 0,
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
}
GEMMA_EXPERTS = {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 24}
SHARED_MODELS = "llama qwen2 qwen3 qwen3moe cohere2 gemma3 gemma4 gemma4-moe qwen3next qwen35 qwen35moe".split()
MORE_MODELS = ["mistral3", "gpt-oss"]


def experts_apart(metadata, tensors):
    for name in [name for name in tensors if "gate_up" in name]:
        tensors[name.replace("_up", "")], tensors[name.replace("gate_", "")] = np.split(tensors.pop(name), 2, axis=1)


def fused_qkv(metadata, tensors):
    for name in [name for name in tensors if "attn_q." in name]:
        parts = [tensors.pop(name.replace("attn_q", f"attn_{part}")) for part in "qkv"]
        tensors[name.replace("attn_q", "attn_qkv")] = np.concatenate(parts)


def qkv_and_gate_apart(metadata, tensors):
    for name in [name for name in tensors if "ssm_in" in name]:
        *qkv, gate = (part.reshape(-1, 64) for part in np.split(tensors.pop(name).reshape(2, -1, 64), [16, 32, 80], 1))
        tensors[name.replace("ssm_in", "attn_qkv")] = np.concatenate(qkv)
        tensors[name.replace("ssm_in", "attn_gate")] = gate


def prediction_layer(metadata, tensors):
    metadata |= {"qwen35.block_count": 4, "qwen35.nextn_predict_layers": 1}
    tensors |= {name.replace("blk.1.", "blk.3."): value for name, value in tensors.items()}
    tensors["blk.3.nextn.enorm.weight"] = tensors["output_norm.weight"]


VARIANTS = {
    "llama": ("llama", {}),
    "llama with biases, tied": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "llama without grouping": ("llama", {"num_key_value_heads": 4}),
    "llama, linear RoPE": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}}),
    "mistral3": ("ministral3", {}),
    "mistral3, YaRN's magnitude halved": ("ministral3", {"rope_parameters": MISTRAL_YARN | {"mscale_all_dim": 0.5}}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "qwen3, YaRN": ("qwen3", {"head_dim": 32, "rope_parameters": YARN}),
    "qwen3, tuned YaRN": ("qwen3", {"rope_parameters": YARN | {"beta_fast": 8.0, "attention_factor": 1.13863}}),
    "llama with experts": ("mixtral", {"num_local_experts": 4}),
    "qwen3moe": ("qwen3_moe", {}),
    "qwen3moe, experts apart": ("qwen3_moe", {}, experts_apart),
    "qwen3vl": ("qwen3_vl_text", {}),
    "qwen3vlmoe": ("qwen3_vl_moe_text", {}, experts_apart),
    "qwen2, fused QKV": ("qwen2", {}, fused_qkv),
    "cohere2": ("cohere2", {}),
    "cohere2, wide window": ("cohere2", {"sliding_window": 450}),
    "gemma3": ("gemma3_text", {}),
    "gemma3, linear RoPE": ("gemma3_text", {"rope_parameters": GEMMA_LINEAR}),
    "gemma3, 62 layers": ("gemma3_text", {"num_hidden_layers": 62, "query_pre_attn_scalar": 16}),
    "gemma3, window layers only": ("gemma3_text", {"num_hidden_layers": 2}),
    "gemma4, shared KV and per-layer embeddings": ("gemma4_text", {}),
    "gemma4, dense, V from K": ("gemma4_text", GEMMA_LARGE),
    "gemma4, experts": ("gemma4_text", GEMMA_LARGE | GEMMA_EXPERTS),
    "gpt-oss": ("gpt_oss", {}),
    "qwen3next, ssm_in": ("qwen3_next", {}),
    "qwen3next": ("qwen3_next", {}, qkv_and_gate_apart, experts_apart),
    "qwen35": ("qwen3_5_text", {}),
    "qwen35, as many K as V heads, tied": ("qwen3_5_text", {"linear_num_key_heads": 6, "tie_word_embeddings": True}),
    "qwen35, a prediction layer": ("qwen3_5_text", {}, prediction_layer),
    "qwen35moe": ("qwen3_5_moe_text", {}),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_answers_agree_with_transformers(variant, tmp_path):
    model_type, changes, *rewrites = VARIANTS[variant]
    model = hf_model(model_type, **changes)
    metadata, tensors = gguf_parts(model)
    for rewrite in rewrites:
        rewrite(metadata, tensors)
    engine = load(write_gguf(tmp_path / "model.gguf", metadata, tensors), prefill_tokens=200)
    tokens = random.Random(0).choices(range(VOCABULARY), k=700)
    prompts = [tokens[:1], tokens[:33], tokens, tokens[:650] + tokens[:9], tokens[5:150]]
    for prompt, answer in zip(
        prompts, complete(engine, [request(*each, 8) for each in enumerate(prompts)]), strict=True
    ):
        expected, best = hf_logprobs(model, prompt, answer.tokens)
        assert answer.tokens == best
        assert logprobs(answer) == pytest.approx(expected, abs=2e-3)


@needs_shared
@pytest.mark.parametrize("name", SHARED_MODELS + MORE_MODELS)
def test_files_from_llama_cpps_converter_give_their_expected_tokens(name):
    folder = SHARED / ("more-models" if name in MORE_MODELS else "models")
    cases = [json.loads(line) for line in (folder / f"{name}.expected.jsonl").read_text().splitlines()]
    requests = [request(key, case["prompt"], len(case["greedy"])) for key, case in enumerate(cases)]
    for case, answer in zip(cases, complete(load(folder / f"{name}.gguf"), requests), strict=True):
        assert answer.tokens == case["greedy"]
        assert logprobs(answer) == pytest.approx(case["logprobs"], abs=2e-3)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda metadata, tensors: metadata.update({"general.architecture": "mamba"}), "'mamba'.*llama"),
        (lambda metadata, tensors: metadata.update({"llama.rope.scaling.type": "longrope"}), "longrope"),
        (lambda metadata, tensors: metadata.update({"llama.attention.clamp_kqv": 8.0}), "clamp_kqv"),
        (lambda metadata, tensors: metadata.update({"llama.attention.temperature_scale": 0.1}), "temperature_scale"),
        (lambda metadata, tensors: metadata.update({"llama.attention.causal": False}), "causal"),
        (lambda metadata, tensors: metadata.update({"llama.attention.sliding_window": 64}), "sliding_window"),
        (lambda metadata, tensors: metadata.update({"llama.attn_logit_softcapping": 50.0}), "attn_logit_softcapping"),
        (lambda metadata, tensors: metadata.update({"llama.expert_gating_func": 2}), "expert_gating_func"),
        (lambda metadata, tensors: metadata.update({"tokenizer.ggml.pre": "novel"}), "'novel'"),
        (lambda metadata, tensors: metadata.pop("llama.block_count"), "llama.block_count"),
        (lambda metadata, tensors: tensors.pop("blk.1.ffn_up.weight"), "blk.1.ffn_up.weight"),
        (lambda metadata, tensors: tensors.update({"blk.0.attn_sinks.weight": tensors["output_norm.weight"]}), "sinks"),
        (lambda metadata, tensors: tensors.update({"blk.0.attn_k.weight": tensors["blk.0.attn_q.weight"]}), "shape"),
    ],
)
def test_what_we_would_compute_wrongly_is_refused_by_name(change, named, tmp_path):
    metadata, tensors = gguf_parts(hf_model("llama"))
    change(metadata, tensors)
    with pytest.raises(ModelError, match=named) as refusal:
        load(write_gguf(tmp_path / "model.gguf", metadata, tensors))
    assert "\n" not in str(refusal.value)
