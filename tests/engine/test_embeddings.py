"""A prompt's embedding, from its last token or from the mean of all."""

import random

import numpy as np
import pytest

from prefixq_engine.backends.step import Step
from prefixq_engine.errors import PromptError
from prefixq_engine.models.decoder import Decoder
from prefixq_engine.request import Pooling, Request
from prefixq_engine.sampling.open_answers import OpenAnswers
from prefixq_engine.tokens import as_tokens
from tests.support.embeddings import embedded, hf_embedding
from tests.support.engines import (
    assert_no_leak,
    assert_same_answer,
    complete,
    load,
    load_ahead,
    random_prompts,
    request,
    trie_size,
)
from tests.support.stores import Site, text
from tests.support.tiny_models import EVERY_ARCHITECTURE, STATE_KINDS, VOCABULARY, gguf_parts, hf_model, write_gguf
from tests.support.variants import kinds, seeds, slow_except

PROMPT = text(0, 90)


def alone(path, requests):
    engine = load(path, dtype="auto", reuse=False)
    return [complete(engine, [each])[0] for each in requests]


def behind_an_instruction(*numbers):
    return [embedded(number, [*text(0, 300), 9 + number, *text(number, 19)], "last") for number in numbers]


@pytest.mark.parametrize("model_type", slow_except(EVERY_ARCHITECTURE, ["qwen3", "gemma4_text"]))
def test_embeddings_are_those_of_transformers(tiny, model_type):
    asked = [(PROMPT, "last", None), (PROMPT, "mean", None), (PROMPT[:50], "last", 7), (PROMPT[:1], "mean", 20)]
    requests = [embedded(key, prompt, pooling, dimensions=size) for key, (prompt, pooling, size) in enumerate(asked)]
    model = hf_model(model_type)
    for answer, each in zip(complete(load(tiny(model_type), prefill_tokens=40), requests), asked, strict=True):
        assert list(answer.embedding) == pytest.approx(hf_embedding(model, *each), abs=1e-4)
        assert answer.tokens == []


def test_inputs_behind_one_instruction_compute_it_once_and_no_logits(quantised, kind, monkeypatch):
    path, requests = quantised(STATE_KINDS[kind]), behind_an_instruction(1, 2, 3, 4)
    engine, logits, rows_with_logits = load(path, dtype="auto"), Decoder.logits, []
    monkeypatch.setattr(Decoder, "logits", lambda model, x: rows_with_logits.append(len(x)) or logits(model, x))
    answers = complete(engine, requests)
    assert engine.computed_tokens == trie_size([each.prompt for each in requests])
    assert [answer.cached_tokens for answer in answers] == [0, 300, 300, 300]
    assert sum(rows_with_logits) == 0
    assert answers[-1].embedding == alone(path, requests[-1:])[0].embedding


@kinds(quick="recurrent")
def test_an_instruction_is_restored_from_its_checkpoint_for_the_last_token_but_not_for_a_mean(model, tmp_path):
    site = Site(model, tmp_path, least_tokens=200)
    site.restart(dtype="auto").run(behind_an_instruction(1, 2))
    [last] = behind_an_instruction(3)
    later = [last, embedded(4, last.prompt, "mean")]
    assert site.restart(dtype="auto").run(later) == 20 + 320
    assert [answer.restored_tokens for answer in site.answers] == [300, 0]
    assert [answer.embedding for answer in site.answers] == [answer.embedding for answer in alone(model, later)]


@pytest.mark.parametrize("loader", [load_ahead, load], ids=["ahead", "in turn"])
def test_a_mean_that_is_preempted_halfway_starts_over(llama, loader):
    options = {} if loader is load_ahead else {"dtype": "auto"}
    engine, mean = loader(llama, pools=(100, 0), prefill_tokens=16, **options), embedded(0, PROMPT, "mean")
    engine.submit([mean])
    assert engine.step() + engine.step() + engine.step() == []
    engine.submit([request(1, text(1, 60), priority=1)])
    answers = {}
    while len(engine):
        answers |= {answer.key: answer for answer in engine.step()}
    assert engine.discarded_tokens == 48
    assert answers[0].embedding == alone(llama, [mean])[0].embedding


@seeds(8, quick=1)
def test_embeddings_keep_their_bits_in_company_with_cancels_and_lack_of_memory(quantised, kind, seed, monkeypatch):
    rng, path = random.Random(f"{kind}{seed}"), quantised(STATE_KINDS[kind])
    requests = []
    for key, prompt in enumerate(random_prompts(rng, 18, VOCABULARY, longest_branch=40)):
        priority = rng.choice([0, 0, 1])
        generating = request(key, prompt, 5, score_prompt=rng.random() < 0.3, priority=priority)
        requests.append(embedded(key, prompt, ["last", "mean"][key % 2], priority=priority) if key % 3 else generating)
    expected = alone(path, requests)
    longest = max(len(each.prompt) for each in requests) + 5
    engine = load_ahead(path, pools=(longest * rng.choice([1, 2, 20]), 8), prefill_tokens=rng.choice([13, 64]))

    def fail_once(owner, name, at_call):
        method, calls = getattr(owner, name), iter(range(1, 1 << 30))

        def scarce(*arguments):
            if next(calls) == at_call:
                raise MemoryError
            return method(*arguments)

        monkeypatch.setattr(owner, name, scarce)

    fail_once(Step, "store_kv", rng.randint(1, 12))
    fail_once(OpenAnswers, "sample", rng.randint(2, 8))
    pending, answers = requests.copy(), {}
    while pending or len(engine):
        if pending and rng.random() < 0.5:
            engine.submit([pending.pop() for _ in range(rng.randint(1, len(pending)))])
        if rng.random() < 0.2:
            engine.cancel([rng.randrange(6)])
        answers |= {answer.key: answer for answer in engine.step()}
    assert answers.keys() >= set(range(6, 18))
    for key, answer in answers.items():
        assert answer.embedding == expected[key].embedding
        assert_same_answer(answer, expected[key])
    assert_no_leak(engine.cache)


def test_an_embedding_that_is_not_numbers_fails_alone(tmp_path):
    metadata, tensors = gguf_parts(hf_model("llama"))
    tensors["token_embd.weight"][5] = np.nan
    engine = load(write_gguf(tmp_path / "damaged.gguf", metadata, tensors), dtype="auto")
    last, mean, sound = complete(
        engine, [embedded(0, [5], "last"), embedded(1, [6, 5], "mean"), embedded(2, [7], "last")]
    )
    assert (last.code, mean.code) == ("model_error", "model_error")
    assert np.linalg.norm(sound.embedding) == pytest.approx(1)


def test_what_cannot_be_embedded_is_not_accepted(llama):
    engine = load(llama)
    with pytest.raises(PromptError, match="'dimensions' is 65, but this model's embeddings have 64"):
        engine.submit([embedded(0, PROMPT, "last", dimensions=65)])
    generating = Request(0, as_tokens(PROMPT), 3, pooling=Pooling.LAST)
    for wrong in (embedded(0, [], "mean"), embedded(0, PROMPT, "last", n=2), generating):
        with pytest.raises(ValueError, match="request 0"):
            engine.submit([wrong])
