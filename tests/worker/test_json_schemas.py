"""What the grammar of a JSON schema allows, asked of the real matcher."""

import json
from fractions import Fraction
from random import Random

import jsonschema_rs
import pytest

from prefixq_engine.errors import PromptError
from prefixq_engine.text.grammars.generated_patterns import DECIMAL_START, ZOD_DURATION, ZOD_EMAIL
from prefixq_engine.text.grammars.grammar import Grammar
from prefixq_engine.text.grammars.json_grammar import JsonGrammars
from tests.support.grammar_walks import Walker

FLAG = {"type": "boolean"}
TEXT = {"type": "string"}
NUMBER = {"type": "number"}
INTEGER = {"type": "integer"}


def having(*required, **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


A = having("a", a=FLAG)
B = having("b", b=FLAG)
ABC = having(a=INTEGER, b=INTEGER, c=INTEGER)
CAT = having("x", kind={"const": "cat", "default": "cat"}, x=FLAG)
DOG = having("y", kind={"const": "dog", "default": "dog"}, y=FLAG)
MONEY = TEXT | {"pattern": DECIMAL_START + r"(?:\d{0,3}|(?=[\d.]{1,6}0*$)\d{0,3}\.\d{0,2}0*$)"}


@pytest.fixture(scope="module")
def walker(llama):
    return Walker(llama)


def check(walker, schema, allowed, forbidden):
    """The texts are separated by spaces. Random answers must fit the schema too."""
    grammar = walker.grammar(schema)
    assert [text for text in (*allowed.split(), *forbidden.split()) if walker.accepts(grammar, text)] == allowed.split()
    random = Random(0)
    answers = [walker.answer(grammar, random, most_tokens=400) for _ in range(4)]
    for answer in filter(None, [*allowed.split(), *answers]):
        jsonschema_rs.validate(schema, json.loads(answer), validate_formats=True)


@pytest.mark.parametrize(
    ("schema", "allowed", "forbidden"),
    [
        (A, '{"a":true}', '{"a":true,"b":1} {}'),
        ({"properties": {}}, "{}", '{"a":1} "text"'),
        ({"type": "object"}, '{} {"a":[{"b":1e5}],"c":null}', f'{{"a":{"1" * 21}}}'),
        (A | {"additionalProperties": True}, '{"a":true,"b":1}', r'{"a":true,"a":1} {"a":true,"\u0061":1}'),
        (A | {"additionalProperties": INTEGER}, '{"a":true} {"a":true,"b":1}', '{"a":true,"b":true}'),
        ({"items": {"$ref": "#/$defs/a"}, "$defs": {"a": A}}, '[{"a":true}]', '[{"a":true,"b":1}]'),
        ({"allOf": [A, B]}, '{"a":true,"b":true}', '{"a":true} {"a":true,"b":true,"c":1}'),
        ({"$ref": "#/$defs/a", **B, "$defs": {"a": A}}, '{"a":true,"b":true}', '{"b":true}'),
        (having(c=FLAG) | {"anyOf": [A, B]}, '{"c":true,"a":true} {"b":true}', '{"c":true} {"b":true,"d":1}'),
        ({"allOf": [having(a=A), having(a=B)]}, '{"a":{"a":true,"b":true}}', '{"a":{"a":true}}'),
        (having("b", a=FLAG), '{"b":1}', '{"b":1,"c":1}'),
        (A | {"patternProperties": {"^[a-c]$": FLAG}}, '{"a":true,"b":true}', '{"a":true,"a":true} {"a":true,"d":1}'),
        (
            {"patternProperties": {"^x|y$": FLAG}, "additionalProperties": INTEGER},
            '{"xa":true,"ax":1,"ay":true}',
            '{"xa":1} {"ay":1} {"a":true}',
        ),
        (A | {"minProperties": 2}, '{"a":true,"b":1}', '{"a":true}'),
        (ABC | {"minProperties": 1}, '{"b":1} {"a":1,"b":1,"c":1}', '{} {"d":1}'),
        (ABC | {"minProperties": 2, "maxProperties": 2}, '{"a":1,"c":1} {"b":1,"c":1}', '{"a":1} {"a":1,"b":1,"c":1}'),
        (having(properties=A, const=FLAG), '{"properties":{"a":true},"const":true}', '{"additionalProperties":false}'),
        ({"enum": [{"properties": {}}, [1]], "default": {"not": 1}}, '{"properties":{}} [1]', "{} [1,1]"),
        (A | {"const": {"a": True, "b": 1}}, '{"a":true,"b":1}', '{"a":true}'),
        (having(next={"$ref": "#", "required": ["a"]}, a=FLAG), '{"next":{"a":true}}', '{"next":{}}'),
        (having(a=False, b={"$ref": "#b"}) | {"$defs": {"b": {"$anchor": "b", **FLAG}}}, '{"b":true}', '{"a":1}'),
        (
            {"$id": "urn:a", "$ref": "urn:b#/$defs/a", "$defs": {"b": {"$id": "urn:b", "$defs": {"a": FLAG}}}},
            "true",
            "1",
        ),
        ({"type": "array", "prefixItems": [FLAG, INTEGER]}, "[] [true] [true,1]", "[1] [true,1,1]"),
        ({"prefixItems": [FLAG], "items": INTEGER, "minItems": 2, "maxItems": 3}, "[true,1] [true,1,2]", "[true]"),
    ],
)
def test_objects_and_tuples_are_closed_unless_the_schema_opens_them(walker, schema, allowed, forbidden):
    check(walker, schema, allowed, forbidden)


@pytest.mark.parametrize(
    ("schema", "allowed", "forbidden"),
    [
        (NUMBER, "0 -0.5 3.141592653589793 6.02e23 1E-7", f"0.{'3' * 21} {'1' * 21} 1e100 01 1."),
        (INTEGER, "18446744073709551615 -9223372036854775808", f"{'1' * 21} 1.5"),
        (NUMBER | {"exclusiveMinimum": 0}, "0.001 6.02e23", "0 0.0 0e1 -1"),
        (NUMBER | {"exclusiveMinimum": 0, "maximum": 0.25}, "0.2 0.25 0.250", "0 0.251 1e-1"),
        (NUMBER | {"minimum": 0, "exclusiveMaximum": 1}, "0 0.9999", f"1 1.0 0.{'9' * 20}"),
        (NUMBER | {"minimum": 1e30}, "2" + "0" * 30, "1" * 30),
        (INTEGER | {"maximum": -(10**25)}, str(-(10**25)), str(1 - 10**25)),
        (NUMBER | {"exclusiveMinimum": 0, "maximum": 1e-30}, f"0.{'0' * 30}123", "0"),
        (NUMBER | {"minimum": -1.7976931348623157e308, "maximum": 1.7976931348623157e308}, "1.5 -7", "1e400"),
        ({"enum": [10**30, 1e-300, 2.0, True]}, f"{10**30} 1e-300 2 true", "1"),
        ({"enum": [1, 2.5, 7, "a"], "type": "number", "maximum": 5}, "1 2.5", '7 "a"'),
        (NUMBER | {"multipleOf": 0.01}, "19.99 5 -0.1", "0.001"),
        (NUMBER | {"multipleOf": 0.5, "exclusiveMinimum": 0}, "0.5 3 3.0", f"0 0.7 0.5{'0' * 20} {'1' * 20}"),
        (INTEGER | {"multipleOf": 3}, "-6 0 999", f"7 {'3' * 20}"),
        (TEXT | {"format": "time"}, '"23:59:59.123456789Z"', '"23:59:59.1234567891Z" "12:00:60Z"'),
        (TEXT | {"format": "date"}, '"2024-02-29" "2000-02-29"', '"2023-02-29" "1900-02-29" "0000-01-01"'),
        (TEXT | {"format": "duration"}, '"P1DT2H" "PT31536000S"', '"P1234567D" "P"'),
        ({"format": "duration", "const": "P1234567D"}, '"P1234567D"', '"P1D"'),
        (TEXT | {"pattern": r"^\d+\.[0-9]*\\d+$"}, r'"1.5\\dd"', rf'"{"1" * 21}.\\d" "1.{"1" * 21}\\d"'),
        (TEXT | {"pattern": r"^\d+$", "minLength": 30}, f'"{"1" * 30}"', f'"{"1" * 51}"'),
        (TEXT | {"pattern": r"^\d+$", "maxLength": 99}, f'"{"1" * 99}"', f'"{"1" * 100}"'),
    ],
)
def test_digits_are_bounded_but_what_the_schema_asks_for_is_allowed(walker, schema, allowed, forbidden):
    check(walker, schema, allowed, forbidden)


def test_a_range_allows_exactly_its_numbers(walker):
    random = Random(0)

    def decimal():
        value = random.choice([1, 1, -1]) * random.choice([0, 1, 10, 99, 100, 250, 1001]) / random.choice([1, 10, 1000])
        return f"{value:.{random.randint(0, 4)}f}"

    for _ in range(40):
        low, high = sorted([decimal(), decimal()], key=Fraction)
        grammar = walker.grammar(NUMBER | {"minimum": float(low), "maximum": float(high)})
        for text in [low, high, *(decimal() for _ in range(30))]:
            if Fraction(text) or not text.startswith("-"):
                assert walker.accepts(grammar, text) == (Fraction(low) <= Fraction(text) <= Fraction(high))


@pytest.mark.parametrize(
    ("schema", "allowed", "forbidden"),
    [
        ({"type": "object", "propertyNames": TEXT, "additionalProperties": NUMBER}, '{"a":1}', '{"a":true}'),
        ({"propertyNames": {"enum": ["a", "b"]}}, '{"a":1,"b":1} {"b":1}', '{"c":1} {"a":1,"a":1}'),
        ({"propertyNames": {"pattern": "^x", "maxLength": 2}}, '{"xy":1}', '{"y":1} {"xyz":1}'),
        ({"oneOf": [CAT, DOG], "discriminator": {"propertyName": "kind"}}, '{"kind":"cat","x":true}', '{"x":true}'),
        ({"oneOf": [CAT | {"required": []}, DOG | {"required": []}]}, '{"kind":"dog"}', "{}"),
        (ABC | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}, '{"a":1} {"b":1,"c":1}', '{"a":1,"b":1} {}'),
        ({"oneOf": [{"const": 1}, {"const": "a"}, INTEGER | {"minimum": 5}, FLAG]}, '1 "a" 5 true', "2"),
        (TEXT | {"format": "starts_with", "pattern": "^INV-.*", "maxLength": 6}, '"INV-1"', '"1" "INV-123"'),
        (TEXT | {"format": "date", "pattern": "^2024"}, '"2024-01-31"', '"2024-13-01" "2025-01-01"'),
        (
            TEXT | {"format": "uuid4"},
            '"a8098c1a-f86e-41da-bd1a-00112444be1e"',
            '"a8098c1a-f86e-11da-bd1a-00112444be1e"',
        ),
        (TEXT | {"format": "path"}, '"a/b"', "1"),
        ({"anyOf": [{"anyOf": [{"not": {}}, FLAG]}, {"type": "null"}]}, "true null", "1"),
        ({"items": {"enum": ["a", "b", 1]}, "uniqueItems": True}, '[] ["b","a",1]', '["a","a"] ["a",1,"a"]'),
        ({"items": {"enum": [1, 2, 3]}, "uniqueItems": True, "minItems": 2, "maxItems": 2}, "[3,1]", "[1] [1,2,3]"),
        ({"anyOf": [NUMBER, TEXT | {"pattern": DECIMAL_START + r"\d*\.?\d*$"}]}, '1.5 "-12.50"', f'"." "{"1" * 21}"'),
        ({"anyOf": [NUMBER, MONEY]}, '"999.99" "0.5"', '"1000" "1.234" 1.234'),
        ({"anyOf": [NUMBER | {"minimum": 1}, MONEY]}, "999.99", '"0.5" 1000 1.234'),
        (TEXT | {"format": "email"}, '"a.b+c@mail.example.org"', f'"a@b" "{"a" * 65}@b.org"'),
        (TEXT | {"format": "email", "pattern": ZOD_EMAIL}, '"a.b@c.org"', '".a@c.org" "a..b@c.org" "a.@c.org"'),
        (TEXT | {"format": "duration", "pattern": ZOD_DURATION}, '"P1DT2H"', '"P"'),
    ],
)
def test_what_pydantic_and_zod_write_is_enforced(walker, schema, allowed, forbidden):
    check(walker, schema, allowed, forbidden)


def test_a_malformed_keyword_of_another_type_is_ignored(walker):
    assert walker.accepts(walker.grammar(TEXT | {"required": True, "minimum": None}), '"a"')


def test_a_pattern_overrules_a_format_that_it_contradicts(walker):
    assert walker.accepts(walker.grammar(TEXT | {"format": "time", "pattern": r"^\d\d:\d\d$"}), '"12:30"')


@pytest.mark.parametrize(
    ("schema", "named"),
    [
        ({"oneOf": [INTEGER, NUMBER]}, "'oneOf'.*Use 'anyOf'"),
        ({"oneOf": [A, A | {"title": "Again"}]}, "'oneOf'"),
        ({"oneOf": [{"enum": [1, 2]}, {"const": 2.0}]}, "'oneOf'"),
        ({"items": INTEGER, "uniqueItems": True}, "'uniqueItems'"),
        ({"if": A, "then": B}, "'if'"),
        ({"patternProperties": {"a": FLAG, "b": FLAG}}, "'patternProperties'"),
        (ABC | {"additionalProperties": True, "maxProperties": 2}, "'maxProperties'"),
        (TEXT | {"pattern": "^(?!a)"}, "look-around"),
        (NUMBER | {"multipleOf": 0.123456789}, "'multipleOf'"),
        (TEXT | {"pattern": "^aaa$", "maxLength": 2}, "'maxLength'"),
        (having("b", a=FLAG) | {"additionalProperties": False}, "'b'"),
        (having("a", a={"$ref": "#"}), "leads back to itself"),
        ({"type": "text"}, "'type' cannot be 'text'"),
        ({"properties": {"a": 1}}, "object or a boolean"),
        ({"allOf": [{"anyOf": [{"required": [f"{at}{each}"]} for each in "abcd"]} for at in range(30)]}, "500,000"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name(walker, schema, named):
    with pytest.raises(PromptError, match=named) as refusal:
        walker.grammar(schema)
    assert "coerce" not in str(refusal.value)


def test_cycles_that_multiply_each_other_are_refused(walker):
    cycles = {
        f"{size}-{at}": {"items": {"$ref": f"#/$defs/{size}-{(at + 1) % size}"}}
        for size in (40, 41)
        for at in range(size)
    }
    with pytest.raises(PromptError, match="levels deep"):
        walker.grammar({"allOf": [{"$ref": "#/$defs/40-0"}, {"$ref": "#/$defs/41-0"}], "$defs": cycles})


def test_wide_unions_can_be_answered(walker):
    labels = {"oneOf": [{"const": f"v{at}", "title": "A label"} for at in range(3000)]}
    assert walker.answer(walker.grammar(labels), Random(0)).startswith('"v')
    kinds = {"anyOf": [having("kind", kind={"const": at}) for at in range(900)]}
    assert walker.answer(walker.grammar(kinds), Random(0)).startswith('{"kind":')


@pytest.mark.parametrize("limits", [{}, {"pattern": ZOD_EMAIL}, {"pattern": ZOD_EMAIL, "maxLength": 60}])
def test_an_address_always_ends(walker, limits):
    schema = TEXT | {"format": "email", **limits}
    answer = walker.answer(walker.grammar(schema), Random(0), hostile=True)
    jsonschema_rs.validate(schema, json.loads(answer), validate_formats=True)


def test_a_schema_is_compiled_once_for_all_lines(monkeypatch):
    shared = JsonGrammars()
    first = Grammar(shared)
    source = first.text([first.json(A)])
    monkeypatch.setattr("prefixq_engine.text.grammars.json_grammar._Compiler", None)
    second = Grammar(shared)
    assert second.text([second.json(A)]) == source
