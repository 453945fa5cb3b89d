"""The probabilities among a request's choices."""

import math
import random
from collections import Counter

import pytest
import torch

from prefixq_engine.request import Sampling
from tests.support.engines import assert_no_leak, complete, load, load_ahead, random_prompts, request
from tests.support.stores import text
from tests.support.tiny_models import END_OF_TEXT, IM_END, STATE_KINDS, VOCABULARY, hf_model
from tests.support.variants import seeds

PROMPT = text(0, 70)
CHOICES = [[10, 20, 30, 31, 32], [10, 20, 40, 41], [10, 50], [10], [60, 61, 62, 63]]
"""They part before their first token, behind 10 and behind 10 20."""


def weighed(key, prompt, choices, max_tokens=0, **options):
    return request(key, prompt, max_tokens, choices=choices, weigh_choices=True, **options)


def by_transformers(model, prompt, choices):
    """The probability of each choice when every token is drawn from those that keep the answer among the choices."""
    probabilities = []
    for choice in choices:
        with torch.no_grad():
            rows = model(torch.tensor([[*prompt, *choice]])).logits[0, len(prompt) - 1 :].double().exp()
        probability = 1.0
        for depth, row in enumerate(rows):
            following = {tuple(other[depth : depth + 1]) for other in choices if other[:depth] == choice[:depth]}
            weights = {token: float(row[list(token) or [IM_END, END_OF_TEXT]].sum()) for token in following}
            probability *= weights[tuple(choice[depth : depth + 1])] / sum(weights.values())
        probabilities.append(probability)
    return probabilities


@pytest.mark.parametrize("salt", ["", None])
def test_probabilities_are_those_of_transformers_and_nothing_is_computed_beyond_the_partings(model, kind, salt):
    engine = load(model)
    (answer,) = complete(engine, [weighed(0, PROMPT, CHOICES, salt=salt)])
    expected = by_transformers(hf_model(STATE_KINDS[kind]), PROMPT, CHOICES)
    assert answer.choice_logprobs == pytest.approx([math.log(each) for each in expected], abs=2e-3)
    assert math.fsum(map(math.exp, answer.choice_logprobs)) == pytest.approx(1, abs=1e-12)
    assert (answer.tokens, answer.choice_tokens, answer.computed_choice_tokens) == ([], 2, 2)
    assert engine.computed_tokens == len(PROMPT) + 2
    assert_no_leak(engine.cache)


def test_weighing_by_the_mean_takes_every_token_of_every_choice_once(model, kind):
    engine = load(model)
    (answer,) = complete(engine, [weighed(0, PROMPT, CHOICES, weigh_by_mean=True)])
    means = []
    for choice in CHOICES:
        with torch.no_grad():
            logits = hf_model(STATE_KINDS[kind])(torch.tensor([[*PROMPT, *choice]])).logits[0, len(PROMPT) - 1 :]
        rows = logits.double().log_softmax(1)
        terms = [row[token] for row, token in zip(rows, choice, strict=False)]
        if choice == [10]:  # It begins other choices, so its end counts.
            terms.append(rows[-1][[IM_END, END_OF_TEXT]].logsumexp(0))
        means.append(sum(terms) / len(terms))
    assert answer.choice_logprobs == pytest.approx(torch.stack(means).log_softmax(0).tolist(), abs=2e-3)
    before_last_tokens = {tuple(choice[:depth]) for choice in CHOICES for depth in range(1, len(choice))}
    assert answer.choice_tokens == len(before_last_tokens)
    assert engine.computed_tokens <= len(PROMPT) + len(before_last_tokens) + (0 if kind == "full" else 16)
    assert_no_leak(engine.cache)


def test_sampled_choices_follow_their_probabilities_and_have_only_their_own_tokens(llama):
    engine = load(llama)
    sampled = weighed(0, PROMPT, CHOICES, 8, sampling=Sampling(1.0, seed=0), n=600, ignore_eos=False)
    answers = complete(engine, [sampled])
    counts = Counter(tuple(token for token in answer.tokens if token > IM_END) for answer in answers)
    assert counts.keys() <= set(map(tuple, CHOICES))
    for choice, logprob in zip(CHOICES, answers[0].choice_logprobs, strict=True):
        assert counts[tuple(choice)] / 600 == pytest.approx(math.exp(logprob), abs=0.06)
    assert {answer.finish_reason for answer in answers} == {"stop"}


@pytest.mark.parametrize(("max_tokens", "weighs"), [(2, False), (3, True)])
def test_an_answer_too_short_to_tell_the_choices_apart_has_no_probabilities(llama, max_tokens, weighs):
    (answer,) = complete(load(llama), [weighed(0, PROMPT, CHOICES, max_tokens)])
    assert bool(answer.choice_logprobs) == weighs


def test_a_request_is_cancelled_with_its_probes(llama):
    engine = load(llama)
    engine.submit([weighed(7, PROMPT, [[first, second] for first in range(10, 50) for second in (5, 6)])])
    assert engine.step() == engine.step() == []
    assert engine.started == [7]
    engine.cancel([7])
    assert (len(engine), engine.discarded_tokens) == (0, engine.computed_tokens)
    assert_no_leak(engine.cache)


@seeds(8, quick=1)
def test_probabilities_have_the_same_bits_alone_in_company_and_beside_a_generated_choice(quantised, kind, seed):
    rng, path = random.Random(f"{kind}{seed}"), quantised(STATE_KINDS[kind])
    requests = []
    for key, prompt in enumerate(random_prompts(rng, 10, VOCABULARY, longest_branch=50)):
        choices = {tuple(rng.choices(range(10, 13), k=rng.randint(1, 5))) for _ in range(rng.choice([1, 4, 60]))}
        options = {"sampling": Sampling(1.0, seed=key), "priority": rng.randrange(2), "salt": rng.choice(["", None])}
        requests.append(weighed(key, prompt, sorted(choices), rng.choice([0, 6]), **options))
    alone = load(path, dtype="auto", reuse=False)
    expected = [complete(alone, [weighed(0, each.prompt, each.choices)])[0].choice_logprobs for each in requests]

    longest = max(len(each.prompt) for each in requests) + 6
    limits = {"prefill_tokens": rng.choice([7, 64]), "sequences": rng.choice([2, 64])}
    engine = load_ahead(path, pools=(longest * rng.choice([1, 2, 20]), rng.choice([3, 30])), **limits)
    answers = complete(engine, requests)
    assert [answer.choice_logprobs for answer in answers] == expected
    used = sum(len(each.prompt) for each in requests)
    used += sum(max(0, len(a.tokens) - 1) + a.computed_choice_tokens - a.cached_tokens for a in answers)
    assert engine.computed_tokens == used + engine.discarded_tokens
    assert_no_leak(engine.cache)
