"""Reuse never changes an answer, and computes each prefix once."""

import random
from dataclasses import replace
from datetime import UTC, datetime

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
    load,
    random_prompts,
    request,
    trie_size,
)
from tests.support.tiny_models import CHATML, VOCABULARY

SLOT_BYTES = 2 * 2 * 2 * 16 * 4


@pytest.fixture(scope="module")
def cold(llama):
    engine = load(llama, reuse=False, prefill_tokens=4096)
    return lambda each: complete(engine, [each])[0]


@pytest.fixture
def rows_run(monkeypatch):
    """Counts the rows that really go into the model, apart from the engine's own books."""
    rows, build = [], Step.__init__

    def counting(step, *arguments):
        build(step, *arguments)
        rows.append(len(step.tokens))

    monkeypatch.setattr(Step, "__init__", counting)
    return rows


@pytest.mark.parametrize("seed", range(40))
def test_reuse_equals_cold_for_any_tree_chunk_size_and_memory(llama, cold, seed):
    rng = random.Random(seed)
    prompts = random_prompts(rng, rng.randint(2, 16), VOCABULARY, longest_branch=rng.choice([10, 60, 500]))
    pending = [
        request(
            key, prompt, rng.choice([1, 3, 9, 80]), priority=rng.randrange(2), salt=rng.choice(["", "", "", "b", None])
        )
        for key, prompt in enumerate(prompts)
    ]
    pending = [replace(each, sampling=Sampling(rng.choice([0, 0.9]), seed=each.key)) for each in pending]
    requests = pending.copy()
    largest = max(len(each.prompt) + each.max_tokens for each in pending)
    slots = round(largest * rng.choice([1, 1, 1.2, 2, 50]))
    chunk = rng.choice([1, 2, 7] if largest < 150 else [31, 128, 129, 512])
    engine = load(llama, slots * SLOT_BYTES, prefill_tokens=chunk, sequences=rng.choice([1, 3, 64, 64]))
    assert engine.capacity == slots
    for pool in engine._state.pools:  # Reading a slot that was never written must show.
        pool.keys.fill_(torch.nan)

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
        assert_same_answer(answer, cold(requests[key]))
    accounted = sum(len(prompts[key]) - done.cached_tokens + len(done.tokens) - 1 for key, done in answers.items())
    assert engine.computed_tokens == accounted + engine.discarded_tokens
    assert_no_leak(engine.cache)


@pytest.mark.parametrize("workload", ["classify", "docqa", "agent", "samples"])
def test_shuffled_workloads_compute_at_most_the_optimum_plus_two_percent(llama, workload, rows_run):
    engine, template = load(llama), ChatTemplate(CHATML, {})
    texts = [template.render(line["body"]["messages"], datetime.now(UTC), {}) for line in batch(workload)]
    prompts = [engine.tokenizer.encode(text).tolist() for text in texts]
    answers = complete(engine, [request(key, prompt, 1) for key, prompt in enumerate(prompts)])
    assert trie_size(prompts) <= sum(rows_run) <= 1.02 * trie_size(prompts)
    assert sum(rows_run) == sum(map(len, prompts)) - sum(answer.cached_tokens for answer in answers)


def test_a_repeat_a_strict_prefix_and_a_single_token_each_compute_only_their_last_token(llama, cold):
    engine, prompt = load(llama), list(range(10, 110))
    assert complete(engine, [request(0, prompt)])[0].cached_tokens == 0
    for again in (prompt, prompt[:40], prompt[:1]):
        (answer,) = complete(engine, [request(0, again)])
        assert answer.cached_tokens == len(again) - 1
        assert_same_answer(answer, cold(request(0, again)))


def test_the_next_turn_reuses_the_generated_answer(llama, cold):
    engine, prompt = load(llama), list(range(10, 110))
    (first,) = complete(engine, [request(0, prompt, 90)])
    following = request(1, [*prompt, *first.tokens, 7, 8, 9])
    (second,) = complete(engine, [following])
    assert second.cached_tokens == 100 + 89
    assert_same_answer(second, cold(following))


def test_salts_and_opting_out_share_nothing(llama):
    engine, prompt = load(llama), list(range(10, 60))
    salts = ["a", "b", None, None, "a"]
    cached = [complete(engine, [request(0, prompt, salt=salt)])[0].cached_tokens for salt in salts]
    assert cached == [0, 0, 0, 0, 49]


def test_answers_that_outgrow_the_memory_together_are_preempted_and_finish_as_cold(llama, cold):
    engine = load(llama, 330 * SLOT_BYTES)
    requests = [request(key, [key + 5] * 10, 300, sampling=Sampling(1.0, seed=key)) for key in range(3)]
    for each, answer in zip(requests, complete(engine, requests), strict=True):
        assert_same_answer(answer, cold(each))
        assert answer.cached_tokens == 0
    assert engine.discarded_tokens > 0
    assert_no_leak(engine.cache)


def test_a_cache_with_room_for_one_document_still_computes_each_once(llama):
    rng = random.Random(0)
    documents = [[start, *rng.choices(range(VOCABULARY), k=299)] for start in range(6)]
    prompts = [[*document, question, 9, 9] for document in documents for question in range(8)]
    rng.shuffle(prompts)
    engine = load(llama, 340 * SLOT_BYTES)
    answers = complete(engine, [request(*each) for each in enumerate(prompts)])
    assert sum(map(len, prompts)) - sum(answer.cached_tokens for answer in answers) == trie_size(prompts)
