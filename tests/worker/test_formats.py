"""A model with random weights says nothing sensible by itself, so any form that its answers have was enforced."""

import json
import re

import jsonschema_rs
import pytest

from prefixq.protocol.errors import RequestError
from tests.support.bodies import Answering

SCHEMA = {
    "type": "object",
    "properties": {
        "label": {"$ref": "#/$defs/label"},
        "score": {"type": "integer", "minimum": 1, "maximum": 5},
        "tags": {"type": "array", "items": {"type": "string", "maxLength": 4}, "maxItems": 2},
        "day": {"anyOf": [{"type": "string", "format": "date"}, {"type": "null"}]},
    },
    "required": ["label", "score", "tags", "day"],
    "additionalProperties": False,
    "$defs": {"label": {"enum": ["spam", "häm", 'a "b"']}},
}
SAMPLED = {"n": 12, "temperature": 1.5, "seed": 0}


@pytest.fixture(scope="module")
def ask(llama):
    return Answering(llama)


def formatted(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "strict": True, "schema": schema}}}


def contents(body):
    assert {choice["finish_reason"] for choice in body["choices"]} == {"stop"}
    return [choice["message"]["content"] for choice in body["choices"]]


def test_every_answer_fits_its_schema(ask):
    answers = contents(ask.chat("Label it.", **formatted(SCHEMA), **SAMPLED))
    assert len(set(answers)) > 6
    assert all(jsonschema_rs.is_valid(SCHEMA, json.loads(answer)) for answer in answers)


def test_json_object_gives_an_object(ask):
    closers = {str(ask.engine.tokenizer.encode(text)[0]): 6 for text in '"}'}
    answers = contents(ask.chat("JSON", response_format={"type": "json_object"}, logit_bias=closers, **SAMPLED))
    assert all(isinstance(json.loads(answer), dict) for answer in answers)


def test_every_choice_can_win_and_nothing_else(ask):
    choices = ["yes", "yes, but", "nö 🦙", 'a"b\\c/\n\x7f\0', "<think>"]
    body = ask.chat("Well?", structured_outputs={"choice": choices}, n=128, temperature=2, seed=0)
    assert set(contents(body)) == set(choices)


def test_an_answer_that_can_only_end_needs_no_further_token(ask):
    body = ask.chat("Well?", structured_outputs={"choice": ["1", "2"]}, max_tokens=1, ignore_eos=True)
    assert contents(body)[0] in "12"


def test_a_regex_binds_a_raw_completion(ask):
    body = ask.complete("Date:", structured_outputs={"regex": r"[0-9]{2}/[0-9]{2}\/x"}, **SAMPLED)
    assert all(re.fullmatch(r"\d\d/\d\d/x", choice["text"]) for choice in body["choices"])


def test_an_answer_that_is_cut_off_says_so_and_is_counted(ask):
    assert ask.chat("Label it.", **formatted(SCHEMA), max_tokens=3)["choices"][0]["finish_reason"] == "length"
    assert (ask.result.cut_off_answers, ask.result.empty_answers) == (1, 0)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        (formatted({"type": "array", "uniqueItems": True}), "uniqueItems"),
        (formatted({"not": {"type": "null"}}), "not"),
        (formatted({"type": "string", "format": "shoe-size"}), "shoe-size"),
        (formatted({"$ref": "#/$defs/absent"}), "absent"),
        (formatted({"type": "integer", "minimum": 2, "maximum": 1}), "minimum"),
        (formatted({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}), "uniqueItems"),
        ({"structured_outputs": {"regex": "(?=a)b"}}, "look-around"),
        ({"structured_outputs": {"choice": ["\ud83d"]}}, "surrogate|unicode"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "'tools' is not supported for this model"),
    ],
)
def test_what_cannot_be_enforced_fails_by_name(ask, options, named):
    with pytest.raises(RequestError, match=named) as refusal:
        ask.chat("Hi", **options)
    assert refusal.value.param.startswith(next(iter(options)))
    assert "\n" not in str(refusal.value)


def chain(length, link=lambda reference: reference, last=None):
    links = {str(at): link({"$ref": f"#/$defs/{at + 1}"}) for at in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): last or {"type": "null"}}}


ANCHORED = {str(at): {"$anchor": f"a{at}", "$ref": f"#a{at + 1}"} for at in range(1000)}


@pytest.mark.parametrize(
    ("schema", "named"),
    [
        (chain(1000), "levels deep"),
        (chain(1000, last={"$ref": "#"}), "levels deep"),
        (chain(100, lambda reference: {"items": {"items": {"items": reference}}}), "levels deep"),
        ({"$ref": "#a0", "$defs": ANCHORED | {"end": {"$anchor": "a1000"}}}, "levels deep"),
        ({"type": "string", "pattern": "a?" * 30_000}, "4,096"),
        ({"patternProperties": {f"{at}" + "a?" * 2000: {} for at in range(5)}}, "16,384"),
        ({"enum": [1] * 100_000}, "100,000 JSON values"),
        ({"enum": [[]] * 20_000}, "20,000 may be objects and arrays"),
        ({"const": "x" * (4 << 20)}, "4,194,304 characters"),
        ({"type": "string", "pattern": "(" * 2000 + ")" * 2000}, "cannot be enforced"),
    ],
)
def test_a_schema_too_big_to_compile_safely_is_refused(ask, schema, named):
    with pytest.raises(RequestError, match=named) as refusal:
        ask.chat("Hi", **formatted(schema))
    assert refusal.value.code == "invalid_schema"


def test_long_wide_and_recursive_schemas_compile(ask):
    leaves = {str(at): {"const": at} for at in range(500)}
    wide = {"anyOf": [{"$ref": f"#/$defs/{name}"} for name in leaves], "$defs": leaves}
    cycle = chain(50, lambda reference: {"type": "array", "items": reference}, last={"$ref": "#"})
    for schema in (chain(250), wide, cycle):
        assert ask.chat("Hi", **formatted(schema), max_tokens=2)["choices"]


def test_a_costly_regex_is_refused_and_compiled_at_most_once(ask, monkeypatch):
    with pytest.raises(RequestError, match="4096"):
        ask.chat("Hi", structured_outputs={"regex": "a?" * 30_000})
    for _ in range(2):
        with pytest.raises(RequestError, match="cannot be enforced"):
            ask.chat("Hi", structured_outputs={"regex": "(" * 2000 + ")" * 2000})
        monkeypatch.setattr("prefixq_engine.text.grammars.constraint.LLMatcher", None)
