"""The families of `hybrid_models.py`: their answers, their state, and what is refused of them."""

import pytest

from prefixq_engine.errors import ModelError
from prefixq_engine.models.outline import check_loadable
from prefixq_engine.weights.gguf_file import read_gguf
from tests.support.engines import complete, load, logprobs, request
from tests.support.stores import text
from tests.support.tiny_models import gguf_parts, hf_logprobs, hf_model, write_gguf
from tests.support.variants import slow_except

VARIANTS = {
    "granite": ("granite", {}),
    "granite with biases, tied": ("granite", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "granitemoe": ("granitemoe", {}),
    "granitemoe, a shared expert": ("granitemoeshared", {}),
}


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


@pytest.mark.parametrize(
    ("model_type", "key", "value"),
    [
        ("granite", "logit_scale", None),
        ("granitemoe", "expert_gating_func", 2),
    ],
)
def test_what_we_would_compute_wrongly_is_refused_from_the_header(tiny, model_type, key, value):
    file = read_gguf(tiny(model_type))
    assert check_loadable(file)
    file.metadata[f"{file.architecture}.{key}"] = value
    with pytest.raises(ModelError, match=key):
        check_loadable(file)
