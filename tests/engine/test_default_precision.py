"""Quantised weights and 16-bit keys and values, against float32 arithmetic on the same weights."""

import random

import pytest
import torch
from safetensors import safe_open

from prefixq_engine.backends import choice
from prefixq_engine.backends.backend import Backend
from prefixq_engine.kernels.linear import PlainLinear
from tests.support.engines import assert_no_leak, complete, load, poison, random_prompts, request, rounding_error
from tests.support.stores import Site, text, with_endings
from tests.support.tiny_models import EVERY_ARCHITECTURE, VOCABULARY, hf_model, write_quantised

SIXTEEN_BITS = 0.003


class RoundingLinear(PlainLinear):
    def __call__(self, x):
        blocks = x.reshape(len(x), x.shape[1] // 32, 32)
        scales = blocks.abs().amax(-1, keepdim=True) / 127 + 1e-30
        return super().__call__(((blocks / scales).round() * scales).flatten(1))


class RoundingBackend(Backend):
    """Plain torch, with inputs rounded to 8 bits as llama.cpp rounds them."""

    def linear(self, matrix, bias=None):
        rounds = any(run.type.name == "Q8_0" for run in matrix.by_type())
        return (RoundingLinear if rounds else PlainLinear)(torch.from_numpy(matrix.dequantize()), bias)


@pytest.mark.parametrize("model_type", EVERY_ARCHITECTURE)
def test_a_quantised_model_is_off_by_no_more_than_8_bits_explain(model_type, tmp_path, monkeypatch):
    """These models magnify any slip, each by another factor, so each brings its own yardstick."""
    path = write_quantised(tmp_path / "q.gguf", hf_model(model_type, **EVERY_ARCHITECTURE[model_type]))
    engine, requests = load(path, dtype="auto"), with_endings(text(0, 200), *range(30), max_tokens=10)
    assert not engine.backend.fallbacks
    monkeypatch.setattr(choice, "_native", lambda *_: RoundingBackend())
    ours, plain = (rounding_error(path, requests, complete(e, requests)) for e in (engine, load(path, dtype="auto")))
    assert ours < 2 * plain


@pytest.mark.parametrize("seed", range(3))
def test_reuse_stays_close_to_cold_for_any_tree(model, seed):
    rng = random.Random(seed)
    requests = [request(*each, 20) for each in enumerate(random_prompts(rng, 12, VOCABULARY, longest_branch=200))]
    engine = load(model, dtype="auto", prefill_tokens=rng.choice([31, 512]))
    poison(engine)
    assert rounding_error(model, requests, complete(engine, requests)) < SIXTEEN_BITS
    assert_no_leak(engine.cache)


@pytest.mark.parametrize(("dtype", "stored"), [("auto", "F16"), ("float32", "F32")])
def test_checkpoints_of_either_precision_are_restored(model, dtype, stored, tmp_path):
    site, later = Site(model, tmp_path), with_endings(text(0, 900), 2, 3)
    site.restart(dtype=dtype).run(with_endings(text(0, 900), 0, 1))
    with safe_open(site.files()[0], "np") as part:
        assert {part.get_slice(name).get_dtype() for name in part.offset_keys() if "keys" in name} == {stored}
    assert site.restart(dtype="auto").run(later) == 40
    assert rounding_error(model, later, site.answers) < SIXTEEN_BITS
    assert site.restart(dtype="float32").run(later) == (40 if dtype == "float32" else 940)
