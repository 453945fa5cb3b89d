"""A GPU's engine launches a step before it finishes the last. With the CPU's kernels, that must change no bit."""

import random
from dataclasses import replace

import pytest

from prefixq_engine.backends.step import Step
from prefixq_engine.request import Failure, Sampling
from prefixq_engine.runner import Runner
from prefixq_engine.sampling.open_answers import OpenAnswers
from prefixq_engine.scheduling import step_size
from tests.support.engines import (
    assert_no_leak,
    assert_same_answer,
    complete,
    load,
    load_ahead,
    random_prompts,
    request,
)
from tests.support.stores import text
from tests.support.tiny_models import STATE_KINDS, VOCABULARY, gguf_parts, hf_model, write_gguf
from tests.support.variants import seeds

SAMPLINGS = [Sampling(), Sampling(0.9), Sampling(1.0, repetition_penalty=1.2, frequency_penalty=0.5)]
OUT_OF_MEMORY = [
    "CUDA out of memory. Tried to allocate 2.00 GiB",
    "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
    "CUDA error: out of memory",
    "Triton Error [CUDA]: out of memory",
    "CUDA driver error: CUDA_ERROR_OUT_OF_MEMORY",
]


def in_turn(path, requests):
    return complete(load(path, dtype="auto", reuse=False), requests)


def random_request(rng, key, prompt):
    """Many end before `max_tokens`, at a stop string or with their grammar."""
    return request(
        key,
        prompt,
        rng.choice([1, 2, 9, 70]),
        sampling=replace(rng.choice(SAMPLINGS), seed=key),
        stop=rng.choice([(), ("e",), ("a", "o")]),
        grammar=rng.choice([None, None, "start: /[a-z]{3,9}/"]),
        n=rng.choice([1, 1, 3]),
        priority=rng.randrange(2),
        tenant=rng.choice("ab"),
        score_prompt=rng.random() < 0.15,
    )


def test_a_step_is_launched_before_the_last_one_is_finished(llama, monkeypatch):
    events = []
    for owner, name in ((Runner, "launch"), (OpenAnswers, "finish")):
        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given, m=method: events.append(m.__name__) or m(*given))
    complete(load_ahead(llama), [request(0, [5, 6], 3)])
    assert events == ["launch", "launch", "finish", "launch", "finish", "finish"]


@seeds(8, quick=1)
def test_answers_are_those_of_steps_in_turn_with_stops_forks_cancels_and_preemption(quantised, kind, seed):
    rng, path = random.Random(f"{kind}{seed}"), quantised(STATE_KINDS[kind])
    prompts = random_prompts(rng, 10, VOCABULARY, longest_branch=20)
    requests = [random_request(rng, 10 * key, prompt) for key, prompt in enumerate(prompts)]
    expected = {answer.key: answer for answer in in_turn(path, requests)}
    longest = max(len(each.prompt) + each.max_tokens for each in requests)
    limits = {"prefill_tokens": rng.choice([7, 64]), "sequences": rng.choice([2, 64])}
    engine = load_ahead(path, pools=(longest * rng.choice([1, 2, 20]), 8), **limits)

    pending, answers, cancelled = requests.copy(), {}, set()
    while pending or len(engine):
        if pending and rng.random() < 0.3:
            engine.submit([pending.pop() for _ in range(rng.randint(1, len(pending)))])
        if rng.random() < 0.02:
            unlucky = rng.choice(requests)
            engine.cancel_requests([unlucky.key])
            cancelled.update(unlucky.keys)
        answers |= {answer.key: answer for answer in engine.step()}

    assert answers.keys() | cancelled == expected.keys()
    for key, answer in answers.items():
        assert_same_answer(answer, expected[key])
        assert (answer.text, answer.prompt_logprobs) == (expected[key].text, expected[key].prompt_logprobs)
    prefilled = sum(len(prompts[done.request_key // 10]) - done.cached_tokens for done in answers.values())
    decoded = sum(len(done.tokens) - 1 for done in answers.values())
    assert engine.computed_tokens == prefilled + decoded + engine.discarded_tokens
    assert_no_leak(engine.cache)


def test_the_next_turn_reuses_an_answer_that_stopped_early_and_is_as_cold(quantised, kind):
    path = quantised(STATE_KINDS[kind])
    engine, first = load_ahead(path), request(0, text(0, 50), 40, stop=("e",))
    (answer,) = complete(engine, [first])
    assert (answer.finish_reason, engine.discarded_tokens) == ("stop", 1)
    second = request(1, [*first.prompt, *answer.tokens, 5, 6])
    (later,) = complete(engine, [second])
    assert later.cached_tokens >= len(second.prompt) - 3
    assert_same_answer(later, *in_turn(path, [second]))


def test_a_key_that_is_used_again_gets_nothing_of_the_cancelled_request(llama):
    engine, new = load_ahead(llama), request(0, text(1, 9))
    engine.submit([request(0, text(0, 9), 50)])
    engine.step(), engine.step()
    engine.cancel([0])
    assert_same_answer(*complete(engine, [new]), *in_turn(llama, [new]))


def test_logits_that_are_not_numbers_fail_that_request_alone(tmp_path):
    metadata, tensors = gguf_parts(hf_model("llama"))
    tensors["token_embd.weight"][77] = float("nan")
    path = write_gguf(tmp_path / "model.gguf", metadata, tensors)
    requests = [request(0, [5, 77, 6]), request(1, [5, 9, 9, 9])]
    engine = load_ahead(path)
    bad, good = complete(engine, requests)
    assert isinstance(bad, Failure)
    assert_same_answer(good, in_turn(path, requests)[1])
    assert_no_leak(engine.cache)


@pytest.mark.parametrize("where", ["layer", "sampling"])
@pytest.mark.parametrize("failing_call", [1, 2, 5])
def test_running_out_of_memory_in_either_half_changes_no_answer(quantised, where, failing_call, monkeypatch):
    path = quantised("qwen3_5_text")
    requests = [request(3 * key, text(key, 30), 8, sampling=Sampling(1.0, seed=key), n=key + 1) for key in range(3)]
    expected, engine, calls = in_turn(path, requests), load_ahead(path), []
    owner, name = (Step, "store_kv") if where == "layer" else (type(engine.backend), "choose")
    method = getattr(owner, name)

    def scarce(*arguments):
        result = method(*arguments)
        calls.append(None)
        if len(calls) == failing_call:
            raise RuntimeError(OUT_OF_MEMORY[0])
        return result

    monkeypatch.setattr(owner, name, scarce)
    for answer, same in zip(complete(engine, requests), expected, strict=True):
        assert_same_answer(answer, same)
    assert engine.discarded_tokens > 0
    assert_no_leak(engine.cache)


@pytest.mark.parametrize("message", OUT_OF_MEMORY)
def test_steps_shrink_when_any_library_lacks_memory_and_grow_back_later(llama, message, monkeypatch):
    monkeypatch.setattr(step_size, "FIRST_WAIT", 4)
    engine, store_kv, rows = load_ahead(llama, prefill_tokens=16), Step.store_kv, []

    def scarce_once(step, layer, *arguments):
        rows.extend([len(step.tokens)] if layer == 0 else [])
        if len(rows) == 1:
            raise RuntimeError(message)
        store_kv(step, layer, *arguments)

    monkeypatch.setattr(Step, "store_kv", scarce_once)
    (answer,) = complete(engine, [request(0, text(0, 64), 1)])
    assert (rows, len(answer.tokens)) == ([16, 8, 8, 8, 8, 16, 16], 1)


def test_another_error_of_cuda_is_no_lack_of_memory(llama, monkeypatch):
    def faulty(*_):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    engine = load_ahead(llama)
    monkeypatch.setattr(Step, "store_kv", faulty)
    with pytest.raises(RuntimeError, match="illegal memory access"):
        complete(engine, [request(0, [5, 6])])
