"""A prompt's own logprobs, which are kept with its prefixes."""

import random

import pytest

from prefixq_engine.backends.step import Step
from prefixq_engine.cache.scores import SCORE_BYTES, ScoreCache
from tests.support.engines import assert_no_leak, complete, load, load_ahead, random_prompts, request, trie_size
from tests.support.stores import text
from tests.support.tiny_models import STATE_KINDS, VOCABULARY, hf_logprobs, hf_model
from tests.support.variants import seeds

PROMPT = text(0, 150)


def scored(key, prompt, max_tokens=1, **options):
    return request(key, prompt, max_tokens, **{"score_prompt": True, "logprobs": 1} | options)


def cold_scores(path, requests):
    return [answer.prompt_logprobs for answer in complete(load(path, dtype="auto", reuse=False), requests)]


@pytest.mark.parametrize("model_type", ["llama", "gemma4_text", "qwen3_5_text"])
def test_a_prompt_that_was_cached_without_logprobs_is_scored_as_by_transformers(tiny, model_type):
    engine = load(tiny(model_type), prefill_tokens=100)
    complete(engine, [request(0, PROMPT)])
    whole, plain, short = complete(engine, [scored(0, PROMPT, 2), request(1, PROMPT), scored(2, PROMPT[:90], 0)])
    expected, _ = hf_logprobs(hf_model(model_type), PROMPT[:1], PROMPT[1:])
    assert [entry.chosen for entry in whole.prompt_logprobs] == pytest.approx(expected, abs=2e-3)
    assert [entry.chosen for entry in short.prompt_logprobs] == pytest.approx(expected[:89], abs=2e-3)
    assert (plain.cached_tokens, short.tokens) == (len(PROMPT) - 1, [])
    assert whole.tokens == plain.tokens[:2]


@pytest.mark.parametrize("together", [4, 32], ids=["question by question", "all at once"])
def test_a_few_shot_evaluation_pays_for_its_examples_and_each_question_once(quantised, kind, together):
    path, shots = quantised(STATE_KINDS[kind]), text(0, 300)
    questions = [[*shots, *text(number, 40 + number)] for number in range(1, 9)]
    prompts = [[*question, *text(10 + option, 1 + option)] for question in questions for option in range(4)]
    requests = [scored(key, prompt) for key, prompt in enumerate(prompts)]
    engine = load(path, dtype="auto", prefill_tokens=100)
    answers = []
    for first in range(0, len(requests), together):
        answers += complete(engine, requests[first : first + together])
    unannounced_fork = len(shots) if together == 4 and kind != "full" else 0  # It has no snapshot until it is met.
    assert engine.computed_tokens <= trie_size(prompts) + len(prompts) + unannounced_fork
    assert [answer.prompt_logprobs for answer in answers[::5]] == cold_scores(path, requests[::5])
    assert sum(len(each.prompt) for each in requests) - sum(a.cached_tokens for a in answers) == engine.computed_tokens


def test_scores_are_not_shared_between_salts_or_numbers_of_alternatives(llama):
    engine = load(llama)
    requests = [scored(0, PROMPT), scored(1, PROMPT, salt="b"), scored(2, PROMPT, salt=None)]
    requests += [scored(3, PROMPT, logprobs=3), scored(4, PROMPT)]
    answers = [complete(engine, [each])[0] for each in requests]
    assert [answer.cached_tokens for answer in answers] == [0, 0, 0, 0, len(PROMPT) - 1]
    assert [len(answer.prompt_logprobs[5].top) for answer in answers] == [1, 1, 1, 3, 1]
    assert not any(answer.missed for answer in answers)


def test_a_preempted_prompt_is_scored_once(llama):
    requests = [scored(key, PROMPT[key : key + 20], 120) for key in range(2)]
    engine = load(llama, pools=(200, 0))
    assert [len(answer.prompt_logprobs) for answer in complete(engine, requests)] == [19, 19]
    assert engine.discarded_tokens


@seeds(8, quick=1)
def test_scores_are_as_cold_with_cancels_evictions_and_steps_that_run_out_of_memory(quantised, kind, seed, monkeypatch):
    rng, path = random.Random(f"{kind}{seed}"), quantised(STATE_KINDS[kind])
    prompts = random_prompts(rng, 16, VOCABULARY, longest_branch=40)
    requests = [scored(key, each, rng.choice([0, 1, 5]), score_prompt=True) for key, each in enumerate(prompts)]
    expected = cold_scores(path, requests)
    longest = max(map(len, prompts)) + 5
    engine = load_ahead(path, pools=(longest * rng.choice([1, 2, 20]), 8), prefill_tokens=rng.choice([16, 64]))
    engine.cache.scores = ScoreCache(rng.choice([20, 10_000]) * SCORE_BYTES)
    store_kv, calls_to_failure = Step.store_kv, [rng.randint(1, 12)]

    def scarce(*arguments):
        calls_to_failure[0] -= 1
        if calls_to_failure == [0]:
            raise MemoryError
        store_kv(*arguments)

    monkeypatch.setattr(Step, "store_kv", scarce)
    pending, answers = requests.copy(), {}
    while pending or len(engine):
        if pending and rng.random() < 0.5:
            engine.submit([pending.pop() for _ in range(rng.randint(1, len(pending)))])
        if rng.random() < 0.2:
            engine.cancel([rng.randrange(len(requests) // 2)])
        answers |= {answer.key: answer for answer in engine.step()}
    assert len(answers) >= len(requests) // 2
    assert all(answer.prompt_logprobs == expected[key] for key, answer in answers.items())
    assert_no_leak(engine.cache)
