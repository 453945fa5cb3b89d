"""Quantised weights and 16-bit keys and values, against float32 arithmetic on the same weights."""

import random

import pytest
import torch

from prefixq_engine.backends.cpu import loading
from prefixq_engine.backends.reference.backend import ReferenceBackend
from prefixq_engine.backends.reference.linear import PlainLinear
from tests.support.engines import (
    SIXTEEN_BITS,
    complete,
    load,
    random_prompts,
    request,
    rounding_error,
)
from tests.support.stores import text, with_endings
from tests.support.tiny_models import EVERY_ARCHITECTURE, VOCABULARY
from tests.support.variants import slow_except


class RoundingLinear(PlainLinear):
    def __call__(self, x):
        blocks = x.reshape(len(x), x.shape[1] // 32, 32)
        scales = blocks.abs().amax(-1, keepdim=True) / 127 + 1e-30
        return super().__call__(((blocks / scales).round() * scales).flatten(1))


class RoundingBackend(ReferenceBackend):
    """Plain torch, with inputs rounded to 8 bits as llama.cpp rounds them."""

    def linear(self, matrix, bias=None):
        rounds = any(run.type.name == "Q8_0" for run in matrix.by_type())
        return (RoundingLinear if rounds else PlainLinear)(torch.from_numpy(matrix.dequantize()), bias)


@pytest.mark.parametrize(
    "model_type", slow_except(EVERY_ARCHITECTURE, ["llama", "cohere2", "gemma4_text", "qwen3_next"])
)
def test_a_quantised_model_is_off_by_no_more_than_8_bits_explain(model_type, quantised, monkeypatch):
    """These models magnify any slip, each by another factor, so each brings its own yardstick."""
    path = quantised(model_type)
    engine = load(path, dtype="auto")
    requests = []
    for seed in range(10):  # A slip in a prefix, such as another choice of experts, reaches all of its endings.
        requests += with_endings(text(seed, 200), seed, seed + 10, seed + 20, max_tokens=10)
    assert not engine.backend.fallbacks
    monkeypatch.setattr(loading, "load_cpu_backend", lambda _: (RoundingBackend(), {}))
    ours, plain = (rounding_error(path, requests, complete(e, requests)) for e in (engine, load(path, dtype="auto")))
    assert ours < 2 * plain


def test_sixteen_bit_keys_and_values_stay_close_to_float32(model):
    prompts = random_prompts(random.Random(0), 12, VOCABULARY, longest_branch=200)
    requests = [request(key, prompt, 20) for key, prompt in enumerate(prompts)]
    assert rounding_error(model, requests, complete(load(model, dtype="auto"), requests)) < SIXTEEN_BITS
