"""`structured_outputs.choice`, from the request to the response."""

import math

import pytest

from prefixq.protocol.errors import RequestError
from prefixq_worker.dispatch.prompter import Prompter
from tests.support.bodies import Answering
from tests.support.processes import CHAT
from tests.support.tiny_models import write_speaker

CHOICES = [" the invoice", " the invoice was late", " the printer", " Lisbon"]
SAMPLED = {"n": 64, "temperature": 2, "seed": 0, "return_token_ids": True}


@pytest.fixture(scope="module")
def ask(llama):
    return Answering(llama)


def one_of(choices):
    return {"structured_outputs": {"choice": choices}}


def probabilities(choice):
    return {entry["value"]: entry["probability"] for entry in choice["logprobs"]["choice_probabilities"]}


def test_a_choice_has_only_its_own_tokens_even_if_the_model_would_split_it(ask):
    tokenizer = ask.engine.tokenizer
    space = str(tokenizer.encode(" ")[0])
    body = ask.complete("Topic:", **one_of(CHOICES), **SAMPLED, logit_bias={space: 100})
    assert len({choice["text"] for choice in body["choices"]}) > 1
    for choice in body["choices"]:
        written = [token for token in choice["token_ids"] if token not in tokenizer.end_tokens]
        assert (written, choice["text"] in CHOICES) == (tokenizer.encode(choice["text"]).tolist(), True)


def test_probabilities_among_one_token_choices_are_the_models_own_in_proportion(ask):
    choices = [" the", " In", "."]
    (choice,) = ask.complete("Topic:", **one_of(choices), logprobs=0)["choices"]
    scored = ask.complete([f"Topic:{each}" for each in choices], echo=True, logprobs=0, max_tokens=0)["choices"]
    assert [each["logprobs"]["tokens"][-1] for each in scored] == choices
    weights = [math.exp(each["logprobs"]["token_logprobs"][-1]) for each in scored]
    expected = {text: weight / sum(weights) for text, weight in zip(choices, weights, strict=True)}
    assert probabilities(choice) == pytest.approx(expected, rel=1e-4)
    assert choice["text"] == max(expected, key=expected.get)


def test_every_answer_of_every_endpoint_has_the_probabilities_and_asking_changes_none(ask):
    plain = ask.chat("Well?", **one_of([*CHOICES, CHOICES[0]]), **SAMPLED)
    body = ask.chat("Well?", **one_of([*CHOICES, CHOICES[0]]), **SAMPLED, logprobs=True)
    assert [each["token_ids"] for each in body["choices"]] == [each["token_ids"] for each in plain["choices"]]
    assert body["usage"]["total_tokens"] == plain["usage"]["total_tokens"]
    first = probabilities(body["choices"][0])
    assert (list(first), sum(first.values())) == (CHOICES, pytest.approx(1))
    assert all(probabilities(choice) == first for choice in body["choices"])
    (message,) = ask.respond("Well?", **one_of(CHOICES), include=["message.output_text.logprobs"])["output"]
    assert probabilities({"logprobs": message["content"][0]}) == pytest.approx(first, abs=1e-5)


def test_more_than_255_choices_get_an_answer_without_probabilities(ask):
    (choice,) = ask.chat("Well?", **one_of([f"label {n}" for n in range(256)]), logprobs=True)["choices"]
    assert choice["message"]["content"].startswith("label ")
    assert "choice_probabilities" not in choice["logprobs"]


def test_choices_are_weighed_where_the_thinking_has_ended(tmp_path):
    scripts = [["[ponder]", "<think>", "Hm.", "</think>", "Blue", " sky"], ["[hasty]", "Red", " sea"]]
    ask = Answering(write_speaker(tmp_path / "model.gguf", scripts, "{{ messages[-1].content }}{# </think> #}"))
    choices = ["Red sea", "Red sky", "Blue sea", "Blue sky"]
    for text, answer in (("[ponder]", "Blue sky"), ("[hasty]", "Red sea")):
        for choice in ask.chat(text, **one_of(choices), logprobs=True, n=2)["choices"]:
            assert choice["message"]["content"] == answer
            assert probabilities(choice)[answer] == pytest.approx(1)
    (cut_off,) = ask.chat("[ponder]", **one_of(choices), logprobs=True, max_tokens=2)["choices"]
    assert "choice_probabilities" not in cut_off["logprobs"]


def test_a_choice_that_spells_a_control_token_is_text(ask):
    (choice,) = ask.chat("Well?", **one_of(["<|im_end|>!"]))["choices"]
    assert choice["message"]["content"] == "<|im_end|>!"


def sentence_pieces(template):
    tokens = ["<unk>", "<s>", "</s>", "<0x0A>", "▁", "a", "b", "▁a", "▁b"]
    fields = {"model": "llama", "tokens": tokens, "token_type": [2, 3, 3, 6, 1, 1, 1, 1, 1]}
    metadata = {f"tokenizer.ggml.{name}": value for name, value in fields.items()}
    return Prompter(metadata | {"tokenizer.chat_template": template}, 100)


@pytest.mark.parametrize(("template", "expected"), [("a", [[7], [8]]), ("{{ 'a\\n' }}", [[5], [6]])])
def test_a_choice_gets_the_space_that_the_tokenizer_puts_before_a_message(template, expected):
    options, _ = sentence_pieces(template).read(
        CHAT, {"messages": [{"role": "user", "content": ""}]} | one_of(["a", "b"]), 0
    )
    assert options.choices == [expected]


def test_a_choice_that_the_vocabulary_cannot_spell_is_refused():
    with pytest.raises(RequestError, match="cannot spell ' c'"):
        sentence_pieces("a").read(CHAT, {"messages": [{"role": "user", "content": ""}]} | one_of(["a", "c"]), 0)
