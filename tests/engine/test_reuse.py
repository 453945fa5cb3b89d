"""Reuse computes each prefix once, and changes no answer."""

import random
from datetime import UTC, datetime
from functools import cache

import pytest
import torch

from benchmarks.workloads import batch
from prefixq_engine.backends.step import Step
from prefixq_engine.models.decoder import Decoder
from prefixq_engine.request import Sampling
from prefixq_engine.text.chat.template import ChatTemplate
from tests.support.engines import (
    assert_no_leak,
    assert_same_answer,
    complete,
    least_memory,
    load,
    request,
    trie_size,
)
from tests.support.tiny_models import CHATML, VOCABULARY, WINDOW

pytestmark = pytest.mark.usefixtures("precision")


@cache
def cold_engine(path, dtype):
    return load(path, dtype=dtype, reuse=False, prefill_tokens=4096)


@pytest.fixture
def cold(model, precision):
    return lambda each: complete(cold_engine(model, precision), [each])[0]


@pytest.fixture
def rows_run(monkeypatch):
    """Counts the rows that really go into the model, apart from the engine's own books."""
    rows, embed = [], Decoder.embed

    def counting(model, step):
        rows.append(len(step.tokens))
        return embed(model, step)

    monkeypatch.setattr(Decoder, "embed", counting)
    return rows


@pytest.mark.parametrize("together", [False, True])
def test_forks_around_the_edges_of_windows_convolutions_and_chunks(model, cold, together):
    engine, prompt = load(model, prefill_tokens=200), random.Random(0).choices(range(9, VOCABULARY), k=600)
    forks = [edge + shift for edge in (3, WINDOW, 64, 128, 200, 512) for shift in (-1, 0, 1)]
    requests = [request(at, [*prompt[:at], 5, 6, 7, 8]) for at in [600, *forks]]
    answers = complete(engine, requests) if together else [complete(engine, [each])[0] for each in requests]
    for each, answer in zip(requests, answers, strict=True):
        assert_same_answer(answer, cold(each))


@pytest.mark.parametrize("workload", ["classify", "docqa", "agent", "samples"])
def test_shuffled_workloads_compute_hardly_more_than_the_optimum(model, workload, rows_run):
    engine, template = load(model), ChatTemplate(CHATML, {})
    texts = [template.render(line["body"]["messages"], datetime.now(UTC), {}) for line in batch(workload)]
    prompts = [engine.tokenizer.encode(text).tolist() for text in texts]
    answers = complete(engine, [request(key, prompt, 1) for key, prompt in enumerate(prompts)])
    assert trie_size(prompts) <= sum(rows_run) <= min(1.02 * trie_size(prompts), trie_size(prompts) + 16 * len(prompts))
    assert sum(rows_run) == sum(map(len, prompts)) - sum(answer.cached_tokens for answer in answers)


def test_a_repeat_a_strict_prefix_and_a_single_token_each_compute_only_their_last_token(model, kind, cold):
    engine, prompt = load(model), list(range(10, 110))
    assert complete(engine, [request(0, prompt)])[0].cached_tokens == 0
    for again in (prompt, prompt[:40], prompt[:1]):
        (answer,) = complete(engine, [request(0, again)])
        assert answer.cached_tokens == (0 if kind == "recurrent" and len(again) == 40 else len(again) - 1)
        assert_same_answer(answer, cold(request(0, again)))


def test_salts_and_opting_out_share_nothing(model):
    engine, prompt = load(model), list(range(10, 60))
    salts = ["a", "b", None, None, "a"]
    cached = [complete(engine, [request(0, prompt, salt=salt)])[0].cached_tokens for salt in salts]
    assert cached == [0, 0, 0, 0, 49]


def test_answers_that_outgrow_the_memory_together_are_preempted_and_finish_as_cold(model, cold):
    engine = load(model, pools=(170, 8))
    requests = [request(key, [key + 5] * 10, 150, sampling=Sampling(1.0, seed=key)) for key in range(3)]
    for each, answer in zip(requests, complete(engine, requests), strict=True):
        assert_same_answer(answer, cold(each))
        assert answer.cached_tokens == 0
    assert engine.discarded_tokens > 0
    assert_no_leak(engine.cache)


def test_a_cache_with_room_for_one_document_still_computes_each_once(model):
    rng = random.Random(0)
    documents = [[start, *rng.choices(range(VOCABULARY), k=299)] for start in range(6)]
    prompts = [[*document, question, 9, 9] for document in documents for question in range(8)]
    rng.shuffle(prompts)
    engine = load(model, pools=(340, 4))
    answers = complete(engine, [request(*each) for each in enumerate(prompts)])
    assert sum(map(len, prompts)) - sum(answer.cached_tokens for answer in answers) == trie_size(prompts)


def test_a_step_that_runs_out_of_memory_shrinks_and_goes_on(model, cold, monkeypatch):
    requests = [request(key, [5] * 100 + [key + 9] * 100, 20) for key in range(6)]
    expected, engine, remember, calls = list(map(cold, requests)), load(model), Step.store_kv, []

    def scarce(step, *arguments):
        remember(step, *arguments)  # It fails half-way, with some state written.
        calls.append(None)
        if len(step.tokens) > 150 or len(calls) == 20:
            torch.empty(1 << 60, dtype=torch.uint8)

    monkeypatch.setattr(Step, "store_kv", scarce)
    for answer, same in zip(complete(engine, requests), expected, strict=True):
        assert_same_answer(answer, same)
    assert engine.discarded_tokens > 512
    assert_no_leak(engine.cache)


@pytest.mark.parametrize("kind", ["window", "recurrent"], indirect=True)
def test_an_answer_that_outgrows_the_pools_alone_gets_larger_ones(model):
    engine = load(model, least_memory(model, lambda budget: budget.capacity >= 900))
    first_pool = engine.cache.sizes.tokens
    engine.submit([request(0, [5, 6], engine.capacity - 2, logprobs=None)])
    answers = [answer for _ in range(1000) for answer in engine.step()]
    assert [len(answer.tokens) for answer in answers] == [engine.capacity - 2]
    assert first_pool < engine.cache.sizes.tokens


def test_an_urgent_prompt_that_needs_larger_pools_does_not_wait_for_a_less_urgent_answer(tiny):
    model = tiny("qwen3_5_text")
    engine = load(model, least_memory(model, lambda budget: budget.capacity >= 900))
    slow = request(0, [5, 6], 40)
    urgent = request(1, [7] * (engine.cache.sizes.tokens + 1), 1, priority=1)
    engine.submit([slow])
    engine.step()
    engine.submit([urgent])
    assert [answer.key for _ in range(3) for answer in engine.step()] == [1]
    (answer,) = [answer for _ in range(45) for answer in engine.step()]
    assert_same_answer(answer, *complete(load(model), [slow]))
