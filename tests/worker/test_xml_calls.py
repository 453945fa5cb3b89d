"""The grammar of XML calls, fed token by token, and the reading of what it lets through."""

import json

import pytest

from prefixq_engine.errors import PromptError
from prefixq_engine.text.call_formats import CallFormat
from prefixq_engine.text.chat.tool_calls import parse_calls
from prefixq_engine.text.grammars.constraint import Constraints
from prefixq_engine.text.grammars.grammar import Grammar
from prefixq_engine.text.grammars.parameters import text_parameters
from prefixq_engine.text.tokenizers.tokenizer import Tokenizer
from prefixq_engine.weights.gguf_file import read_gguf

TEXT = {"type": "string"}
OBJECT = {"type": "object", "properties": {"a": TEXT}, "required": ["a"]}


@pytest.fixture(scope="module")
def called(llama):
    """Gives the arguments that are read, or None if the grammar forbids the call."""
    constraints = Constraints(Tokenizer(read_gguf(llama).metadata))

    def called(schema, **values):
        grammar = Grammar()
        calls = grammar.calls(CallFormat.XML, {"f": (schema, True)}, several=False, optional=False)
        matcher = constraints._new_matcher(grammar.text([calls]))
        inside = "".join(f"<parameter={name}>\n{value}\n</parameter>\n" for name, value in values.items())
        text = f"<tool_call>\n<function=f>\n{inside}</function>\n</tool_call>"
        for token in constraints(text.encode()):
            allowed = matcher.compute_logit_bias()
            assert not matcher.is_error()
            if not allowed[token] and not matcher.validate_tokens([token]):
                return None
            assert matcher.consume_token(token)
        _, read = parse_calls(text, CallFormat.XML, {"f": text_parameters(schema)}, whole=True, enforced=True)
        return json.loads(read[0].arguments) if matcher.is_accepting() else None

    return called


def taking(schema, **more):
    return {"properties": {"a": schema}, "required": ["a"], **more}


@pytest.mark.parametrize(("least", "most"), [(0, 255), (200, None), (200, 255), (1, 5000), (3, 3)])
def test_a_string_has_exactly_the_lengths_of_its_schema(called, least, most):
    schema = taking(TEXT | {"minLength": least} | ({"maxLength": most} if most else {}))
    for length in (0, 1, 3, 4, 199, 200, 255, 256):
        for value in (("<é> b" * 60)[:length], ("a\nbcd" * 60)[:length]):
            assert called(schema, a=value) == ({"a": value} if least <= length <= (most or length) else None)


def test_a_value_may_hold_closing_tags(called):
    value = "x</function>\n</tool_call>y"
    for schema in (TEXT, TEXT | {"maxLength": 99}):
        assert called(taking(schema), a=value) == {"a": value}
    assert called(taking({"type": "array"}), a='["</parameter>"]') == {"a": ["</parameter>"]}


@pytest.mark.parametrize(
    "schema",
    [
        {"$ref": "#/$defs/it", "$defs": {"it": OBJECT}},
        {"allOf": [{"properties": {"a": TEXT}}, {"required": ["a"]}]},
        taking({"allOf": [{"$ref": "#/$defs/it"}], "description": "A"}, **{"$defs": {"it": TEXT}}),
    ],
)
def test_composed_parameters_are_resolved(called, schema):
    assert (called(schema, a="1"), called(schema)) == ({"a": "1"}, None)


def test_a_reference_to_the_root_means_all_parameters(called):
    schema = {"type": "object", "properties": {"a": TEXT, "b": {"type": "array", "items": {"$ref": "#"}}}}
    assert called(schema, b='[{"a": "x"}]') == {"b": [{"a": "x"}]}
    assert called(schema, b="[[]]") is None


def test_keywords_beside_a_union_or_a_reference_hold(called):
    short = taking({"anyOf": [TEXT, {"type": "null"}], "maxLength": 4})
    assert [called(short, a=value) for value in ("abcd", "abcde", "null")] == [{"a": "abcd"}, None, {"a": None}]
    small = taking({"$ref": "#/$defs/it", "maximum": 5}, **{"$defs": {"it": {"type": "integer"}}})
    assert [called(small, a=value) for value in (5, 6)] == [{"a": 5}, None]


def test_parameters_are_bounded_and_closed_as_any_json_is(called):
    assert called(taking({"type": "number"}), a="1" * 21) is None
    assert [called(taking(OBJECT), a=value) for value in ('{"a": ""}', '{"a": "", "b": 1}')] == [{"a": {"a": ""}}, None]
    time = taking(TEXT | {"format": "time"})
    assert [called(time, a=f"12:00:00.{'5' * count}Z") for count in (1, 10)] == [{"a": "12:00:00.5Z"}, None]


def test_a_tagged_union_is_written_with_its_tag(called):
    tagged = taking({"oneOf": [{"properties": {"kind": {"const": kind, "default": kind}}} for kind in "xy"]})
    assert [called(tagged, a=value) for value in ('{"kind": "y"}', "{}")] == [{"a": {"kind": "y"}}, None]


def test_what_allows_nothing_is_never_written(called):
    schema = {"properties": {"a": {"anyOf": [{"not": {}}, TEXT]}, "b": False}}
    assert (called(schema, a="x"), called(schema, b="1")) == ({"a": "x"}, None)


def test_many_schemas_of_one_property_do_not_nest(called):
    parts = [{"properties": {"b": {"type": "integer", "maximum": 5 + at}}} for at in range(250)]
    assert [called(taking({"allOf": parts}), a=f'{{"b": {value}}}') for value in (5, 6)] == [{"a": {"b": 5}}, None]


DEEP = {str(at): {"$ref": f"#/$defs/{at + 1}"} for at in range(1000)} | {"1000": TEXT}


@pytest.mark.parametrize(
    ("schema", "named"),
    [
        (OBJECT | {"not": {"required": ["a"]}}, "'not'"),
        (OBJECT | {"minProperties": 2}, "minProperties"),
        ({"anyOf": [OBJECT]}, "anyOf"),
        ({"additionalProperties": TEXT}, "additionalProperties"),
        ({"required": ["a"]}, "required"),
        ({"$ref": "#"}, "ref"),
        (taking({"$ref": "#/$defs/0"}, **{"$defs": DEEP}), "levels deep"),
    ],
)
def test_what_cannot_be_enforced_fails_by_name(called, schema, named):
    with pytest.raises(PromptError, match=named):
        called(schema)
