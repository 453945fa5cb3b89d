"""On the CPU's kernels, an answer's tokens and logprobs depend on its request alone, bit for bit."""

import random
from dataclasses import replace
from functools import cache

import pytest
import torch

from prefixq_engine.backends.cpu import library, loading
from prefixq_engine.request import Sampling
from tests.support.engines import (
    assert_no_leak,
    assert_same_answer,
    complete,
    least_memory,
    load,
    random_prompts,
    request,
)
from tests.support.stores import Site, text, with_endings
from tests.support.tiny_models import EVERY_ARCHITECTURE, STATE_KINDS, VOCABULARY, WINDOW
from tests.support.variants import seeds, slow_except

SAMPLINGS = [
    Sampling(),
    Sampling(0.9),
    Sampling(1.2, top_k=40, top_p=0.9, min_p=0.01),
    Sampling(repetition_penalty=1.2, frequency_penalty=0.5, logit_bias={7: 2.0}),
]
CASES = [("auto", name) for name in EVERY_ARCHITECTURE] + [("float32", name) for name in STATE_KINDS.values()]


@pytest.fixture(autouse=True)
def _one_thread_afterwards():
    yield
    torch.set_num_threads(1)


@cache
def cold_engine(path, dtype):
    """Its attention raises the running maximum at every new high, and the shipped one only rarely.

    The two give the same bits only because that maximum is a whole number.
    """
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loading, "find_library", lambda name: library.find_library(name, ["-DHEADROOM=0", "-O1"]))
        patch.setattr(loading, "_check_library", lambda _, name: loading.arithmetic_name(name))
        return load(path, reuse=False, dtype=dtype, prefill_tokens=4096)


def cold_answers(path, each, dtype="auto"):
    """Each of the request's answers as a request of its own, alone, and without scoring."""
    torch.set_num_threads(1)
    seeds = [(each.sampling.seed or 0) + index for index in range(each.n)]
    singles = [replace(each, n=1, score_prompt=False, sampling=replace(each.sampling, seed=seed)) for seed in seeds]
    return [complete(cold_engine(path, dtype), [single])[0] for single in singles]


def assert_as_cold(path, requests, answers):
    expected = [answer for each in requests for answer in cold_answers(path, each)]
    for answer, cold in zip(answers, expected, strict=True):
        assert_same_answer(answer, cold)


def random_request(rng, key, prompt):
    return request(
        key,
        prompt,
        rng.choice([1, 3, 9, 40]),
        sampling=replace(rng.choice(SAMPLINGS), seed=key),
        logprobs=rng.choice([0, 1, 5]),
        priority=rng.randrange(2),
        salt=rng.choice(["", "", "", "b", None]),
        n=rng.choice([1, 1, 1, 3]),
        score_prompt=rng.random() < 0.15,
    )


def run_at_random(rng, engine, requests):
    """They arrive in groups while others run, and a few are cancelled. Returns the other answers, by key."""
    pending, answers = requests.copy(), {}
    while pending or len(engine):
        if pending and rng.random() < 0.3:
            engine.submit([pending.pop() for _ in range(rng.randint(1, len(pending)))])
        if rng.random() < 0.005:
            engine.cancel_requests([rng.choice(requests).key])
        answers |= {answer.key: answer for answer in engine.step()}
    return answers


@seeds(6, quick=1)
@pytest.mark.parametrize(("dtype", "model_type"), CASES)
def test_reuse_equals_cold_for_any_tree_step_size_memory_and_threads(quantised, dtype, model_type, seed, tmp_path):
    """A second engine then gets the same requests, and the first one's checkpoints. Only float32 may round apart."""
    rng, path = random.Random(f"{model_type}{seed}"), quantised(model_type)
    prompts = random_prompts(rng, rng.randint(4, 12), VOCABULARY, longest_branch=rng.choice([10, 60, 400]))
    requests = [random_request(rng, 10 * key, prompt) for key, prompt in enumerate(prompts)]
    cold = {}
    for each in requests:
        cold.update(zip(each.keys, cold_answers(path, each, dtype), strict=True))
    longest, site = max(len(each.prompt) + each.max_tokens for each in requests), Site(path, tmp_path, least_tokens=32)

    for threads in (1, 3):
        slots = round(longest * rng.choice([1, 1.2, 2, 5, 50]))
        site.restart(
            dtype=dtype,
            threads=threads,
            cache_memory=least_memory(path, lambda budget, slots=slots: budget.capacity >= slots, dtype),
            prefill_tokens=rng.choice([1, 2, 7] if longest < 100 else [31, 97, 128, 512]),
            sequences=rng.choice([1, 3, 64, 64]),
        )
        engine = site.engine
        assert (engine.capacity, engine.backend.fallbacks) == (slots, {})
        answers = run_at_random(rng, engine, requests)
        engine.flush()
        for key, answer in answers.items():
            assert_same_answer(answer, cold[key])
        prefilled = sum(len(prompts[done.request_key // 10]) - done.cached_tokens for done in answers.values())
        decoded = sum(len(done.tokens) - 1 for done in answers.values())
        assert engine.computed_tokens == prefilled + decoded + engine.discarded_tokens
        assert_no_leak(engine.cache)


@pytest.mark.parametrize(
    "model_type", slow_except(EVERY_ARCHITECTURE, ["llama", "gemma4_text", "qwen3_next", "gpt_oss"])
)
def test_forks_at_edges_preemption_restoring_and_scoring_all_happen_and_change_no_bit(quantised, model_type, tmp_path):
    path, prompt = quantised(model_type), text(0, 300)
    site = Site(path, tmp_path, least_tokens=250)

    # Around the ends of a convolution, a window, a block of keys and a step.
    edges = [edge + shift for edge in (3, WINDOW, 96, 200) for shift in (-1, 0, 1)]
    forks = [request(at, [*prompt[:at], 5, 6], 3, logprobs=3) for at in [*edges, 290, 300]]
    site.restart(dtype="auto", prefill_tokens=200).run(forks)
    assert_as_cold(path, forks, site.answers)

    later = with_endings(prompt, 0, sampling=Sampling(1.0, seed=1), n=2)
    site.restart(dtype="auto", threads=3).run(later)
    assert site.answers[0].restored_tokens >= 256
    assert_as_cold(path, later, site.answers)

    engine = load(path, dtype="auto", pools=(150, 8))
    growing = [request(key, [key + 5] * 5, 85, sampling=Sampling(1.0, seed=key)) for key in range(2)]
    answers = complete(engine, growing)
    assert engine.discarded_tokens > 0
    assert_as_cold(path, growing, answers)

    (scored,) = complete(engine, [request(0, [*growing[1].prompt, *answers[1].tokens], 0, score_prompt=True)])
    assert scored.prompt_logprobs[4:] == answers[1].logprobs


def test_attention_temperature_changes_no_bit_with_the_step(tiny):
    path = tiny("ministral3")
    requests = with_endings(text(0, 70), 0, 1, 2)
    assert_as_cold(path, requests, complete(load(path, dtype="auto", prefill_tokens=13), requests))


def test_a_model_whose_bits_depend_on_the_step_is_not_healthy(llama, monkeypatch, caplog):
    engine = load(llama, dtype="auto")
    assert engine.healthy()
    rotate_ = engine.backend.rotate_
    monkeypatch.setattr(engine.backend, "rotate_", lambda x, by: rotate_(x, by * 1.00001 if len(x) == 1 else by))
    assert not engine.healthy()
    assert "other bits" in caplog.text
