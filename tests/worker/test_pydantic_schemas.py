"""Random pydantic models: every answer that ends fits, and one without free text or endless lists always ends."""

import datetime
import enum
import ipaddress
import json
import uuid
from decimal import Decimal
from pathlib import Path
from random import Random
from typing import Annotated, Any, Literal, Union

import jsonschema_rs
import pytest
from pydantic import UUID4, BaseModel, ConfigDict, Field, create_model
from pydantic.json_schema import GenerateJsonSchema

from tests.support.bodies import Answering
from tests.support.grammar_walks import Walker

PLAIN = [bool, int, float, None, Decimal, uuid.UUID, UUID4, ipaddress.IPv4Address]
PLAIN += [datetime.date, datetime.time, datetime.datetime, datetime.timedelta]
BOUNDS = [-1e30, -1000, -2.5, -1, -1e-30, 0, 1e-25, 0.001, 0.1, 0.25, 0.5, 1, 7, 99.95, 100, 2**63, 1e30]


class WithDecimalPatterns(GenerateJsonSchema):
    """Without a pattern, the schema of a `Decimal` allows any string."""

    def get_decimal_pattern(self, schema):
        return self.build_decimal_pattern(schema)


class Node(BaseModel):
    size: int
    children: list["Node"] = []


class RandomModels:
    """Only `endless` models have free text, or lists and dicts without a greatest length."""

    def __init__(self, random, endless):
        self._random = random
        self._endless = endless
        self._made = 0

    def model(self, depth=0, **fields):
        names = self._random.sample(["a", "type", "properties", "required", "enum", "pattern", "é"], 3)
        for name in names[: self._random.randint(1, 3)]:
            kind = self._type(depth + 1)
            fields[name] = (kind, None) if self._random.random() < 0.3 else (kind, ...)
        config = ConfigDict(extra=self._random.choice(["ignore", "forbid"]))
        return create_model(self._name(), __config__=config, **fields)

    def _name(self):
        self._made += 1
        return f"Model{self._made}"

    def _type(self, depth):
        makers = [self._plain, self._plain, self._number, self._listed, self._string]
        if depth < 3:
            makers += [self.model, self._union, self._tagged_union, self._collection]
        return self._random.choice(makers)(depth)

    def _plain(self, _):
        return self._random.choice(PLAIN + ([str, Path, Any, Node] if self._endless else []))

    def _number(self, _):
        kind = self._random.choice([int, float])
        low, high = sorted(self._random.sample(BOUNDS, 2))
        if self._random.random() < 0.2:
            return Annotated[kind, Field(multiple_of=self._random.choice([3, 10] if kind is int else [0.5, 0.25]))]
        if kind is int:
            low, high = int(low) - 1, int(high) + 1
        bounds = [(self._random.choice(["ge", "gt"]), low), (self._random.choice(["le", "lt"]), high)]
        return Annotated[kind, Field(**dict(self._random.sample(bounds, self._random.randint(1, 2))))]

    def _listed(self, _):
        values = self._random.sample(["a", 'q"\\', "ü", "", 12, -3, 10**18], 3)
        return self._random.choice(
            [Literal[*values, None], enum.Enum(self._name(), dict(zip("xyz", values, strict=True)))]
        )

    def _string(self, _):
        limits = [{"max_length": 5}, {"min_length": 2, "max_length": 3}, {"pattern": r"^[A-Z]{2}-\d+$"}]
        return Annotated[str, Field(**self._random.choice(limits))]

    def _union(self, depth):
        return Union[self._type(depth + 1), self._random.choice([None, self._type(depth + 1)])]  # noqa: UP007

    def _tagged_union(self, depth):
        members = [self.model(depth + 1, kind=(Literal[tag], self._random.choice([tag, ...]))) for tag in "xy"]
        return Annotated[members[0] | members[1], Field(discriminator="kind")]

    def _collection(self, depth):
        item = self._type(depth + 1)
        bounded = Annotated[list[item], Field(min_length=self._random.randint(0, 2), max_length=3)]
        kinds = [bounded, tuple[item, bool], set[Literal["a", "b", 3]], dict[Literal["a", "b"], item]]
        return self._random.choice(kinds + ([list[item], dict[str, item]] if self._endless else []))


def random_model(seed, *, endless):
    model = RandomModels(Random(seed), endless).model()
    return model, model.model_json_schema(schema_generator=WithDecimalPatterns)


def assert_fits(model, schema, answer):
    model.model_validate_json(answer)
    jsonschema_rs.validate(schema, json.loads(answer), validate_formats=True)


def check_models(walker, seeds, *, endless):
    ended = 0
    for seed in seeds:
        model, schema = random_model(seed, endless=endless)
        grammar = walker.grammar(schema)
        for hostile in (False, False, not endless):
            answer = walker.answer(grammar, Random(f"{seed} {ended}"), hostile=hostile)
            assert endless or answer is not None, schema
            if answer is not None:
                assert_fits(model, schema, answer)
                ended += 1
    assert ended > 2.5 * len(seeds)


@pytest.fixture(scope="module")
def walker(llama):
    return Walker(llama)


def test_without_free_text_or_endless_lists_every_answer_ends_and_fits(walker):
    check_models(walker, range(60), endless=False)


def test_with_them_every_answer_that_ends_fits(walker):
    check_models(walker, range(30), endless=True)


@pytest.mark.slow
@pytest.mark.parametrize("endless", [False, True])
def test_many_more_models(walker, endless):
    check_models(walker, range(100, 400), endless=endless)


def test_a_model_that_loves_digits_and_commas_still_ends(llama):
    ask = Answering(llama)
    bias = {str(ask.engine.tokenizer.encode_fragment(text)[0]): 20 for text in "0123456789,"}
    for seed in range(3):
        model, schema = random_model(seed, endless=False)
        body = ask.chat("Hi", structured_outputs={"json": schema}, logit_bias=bias, n=2, seed=0, max_tokens=400)
        for choice in body["choices"]:
            assert choice["finish_reason"] == "stop"
            assert_fits(model, schema, choice["message"]["content"])
