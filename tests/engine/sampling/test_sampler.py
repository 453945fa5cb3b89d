from collections import Counter

import pytest
import torch

from prefixq_engine.request import Failure, Sampling
from prefixq_engine.sampling.sampler import Sampler, choose
from tests.support.engines import complete, load, request
from tests.support.tiny_models import gguf_parts, hf_model, write_gguf

PROBABILITIES = {3: 0.4, 300: 0.3, 301: 0.15, 999: 0.1, 0: 0.05}


@pytest.fixture(scope="module", params=["auto", pytest.param("float32", marks=pytest.mark.slow)])
def backend(request, llama):
    return load(llama, dtype=request.param).backend


def logits():
    result = torch.full((1000,), -torch.inf)
    result[list(PROBABILITIES)] = torch.tensor(list(PROBABILITIES.values())).log() + 50
    return result


@pytest.mark.parametrize(
    ("sampling", "weights"),
    [
        ({}, PROBABILITIES),
        ({"temperature": 0.5}, {token: p**2 for token, p in PROBABILITIES.items()}),
        ({"top_k": 2}, {3: 0.4, 300: 0.3}),
        ({"top_k": 5000}, PROBABILITIES),
        ({"top_p": 0.8}, {3: 0.4, 300: 0.3, 301: 0.15}),
        ({"top_p": 0.0}, {3: 1}),
        ({"min_p": 0.3}, {3: 0.4, 300: 0.3, 301: 0.15}),
        ({"min_p": 1.0}, {3: 1}),
        ({"top_k": 2, "top_p": 0.55}, {3: 1}),
    ],
)
def test_tokens_are_drawn_in_proportion_after_the_filters(backend, sampling, weights):
    sampler, row = Sampler(Sampling(**{"temperature": 1.0, "seed": -1} | sampling)), logits()
    counts = Counter(sampler.draw(backend, row) for _ in range(3000))
    expected = {token: weight / sum(weights.values()) for token, weight in weights.items()}
    assert {token: count / 3000 for token, count in counts.items()} == pytest.approx(expected, abs=0.03)


def test_a_nucleus_wider_than_the_first_guess_is_exact(backend):
    row = torch.linspace(0, 1, 5000)
    kept = int(Sampler(Sampling(1.0, top_p=0.9)).weights(backend, row).count_nonzero())
    assert kept == int((row.double().softmax(0).flip(0).cumsum(0) < 0.9).sum()) + 1


def test_top_k_keeps_the_lower_of_equally_likely_tokens(backend):
    weights = Sampler(Sampling(1.0, top_k=3)).weights(backend, torch.tensor([1.0, 2, 2, 0, 2, 3]))
    assert weights.nonzero().flatten().tolist() == [1, 2, 5]


def test_greedy_takes_the_best_token(backend):
    assert choose(backend, logits()[None], [Sampler(Sampling(0.0, top_k=3))]).tolist() == [3]


def test_a_seeded_answer_depends_on_its_seed_and_not_on_its_neighbours(llama):
    requests = [request(key, [9, 8, 7], 20, sampling=Sampling(1.0, seed=seed)) for key, seed in enumerate([1, 2, 1])]
    together = [answer.tokens for answer in complete(load(llama), requests)]
    assert together[0] == together[2] == complete(load(llama), requests[:1])[0].tokens
    assert together[0] != together[1]


def test_logits_that_are_not_numbers_fail_that_request_alone(tmp_path):
    metadata, tensors = gguf_parts(hf_model("llama"))
    tensors["token_embd.weight"][77] = float("nan")
    engine = load(write_gguf(tmp_path / "model.gguf", metadata, tensors))
    bad, good = complete(engine, [request(0, [5, 77, 6], 1), request(1, [5, 9, 9, 9], 1)])
    assert isinstance(bad, Failure)
    assert len(good.tokens) == 1


def test_a_suppressed_token_is_never_generated_and_keeps_its_logprob(tmp_path):
    metadata, tensors = gguf_parts(hf_model("llama"))
    (free,) = complete(load(write_gguf(tmp_path / "a.gguf", metadata, tensors)), [request(0, [9], 1, logprobs=2)])
    metadata["tokenizer.ggml.suppress_tokens"] = free.tokens
    (bound,) = complete(load(write_gguf(tmp_path / "b.gguf", metadata, tensors)), [request(0, [9], 1, logprobs=2)])
    assert bound.tokens == [free.logprobs[0].top[1][0]]
    assert bound.logprobs[0].top == free.logprobs[0].top
