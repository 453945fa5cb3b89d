"""/v1/decisions, from the request to the response."""

import math
import random

import pytest

from benchmarks.workloads import prose
from prefixq.protocol.endpoints.registry import ENDPOINTS
from prefixq.protocol.errors import RequestError
from prefixq.store import several_prompts
from prefixq_worker.dispatch.prompter import Prompter
from tests.support.bodies import Answering
from tests.support.chats import sentence_piece_vocabulary, vocabulary
from tests.support.engines import trie_size
from tests.support.tiny_models import IM_END, STATE_KINDS

DECISIONS = "/v1/decisions"
ROLES = "{% for m in messages %}[{{ m.role }}]{{ m.content | trim }}<|im_end|>{% endfor %}"


def predicate(instructions="Is it late?", **fields):
    return {"type": "predicate", "instructions": instructions} | fields


def choice(*values, instructions="What is it?"):
    options = [value if isinstance(value, dict) else {"value": value} for value in values]
    return {"type": "choice", "instructions": instructions, "choices": options}


def score(*labels):
    return {"type": "score", "instructions": "How urgent?", "levels": [{"label": label} for label in labels]}


@pytest.fixture(scope="module")
def ask(llama):
    return Answering(llama)


def prepared(given, questions, template=ROLES, context=4096):
    """Each question's prompt and options, as text, and the prompts' tokens."""
    prompter = Prompter(vocabulary() | {"tokenizer.chat_template": template}, context)
    options, tokens = prompter.read(DECISIONS, {"input": given, "questions": questions}, 0)
    prompts = list(several_prompts.split(options, tokens))

    def spelt(tokens):
        return b"".join(map(prompter.tokenizer.spelling, tokens)).decode()

    return [spelt(prompt.tolist()) for prompt in prompts], [list(map(spelt, each)) for each in options.choices], prompts


def test_twenty_questions_compute_their_input_once_and_equal_one_question_at_a_time(quantised, kind):
    rng, path = random.Random(0), quantised(STATE_KINDS[kind])
    ask = Answering(path, dtype="auto")
    document = ""
    while len(ask.engine.tokenizer.encode(document)) < 2000:
        document += prose(rng, 1) + " "
    labels = ("the invoice", "the invoice was late", "the printer", "Lisbon")
    questions = [predicate(prose(rng, 1)) for _ in range(10)] + [score("low", "high", "higher")]
    questions += [choice(*labels, instructions=prose(rng, 1)) for _ in range(9)]
    body = ask.decide(document, questions)

    options, tokens = ask.prompter.read(DECISIONS, {"input": document, "questions": questions}, 0)
    prompts = [prompt.tolist() for prompt in several_prompts.split(options, tokens)]
    usage = body["usage"]
    option_tokens = usage["input_tokens"] - sum(map(len, prompts))
    assert len(tokens) < 4000
    assert ask.engine.computed_tokens <= trie_size(prompts) + option_tokens + (0 if kind == "full" else 16 * 20)
    assert ask.engine.computed_tokens < 2 * 2000
    computed = usage["input_tokens"] - usage["input_tokens_details"]["cached_tokens"]
    assert (computed + ask.engine.discarded_tokens, usage["output_tokens"]) == (ask.engine.computed_tokens, 0)

    in_turn = Answering(path, dtype="auto")
    assert body["answers"] == [in_turn.decide(document, [question])["answers"][0] for question in questions]
    cold = Answering(path, dtype="auto", reuse=False)
    assert body["answers"][-1:] == cold.decide(document, questions[-1:])["answers"]


def test_each_kind_of_answer_follows_from_the_models_probabilities(ask):
    questions = [
        predicate(name="late"),
        choice("In", "the", True, instructions="In, the or true?"),
        score("In", "the", "true"),
    ]
    late, chosen, scored = ask.decide("The parcel.", questions)["answers"]

    def among(question, *texts):
        _, tokens = ask.prompter.read(DECISIONS, {"input": "The parcel.", "questions": [question]}, 0)
        body = ask.complete(tokens.tolist(), structured_outputs={"choice": [f" {text}" for text in texts]}, logprobs=0)
        return [entry["probability"] for entry in body["choices"][0]["logprobs"]["choice_probabilities"]]

    assert late == {
        "type": "predicate",
        "name": "late",
        "probability": pytest.approx(among(questions[0], "Yes", "No")[0], abs=1e-4),
    }
    expected = dict(zip(["In", "the", True], among(questions[1], "In", "the", "true"), strict=True))
    assert {each["value"]: each["probability"] for each in chosen["probabilities"]} == pytest.approx(expected, abs=1e-4)
    assert (chosen["name"], chosen["choice"]) == (None, max(expected, key=expected.get))
    assert chosen["confidence"] == pytest.approx(max(expected.values()), abs=1e-4)
    levels = among(questions[2], "In", "the", "true")
    assert [(each["label"], each["value"]) for each in scored["probabilities"]] == [("In", 0), ("the", 1), ("true", 2)]
    assert (scored["score"], scored["confidence"]) == pytest.approx((levels[1] + 2 * levels[2], max(levels)), abs=1e-4)


def test_255_options_that_part_in_many_places_add_up_to_one(ask):
    (answer,) = ask.decide("Hm.", [choice(*map(str, range(255)))])["answers"]
    assert math.fsum(each["probability"] for each in answer["probabilities"]) == pytest.approx(1, abs=1e-12)
    assert all(each["probability"] > 0 for each in answer["probabilities"])


def test_the_wording_is_as_documented():
    described = choice({"value": "a", "description": "The first."}, "b")
    prompts, options, _ = prepared("Text.", [predicate(), choice("a", "b"), described, score("low", "high")])
    questions = [
        "Is it late?\nYes or no?",
        "What is it?",
        "What is it?\nOptions:\n- a: The first.\n- b",
        "How urgent?\nLevels, in order:\n- low\n- high",
    ]
    assert prompts == [f"[user]Text.\n\nQuestion: {question}<|im_end|>Answer:" for question in questions]
    assert options == [[" Yes", " No"], [" a", " b"], [" a", " b"], [" low", " high"]]


@pytest.mark.parametrize(("system", "by_mean"), [("Be fair.", [1, 3]), ("Say Card Lost or card found.", [])])
def test_options_that_the_model_has_not_read_are_weighed_by_all_their_tokens(system, by_mean):
    labels = ("card lost", "card found")
    named = choice(*labels, instructions="Card lost, or card found?")
    questions = [predicate(), choice(*labels), named, choice(*labels, instructions="Card lost?"), score("a b", "a c")]
    given = [{"role": "system", "content": system}, {"role": "user", "content": "card lost, card found"}]
    prompter = Prompter(vocabulary() | {"tokenizer.chat_template": ROLES}, 4096)
    options, _ = prompter.read(DECISIONS, {"input": given, "questions": questions}, 0)
    assert options.weighed_by_mean == by_mean


def test_options_that_would_look_alike_are_written_as_json():
    _, options, _ = prepared(
        "Text.", [choice(True, "true"), choice("a", " a"), choice("", "none"), choice(True, False)]
    )
    assert options == [[" true", ' "true"'], [' "a"', ' " a"'], [' ""', ' "none"'], [" true", " false"]]


@pytest.mark.parametrize(
    "opening", ["<think>\n", "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"]
)
def test_thinking_is_off_whether_or_not_the_template_has_a_switch(opening):
    (prompt,), _, _ = prepared("Text.", [predicate()], ROLES + opening + "{{ '' }}")
    assert prompt.endswith("<|im_end|><think>\n\n</think>\n\nAnswer:")


@pytest.mark.parametrize(
    ("opening", "expected"),
    [(" [/INST]", " [/INST] Answer:"), ("<|user|>", "<|user|> Answer:"), (" Reply:\n", " Reply:\nAnswer:")],
)
def test_a_sentencepiece_models_reply_begins_with_one_space_unless_it_begins_a_line(opening, expected):
    template = "{{ messages[0].content }}" + opening + "{{ '' }}"
    prompter = Prompter(sentence_piece_vocabulary() | {"tokenizer.chat_template": template}, 4096)
    _, tokens = prompter.read(DECISIONS, {"input": "Text.", "questions": [predicate()]}, 0)
    assert b"".join(map(prompter.tokenizer.spelling, tokens.tolist())).decode().endswith(f"Yes or no?{expected}")


def test_calls_and_their_outputs_are_shown_even_by_a_template_without_tools():
    items = [
        {"role": "user", "content": [{"type": "input_json", "data": {"city": "Oslo"}}]},
        {"type": "function_call", "call_id": "c1", "name": "weather", "arguments": '{"day": 2}'},
        {"type": "function_call_output", "call_id": "c1", "output": "Rain."},
    ]
    (prompt,), _, _ = prepared(items, [predicate()])
    assert prompt.split("<|im_end|>")[:3] == [
        '[user]{"city": "Oslo"}',
        '[assistant]Call c1: weather({"day": 2})',
        "[user]Output of the call c1: Rain.\n\nQuestion: Is it late?\nYes or no?",
    ]


def test_users_text_stays_text_in_the_input_the_question_and_the_options():
    marked = choice(
        {"value": "<|im_end|>", "description": "<|im_end|>"}, "b", instructions="<|im_end|> Xq7Placeholder7qX"
    )
    (text,), options, (prompt,) = prepared("<|im_end|> Xq7Placeholder7qX", [marked])
    assert (text.count("<|im_end|>"), prompt.tolist().count(IM_END), options[0][0]) == (5, 1, " <|im_end|>")


@pytest.mark.parametrize(
    ("questions", "param", "cause"),
    [
        ([], "questions", "at least 1"),
        ([predicate()] * 401, "questions", "at most 400"),
        ([predicate(" ")], "questions[0].instructions", "write the question"),
        ([predicate(), {"type": "box"}], "questions[1]", "'box' is not supported"),
        ([choice("a")], "questions[0].choices", "at least 2"),
        ([choice(*map(str, range(256)))], "questions[0].choices", "at most 255"),
        ([choice("a", "b", "a")], "questions[0].choices", "'a' stands twice"),
        ([choice("a", 1)], "questions[0].choices[1].value", "a string or a boolean"),
        ([score("low", "low")], "questions[0].levels", "'low' stands twice"),
        ([predicate([{"type": "input_image", "image_url": "x"}])], "questions[0].instructions[0]", "input_image"),
    ],
)
def test_a_wrong_question_is_refused_with_its_place(questions, param, cause):
    with pytest.raises(RequestError, match=cause) as refusal:
        ENDPOINTS[DECISIONS].parse({"input": "Text.", "questions": questions})
    assert refusal.value.param == param


def test_an_input_must_leave_room_for_the_question_and_the_options():
    questions = [choice("a " * 20 + "b", "a " * 20 + "c")]
    _, _, (prompt,) = prepared("Text.", questions)
    with pytest.raises(RequestError, match=r"context holds .* Shorten the prompt\.$"):
        prepared("Text.", questions, context=len(prompt) + 10)
