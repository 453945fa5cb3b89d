"""The families of `hybrid_models.py`: their answers, their state, and what is refused of them."""

import json
import random

import pytest

from prefixq_engine.errors import ModelError
from prefixq_engine.models.outline import check_loadable
from prefixq_engine.weights.gguf_file import read_gguf
from tests.support.engines import (
    SHARED,
    SIXTEEN_BITS,
    assert_same_answer,
    complete,
    computed,
    load,
    logprobs,
    needs_shared,
    poison,
    random_prompts,
    request,
    rounding_error,
    trie_size,
)
from tests.support.stores import Site, text, with_endings
from tests.support.tiny_models import VOCABULARY, gguf_parts, hf_logprobs, hf_model, write_gguf
from tests.support.variants import slow_except

VARIANTS = {
    "granite": ("granite", {}),
    "granite with biases, tied": ("granite", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "granitemoe": ("granitemoe", {}),
    "granitemoe, a shared expert": ("granitemoeshared", {}),
    "lfm2": ("lfm2", {}),
    "lfm2, tied, a longer convolution": ("lfm2", {"tie_word_embeddings": True, "conv_L_cache": 6}),
    "lfm2moe": ("lfm2_moe", {}),
    "granitehybrid": ("granitemoehybrid", {}),
    "granitehybrid, dense": ("granitemoehybrid", {"num_local_experts": 0, "mamba_conv_bias": False}),
    "granitehybrid, RoPE, groups": ("granitemoehybrid", {"position_embedding_type": "rope", "mamba_n_groups": 2}),
    "nemotron_h": ("nemotron_h", {"hybrid_override_pattern": "M-*-M", "mlp_bias": True}),
    "nemotron_h_moe": ("nemotron_h", {}),
    "nemotron_h_moe, latent, shares as they are": ("nemotron_h", {"moe_latent_size": 32, "norm_topk_prob": False}),
}
SHARED_MODELS = ["lfm2", "lfm2moe", "granitehybrid", "nemotron_h_moe"]
WITH_STATE = ["lfm2_moe", "nemotron_h"]
"""One for each kind of recurrent state."""


@pytest.mark.parametrize("variant", slow_except(VARIANTS, [name for name in VARIANTS if " " not in name]))
def test_answers_agree_with_transformers(variant, tmp_path):
    model_type, changes = VARIANTS[variant]
    model = hf_model(model_type, **changes)
    engine = load(write_gguf(tmp_path / "model.gguf", *gguf_parts(model)), prefill_tokens=100)
    prompts = [text(0, 1), text(0, 150), text(0, 130) + text(1, 9)]
    answers = complete(engine, [request(*each, 6) for each in enumerate(prompts)])
    for prompt, answer in zip(prompts, answers, strict=True):
        expected, best = hf_logprobs(model, prompt, answer.tokens)
        assert answer.tokens == best
        assert logprobs(answer) == pytest.approx(expected, abs=2e-3)


def test_a_file_from_llama_cpps_quantiser_has_the_norm_of_a_single_group_as_a_vector(tmp_path):
    metadata, tensors = gguf_parts(hf_model("granitemoehybrid"))
    vectors = {name: value[0] for name, value in tensors.items() if "ssm_norm" in name}
    assert vectors
    converted = write_gguf(tmp_path / "converted.gguf", metadata, tensors)
    rewritten = write_gguf(tmp_path / "rewritten.gguf", metadata, tensors | vectors)
    assert check_loadable(read_gguf(rewritten))
    requests = [request(0, text(0, 20), 3)]
    assert_same_answer(*complete(load(rewritten), requests), *complete(load(converted), requests))


@needs_shared
@pytest.mark.slow
@pytest.mark.parametrize("name", SHARED_MODELS)
def test_files_from_llama_cpps_converter_give_their_expected_tokens(name):
    folder = SHARED / "more-models"
    cases = [json.loads(line) for line in (folder / f"{name}.expected.jsonl").read_text().splitlines()]
    requests = [request(key, case["prompt"], len(case["greedy"])) for key, case in enumerate(cases)]
    for case, answer in zip(cases, complete(load(folder / f"{name}.gguf"), requests), strict=True):
        assert answer.tokens == case["greedy"]
        assert logprobs(answer) == pytest.approx(case["logprobs"], abs=2e-3)


@pytest.mark.parametrize("model_type", WITH_STATE)
def test_the_cpus_kernels_stay_close_to_float32(tiny, model_type):
    path = tiny(model_type)
    engine = load(path, dtype="auto")
    requests = with_endings(text(0, 80), 0, 1, 2, max_tokens=8)
    assert not engine.backend.fallbacks
    assert rounding_error(path, requests, complete(engine, requests)) < SIXTEEN_BITS


@pytest.mark.parametrize("model_type", slow_except(WITH_STATE, ["nemotron_h"]))
def test_a_tree_of_prompts_computes_the_optimum_and_gives_the_bits_of_cold_runs(quantised, model_type):
    path = quantised(model_type)
    prompts = random_prompts(random.Random(1), 12, VOCABULARY, longest_branch=150)
    prompts += [[*text(0, fork), 5, 6] for fork in (1, 2, 3, 4, 30, 31, 32, 90)]  # Around convolutions and a step.
    requests = [request(key, prompt, 3, logprobs=3) for key, prompt in enumerate(prompts)]
    engine = load(path, dtype="auto", prefill_tokens=31)
    poison(engine)
    answers = complete(engine, requests)
    optimum = trie_size(prompts)
    assert sum(map(computed, requests, answers)) <= optimum + 16 * len(prompts) < sum(map(len, prompts))
    cold = load(path, dtype="auto", reuse=False)
    for each, answer in zip(requests, answers, strict=True):
        assert_same_answer(answer, *complete(cold, [each]))


@pytest.mark.parametrize("model_type", slow_except(WITH_STATE, ["lfm2_moe"]))
def test_checkpoints_survive_a_restart_and_change_no_bit(quantised, model_type, tmp_path):
    path, prefix = quantised(model_type), text(0, 300)
    site = Site(path, tmp_path, least_tokens=250)
    assert site.restart(dtype="auto").run(with_endings(prefix, 0, 1)) == 340
    later = with_endings(prefix, 2, 3, logprobs=3)
    assert site.restart(dtype="auto").run(later) == 40
    for answer, cold in zip(site.answers, complete(load(path, dtype="auto", reuse=False), later), strict=True):
        assert_same_answer(answer, cold)


@pytest.mark.parametrize(
    ("model_type", "key", "value"),
    [
        ("granite", "logit_scale", None),
        ("granitemoe", "expert_gating_func", 2),
        ("lfm2", "shortconv.l_cache", 1),
        ("lfm2", "attention.sliding_window", 64),
        ("lfm2_moe", "expert_gating_func", 1),
        ("lfm2_moe", "expert_weights_scale", 2.0),
        ("granitemoehybrid", "ssm.group_count", 3),
        ("nemotron_h", "expert_group_count", 2),
        ("nemotron_h", "expert_weights_norm", None),
        ("nemotron_h", "residual_scale", 0.5),
    ],
)
def test_what_we_would_compute_wrongly_is_refused_from_the_header(tiny, model_type, key, value):
    file = read_gguf(tiny(model_type))
    assert check_loadable(file)
    file.metadata[f"{file.architecture}.{key}"] = value
    with pytest.raises(ModelError, match=key):
        check_loadable(file)
