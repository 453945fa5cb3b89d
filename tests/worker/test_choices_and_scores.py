import random

import pytest
import torch

from prefixq.protocol.errors import RequestError
from prefixq_engine.request import Sampling
from prefixq_engine.weights.gguf_file import read_gguf
from prefixq_worker.dispatch.prompter import Prompter
from tests.support.bodies import Answering
from tests.support.engines import assert_no_leak, assert_same_answer, complete, load, poison, request
from tests.support.processes import COMPLETIONS
from tests.support.tiny_models import VOCABULARY, hf_model

PROMPT = random.Random(0).choices(range(4, VOCABULARY), k=150)


@pytest.fixture(scope="module")
def ask(llama):
    return Answering(llama)


def finish(engine, *requests):
    engine.submit(requests)
    done = {}
    while len(engine):
        done |= {outcome.key: outcome for outcome in engine.step()}
    assert_no_leak(engine.cache)
    return [done[key] for key in sorted(done)]


@pytest.mark.parametrize("max_tokens", [1, 6])
@pytest.mark.parametrize("salt", ["", None])
def test_n_answers_come_from_one_prefill_and_equal_separate_requests(model, salt, max_tokens):
    engine = load(model, sequences=3)
    poison(engine)
    forked = finish(engine, request(0, PROMPT, max_tokens, n=5, salt=salt, sampling=Sampling(1.0, seed=7)))
    assert engine.computed_tokens == len(PROMPT) + 5 * (max_tokens - 1)
    apart = [request(index, PROMPT, max_tokens, sampling=Sampling(1.0, seed=7 + index)) for index in range(5)]
    for answer, expected in zip(forked, complete(load(model, reuse=False), apart), strict=True):
        assert_same_answer(answer, expected)


def test_forks_are_right_in_the_smallest_cache_and_can_be_cancelled(model):
    wanted = request(0, PROMPT, 40, n=4, sampling=Sampling(1.0, seed=1))
    engine = load(model, pools=(200, 2))
    for answer, expected in zip(finish(engine, wanted), finish(load(model), wanted), strict=True):
        assert_same_answer(answer, expected)
    engine.submit([wanted])
    while len(engine) == 1:
        engine.step()
    engine.cancel(wanted.keys)
    assert_no_leak(engine.cache)


def test_echo_has_the_shape_that_evaluation_harnesses_read(ask):
    prompts = ["Café <|im_end|> au lait", PROMPT[:5]]
    body = ask.complete(prompts, echo=True, logprobs=1, max_tokens=1, n=2, ignore_eos=True)
    assert [choice["index"] for choice in body["choices"]] == [0, 1, 2, 3]
    assert body["usage"]["prompt_tokens"] == len(ask.engine.tokenizer.encode(prompts[0])) + 5
    first, last = body["choices"][0], body["choices"][3]["logprobs"]
    assert first["text"].startswith(prompts[0])
    offsets, tokens = first["logprobs"]["text_offset"], first["logprobs"]["tokens"]
    assert (offsets[tokens.index("<|im_end|>")], offsets[-1]) == (5, len(prompts[0]))
    assert (len(last["tokens"]), last["token_logprobs"][0], last["top_logprobs"][0]) == (6, None, None)
    assert last["token_logprobs"][-1] == max(last["top_logprobs"][-1].values())
    alone = ask.complete(prompts[0], echo=True, logprobs=0, max_tokens=0)
    assert (alone["choices"][0]["text"], alone["usage"]["completion_tokens"]) == (prompts[0], 0)
    assert (ask.result.cut_off_answers, ask.result.empty_answers) == (0, 0)


def test_bias_and_penalties_follow_their_definitions_and_leave_logprobs_alone(ask):
    options = {
        "presence_penalty": 0.4,
        "frequency_penalty": 0.3,
        "repetition_penalty": 1.2,
        "logit_bias": {"9": 7, "8": 6},
    }
    choice = ask.complete(PROMPT, max_tokens=30, ignore_eos=True, return_token_ids=True, logprobs=0, **options)[
        "choices"
    ][0]
    model, answer = hf_model("llama"), choice["token_ids"]
    with torch.no_grad():
        rows = model(torch.tensor([PROMPT + answer])).logits[0, len(PROMPT) - 1 : -1]
    for at, logits in enumerate(rows):
        assert choice["logprobs"]["token_logprobs"][at] == pytest.approx(
            float(logits.log_softmax(0)[answer[at]]), abs=2e-3
        )
        logits[[9, 8]] += torch.tensor([7, 6])
        seen, counts = list({*PROMPT, *answer[:at]}), torch.tensor(answer[:at]).long().bincount(minlength=VOCABULARY)
        logits[seen] = torch.where(logits[seen] > 0, logits[seen] / 1.2, logits[seen] * 1.2)
        assert answer[at] == (logits - 0.3 * counts - 0.4 * (counts > 0)).argmax()
    assert 2 < answer.count(9) + answer.count(8) < 30


def test_a_biased_token_must_be_in_the_vocabulary(ask):
    with pytest.raises(RequestError, match=r"logit_bias.*511"):
        ask.complete("Hi", logit_bias={"512": 1})


def test_a_response_of_too_many_logprobs_is_refused(llama):
    prompter = Prompter(read_gguf(llama).metadata, 1 << 20)
    scored = {"prompt": [5] * 32_000, "echo": True, "logprobs": 20, "max_tokens": 1}
    with pytest.raises(RequestError, match="logprobs, and the most is 10,000,000"):
        prompter.read(COMPLETIONS, scored | {"n": 128}, 0)
    prompter.read(COMPLETIONS, scored | {"max_tokens": 900_000}, 0)
    prompter.read(COMPLETIONS, scored | {"prompt": [[5] * 8000] * 64, "logprobs": 10}, 0)
