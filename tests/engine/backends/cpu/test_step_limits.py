"""A model with many experts gets larger steps on the CPU, as far as the settings and the memory allow."""

import pickle
from dataclasses import replace

import pytest

from benchmarks.gpu_check.shapes import Sizes, shape_of
from benchmarks.gpu_check.weights import q4_k_m, write_model
from prefixq_engine import machine
from prefixq_engine.engine import Engine
from prefixq_engine.settings import EngineSettings, StepLimits
from tests.support.engines import assert_same_answer, complete, request

SETTINGS = EngineSettings(cache_memory=64 << 20, threads=1, device="cpu")
MANY_EXPERTS = Sizes("qwen35moe", inner=256, key_heads=1, experts=32, used_experts=1)


def written(folder, sizes):
    return write_model(folder / "model.gguf", shape_of(sizes), q4_k_m)


@pytest.fixture(scope="module")
def many_experts(tmp_path_factory):
    return written(tmp_path_factory.mktemp("experts"), MANY_EXPERTS)


def test_larger_steps_are_fewer_and_give_the_same_bits(many_experts):
    requests = [request(key, [2 + key + position % 97 for position in range(400)], 2) for key in range(2)]
    large = Engine(many_experts, pickle.loads(pickle.dumps(SETTINGS)))  # As a worker's process gets them.
    usual = Engine(many_experts, replace(SETTINGS, limits=StepLimits()))
    for answer, expected in zip(complete(large, requests), complete(usual, requests), strict=True):
        assert_same_answer(answer, expected)
    assert (large.limits.prefill_tokens, usual.limits.prefill_tokens) == (896, 512)
    assert (large.steps, usual.steps) == (2, 3)


@pytest.mark.parametrize("limits", [StepLimits(64), StepLimits(sequences=4)])
def test_limits_that_are_set_stay_as_they_are(many_experts, limits):
    assert Engine(many_experts, replace(SETTINGS, limits=limits)).limits == limits


@pytest.mark.parametrize("sizes", [Sizes("qwen3", 4, 2, 128), replace(MANY_EXPERTS, experts=8, used_experts=4)])
def test_models_whose_weights_serve_many_rows_anyway_keep_the_usual_steps(sizes, tmp_path):
    assert Engine(written(tmp_path, sizes), SETTINGS).limits == StepLimits()


def test_steps_grow_only_into_memory_that_the_weights_and_the_cache_leave(many_experts, monkeypatch):
    def prefill_tokens(memory, cache_memory):
        monkeypatch.setattr(machine, "memory_bytes", lambda: memory)
        return Engine(many_experts, replace(SETTINGS, cache_memory=cache_memory)).limits.prefill_tokens

    assert 512 < prefill_tokens(220 << 20, cache_memory=16 << 20) < 896
    assert prefill_tokens(220 << 20, cache_memory=180 << 20) == 512
