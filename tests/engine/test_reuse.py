"""Reuse never changes an answer, and computes each prefix once."""

import random
from dataclasses import replace
from datetime import UTC, datetime
from functools import cache

import pytest
import torch

from benchmarks.workloads import batch
from prefixq_engine.request import Sampling
from prefixq_engine.state.step import Step
from prefixq_engine.text.chat_template import ChatTemplate
from tests.support.engines import (
    assert_no_leak,
    assert_same_answer,
    complete,
    least_memory,
    load,
    poison,
    random_prompts,
    request,
    trie_size,
)
from tests.support.tiny_models import CHATML, STATE_KINDS, VOCABULARY, WINDOW


@cache
def cold_engine(path):
    return load(path, reuse=False, prefill_tokens=4096)


@pytest.fixture
def cold(model):
    return lambda each: complete(cold_engine(model), [each])[0]


def room_for(model, tokens):
    return least_memory(model, lambda budget: budget.capacity >= tokens)


@pytest.fixture
def rows_run(monkeypatch):
    """Counts the rows that really go into the model, apart from the engine's own books."""
    rows, build = [], Step.__init__

    def counting(step, *arguments):
        build(step, *arguments)
        rows.append(len(step.tokens))

    monkeypatch.setattr(Step, "__init__", counting)
    return rows


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("model_type", [*STATE_KINDS.values(), "gemma4_text"])
def test_reuse_equals_cold_for_any_tree_chunk_size_and_memory(tiny, model_type, seed):
    rng, model = random.Random(f"{model_type}{seed}"), tiny(model_type)
    prompts = random_prompts(rng, rng.randint(2, 16), VOCABULARY, longest_branch=rng.choice([10, 60, 500]))
    pending = [
        request(
            key,
            prompt,
            rng.choice([1, 3, 9, 40, 80]),
            priority=rng.randrange(2),
            salt=rng.choice(["", "", "", "b", None]),
        )
        for key, prompt in enumerate(prompts)
    ]
    pending = [replace(each, sampling=Sampling(rng.choice([0, 0.9]), seed=each.key)) for each in pending]
    requests = pending.copy()
    largest = max(len(each.prompt) + each.max_tokens for each in pending)
    slots = round(largest * rng.choice([1, 1.2, 2, 5, 50]))
    chunk = rng.choice([1, 2, 7] if largest < 150 else [31, 128, 129, 512])
    engine = load(model, room_for(model, slots), prefill_tokens=chunk, sequences=rng.choice([1, 3, 64, 64]))
    assert engine.capacity == slots
    poison(engine)

    answers, open_keys = {}, set()
    while pending or open_keys:
        if pending and rng.random() < 0.3:
            arriving = [pending.pop() for _ in range(rng.randint(1, len(pending)))]
            engine.submit(arriving)
            open_keys |= {each.key for each in arriving}
        if open_keys and rng.random() < 0.005:
            engine.cancel([open_keys.pop()])
        answers |= {answer.key: answer for answer in engine.step()}
        open_keys -= answers.keys()

    for key, answer in answers.items():
        assert_same_answer(answer, complete(cold_engine(model), [requests[key]])[0])
    accounted = sum(len(prompts[key]) - done.cached_tokens + len(done.tokens) - 1 for key, done in answers.items())
    assert engine.computed_tokens == accounted + engine.discarded_tokens
    assert_no_leak(engine.cache)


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
    expected, engine, remember, calls = list(map(cold, requests)), load(model), Step.remember, []

    def scarce(step, *arguments):
        remember(step, *arguments)  # It fails half-way, with some state written.
        calls.append(None)
        if len(step.tokens) > 150 or len(calls) == 20:
            torch.empty(1 << 60, dtype=torch.uint8)

    monkeypatch.setattr(Step, "remember", scarce)
    for answer, same in zip(complete(engine, requests), expected, strict=True):
        assert_same_answer(answer, same)
    assert engine.discarded_tokens > 512
    assert_no_leak(engine.cache)
