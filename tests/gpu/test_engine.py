"""The whole engine, through the interpreted kernels and replayed steps."""

import random
from dataclasses import replace

import pytest
import torch

from prefixq_engine.backends.cuda import attention
from prefixq_engine.backends.cuda.backend import CudaBackend
from prefixq_engine.request import Sampling
from prefixq_engine.state.memory import Overwritten
from tests.support.embeddings import embedded
from tests.support.engines import (
    assert_no_leak,
    assert_same_answer,
    complete,
    least_memory,
    load,
    poison,
    random_prompts,
    request,
    rounding_error,
)
from tests.support.stores import Site, text, with_endings
from tests.support.tiny_models import (
    END_OF_TEXT,
    EVERY_ARCHITECTURE,
    EXPERTS_OF_32,
    IM_END,
    VOCABULARY,
    hf_model,
    without_choice,
    write_parrot,
    write_quantised,
)

BFLOAT16 = 0.1
"""Of the mean logprob. These models are made to magnify any slip: a wrong index moves it by about 1."""


@pytest.fixture
def trusted(gpu, monkeypatch):
    """Skips the check at start-up, which takes most of a test's time, and lets short prefixes be shared."""
    monkeypatch.setattr(CudaBackend, "verify", lambda *_: None)
    monkeypatch.setattr(attention, "SHARING", attention.SHARING._replace(worth=16))
    return gpu


def cold(model, requests):
    engine = load(model, reuse=False, device="cpu")
    return [complete(engine, [each])[0] for each in requests]


@pytest.mark.parametrize("model_type", EVERY_ARCHITECTURE)
def test_a_quantised_model_passes_its_checks_and_stays_close_to_float32(gpu, model_type, tmp_path):
    path = write_quantised(tmp_path / "q.gguf", without_choice(model_type))
    with torch.device("meta"):  # A tensor that was made without naming its device is then of no use.
        engine, requests = load(path, dtype="auto", sequences=8), with_endings(text(0, 40), *range(6))
        answers = complete(engine, [replace(each, sampling=Sampling(0.5, top_p=0.9, seed=0)) for each in requests])
    assert (engine.backend.fallbacks, engine.graph_steps) == ({}, engine.steps)
    assert "quantised" in engine.backend.name
    assert rounding_error(path, requests, answers) < BFLOAT16


def test_attention_temperature_follows_the_positions_of_replayed_steps(trusted, tiny):
    """The answer passes position 16, where the temperature first changes."""
    path, requests = tiny("ministral3"), [request(0, text(0, 15), 4)]
    with torch.device("meta"):
        engine = load(path, sequences=1)
        (answer,) = complete(engine, requests)
    assert engine.graph_steps == engine.steps
    assert_same_answer(answer, cold(path, requests)[0])


def test_rows_go_to_their_own_experts(trusted, tmp_path):
    path = write_quantised(tmp_path / "q.gguf", hf_model("qwen3_5_moe_text", **EXPERTS_OF_32))
    requests = with_endings(text(0, 20), 0, 1, 2)
    for answer, expected in zip(complete(load(path, sequences=4), requests), cold(path, requests), strict=True):
        assert_same_answer(answer, expected)


@pytest.mark.parametrize("seed", range(3))
def test_reuse_equals_cold_for_any_tree_chunk_size_and_memory(trusted, model, kind, seed):
    rng = random.Random(f"{kind}{seed}")
    requests = [
        request(key, prompt, rng.choice([1, 3, 9]), sampling=Sampling(rng.choice([0, 0.9]), seed=key))
        for key, prompt in enumerate(random_prompts(rng, 8, VOCABULARY, longest_branch=60))
    ]
    slots = round(max(len(each.prompt) + each.max_tokens for each in requests) * [1.2, 4, 50][seed])
    memory = least_memory(model, lambda budget: budget.capacity >= slots)
    engine = load(model, memory, prefill_tokens=rng.choice([31, 129]), sequences=8)
    poison(engine)
    answers = complete(engine, requests[:5]) + complete(engine, requests[5:])
    for answer, expected in zip(answers, cold(model, requests), strict=True):
        assert_same_answer(answer, expected)
    assert trusted.replays
    assert_no_leak(engine.cache)


def test_forked_answers_pass_the_window_and_finish_as_cold(trusted, model):
    engine = load(model, sequences=4)
    each = request(0, text(0, 26), 10, n=3, sampling=Sampling(1.0, seed=5))
    engine.submit([each])
    answers = {}
    while len(engine):
        answers |= {answer.key: answer for answer in engine.step()}
    alone = [replace(each, n=1, sampling=Sampling(1.0, seed=5 + key)) for key in range(3)]
    for key, expected in enumerate(cold(model, alone)):
        assert_same_answer(answers[key], expected)
    assert trusted.replays == engine.steps == 11


@pytest.mark.parametrize("dtype", ["auto", "float32"])
def test_each_answer_of_a_padded_step_stops_for_its_own_reason(trusted, dtype, tmp_path):
    follows = {50: 51, 51: IM_END, 60: 61, 61: 62, 62: END_OF_TEXT, 70: 71, 71: 72, 72: 73, 73: 70}
    engine = load(write_parrot(tmp_path / "parrot.gguf", follows), dtype=dtype, sequences=8)
    stop = engine.tokenizer.decode([73, 70])
    asked = [(50, 9, ()), (60, 9, ()), (70, 9, (stop,)), (70, 6, ()), (70, 1, ())]
    answers = complete(engine, [request(key, [a], b, stop=c, ignore_eos=False) for key, (a, b, c) in enumerate(asked)])
    assert [(answer.tokens, answer.finish_reason) for answer in answers] == [
        ([51, IM_END], "stop"),
        ([61, 62, END_OF_TEXT], "stop"),
        ([71, 72, 73, 70], "stop"),
        ([71, 72, 73, 70, 71, 72], "length"),
        ([71], "length"),
    ]
    assert trusted.replays == engine.steps == 6


def test_a_step_that_outgrows_its_graph_runs_without_it(trusted, llama, monkeypatch):
    monkeypatch.setattr(attention, "MOST_KEYS", 50)
    requests = [request(key, [*text(0, 20 + 20 * key), 3]) for key in range(4)]
    for answer, expected in zip(complete(load(llama, sequences=4), requests), cold(llama, requests), strict=True):
        assert_same_answer(answer, expected)
    assert not trusted.replays


def test_scores_penalties_and_grammars(trusted, llama):
    shaped = Sampling(logit_bias={7: 3.0}, repetition_penalty=1.5, frequency_penalty=0.5)
    requests = [request(0, text(0, 70), score_prompt=True), request(1, text(1, 9), sampling=shaped, logprobs=3)]
    requests.append(request(2, text(2, 9), grammar="start: /[0-9]{9}/"))
    with torch.device("meta"):
        answers = complete(load(llama, sequences=3), requests)
    assert answers[2].text.isdigit()
    for answer, expected in zip(answers, cold(llama, requests), strict=True):
        assert_same_answer(answer, expected)
        scores = [[entry.chosen for entry in each.prompt_logprobs] for each in (answer, expected)]
        assert scores[0] == pytest.approx(scores[1], abs=1e-3)


@pytest.mark.parametrize("dtype", ["auto", "float32"])
def test_embeddings_beside_an_answer_leave_the_graphs_only_for_a_mean(trusted, llama, dtype):
    together = [request(0, text(0, 9), 2), embedded(1, text(1, 12), "last"), embedded(2, text(0, 5), "last")]
    with_mean = [embedded(3, text(2, 20), "mean"), embedded(4, text(3, 4), "last")]
    with torch.device("meta"):
        engine = load(llama, dtype=dtype, sequences=3, prefill_tokens=16)
        answers = complete(engine, together)
        assert engine.graph_steps == engine.steps
        answers += complete(engine, with_mean)
    expected = cold(llama, together + with_mean)
    for answer, on_cpu in zip(answers, expected, strict=True):
        assert list(answer.embedding) == pytest.approx(list(on_cpu.embedding), abs=0.02 if dtype == "auto" else 1e-4)
    assert answers[0].tokens[0] == expected[0].tokens[0]


@pytest.mark.parametrize("writer", [{"dtype": "auto"}, {"dtype": "float32", "device": "cpu"}], ids=["GPU", "CPU"])
def test_checkpoints_are_restored(trusted, model, writer, tmp_path):
    site, later = Site(model, tmp_path, least_tokens=200), with_endings(text(0, 270), 2, 3)
    site.restart(sequences=2, **writer).run(with_endings(text(0, 270), 0, 1, max_tokens=1))
    assert site.restart(dtype="auto", sequences=2, inexact="device" in writer).run(later) == 40
    assert rounding_error(model, later, site.answers) < BFLOAT16


def test_an_emptied_cache_gives_its_memory_back_at_once_and_gets_new_graphs(trusted, llama):
    engine, each = load(llama, sequences=1), request(0, [5, 6])
    view = engine._runner.state.views()["0.keys"]
    engine.reset()
    with pytest.raises(Overwritten):
        view.export(each.prompt.astype(int))
    assert_same_answer(*complete(engine, [each]), *cold(llama, [each]))
