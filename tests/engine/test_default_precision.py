"""Quantised weights and 16-bit keys and values, against float32 arithmetic on the same weights."""

import random

import pytest
from safetensors import safe_open

from tests.support.engines import assert_no_leak, complete, load, poison, random_prompts, request, rounding_error
from tests.support.stores import Site, text, with_endings
from tests.support.tiny_models import EVERY_ARCHITECTURE, VOCABULARY, hf_model, write_quantised

SIXTEEN_BITS = 0.003
EIGHT_BITS = 0.1
"""These models are made to magnify any slip: a wrong index moves a logprob by about 1."""


@pytest.mark.parametrize("model_type", EVERY_ARCHITECTURE)
def test_a_quantised_model_stays_close_to_float32(model_type, tmp_path):
    path = write_quantised(tmp_path / "q.gguf", hf_model(model_type, **EVERY_ARCHITECTURE[model_type]))
    engine, requests = load(path, dtype="auto"), with_endings(text(0, 200), *range(8), max_tokens=8)
    assert not engine.backend.fallbacks
    assert rounding_error(path, requests, complete(engine, requests)) < EIGHT_BITS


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
