import json
import random

import pytest

from prefixq_engine.errors import ModelError
from prefixq_engine.models.registry import ARCHITECTURES
from tests.support.engines import SHARED, complete, load, logprobs, needs_shared, request
from tests.support.tiny_models import VOCABULARY, gguf_parts, hf_logprobs, hf_model, write_gguf

VARIANTS = {
    "llama": ("llama", {}),
    "llama with biases, tied": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "llama without grouping": ("llama", {"num_key_value_heads": 4}),
    "llama, linear RoPE": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {"head_dim": 32}),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_answers_agree_with_transformers(variant, tmp_path):
    model_type, changes = VARIANTS[variant]
    model = hf_model(model_type, **changes)
    engine = load(write_gguf(tmp_path / "model.gguf", *gguf_parts(model)), prefill_tokens=200)
    tokens = random.Random(0).choices(range(VOCABULARY), k=700)
    prompts = [tokens[:1], tokens[:33], tokens, tokens[:650] + tokens[:9], tokens[5:150]]
    for prompt, answer in zip(
        prompts, complete(engine, [request(*each, 8) for each in enumerate(prompts)]), strict=True
    ):
        expected, best = hf_logprobs(model, prompt, answer.tokens)
        assert answer.tokens == best
        assert logprobs(answer) == pytest.approx(expected, abs=2e-3)


@needs_shared
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_files_from_llama_cpps_converter_give_their_expected_tokens(name):
    cases = [json.loads(line) for line in (SHARED / "models" / f"{name}.expected.jsonl").read_text().splitlines()]
    requests = [request(key, case["prompt"], len(case["greedy"])) for key, case in enumerate(cases)]
    for case, answer in zip(cases, complete(load(SHARED / "models" / f"{name}.gguf"), requests), strict=True):
        assert answer.tokens == case["greedy"]
        assert logprobs(answer) == pytest.approx(case["logprobs"], abs=2e-3)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda metadata, tensors: metadata.update({"general.architecture": "mamba"}), "'mamba'.*llama"),
        (lambda metadata, tensors: metadata.update({"llama.rope.scaling.type": "longrope"}), "longrope"),
        (lambda metadata, tensors: metadata.update({"llama.attention.clamp_kqv": 8.0}), "clamp_kqv"),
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
