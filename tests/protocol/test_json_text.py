import json
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefixq.protocol import json_text
from prefixq.protocol.json_text import MAX_OBJECTS, MAX_VALUES, TooManyValuesError, measure, parse_json

TEXTS = st.text('\\"{}[],:é\n')
VALUES = st.recursive(
    st.none() | st.integers() | TEXTS, lambda inner: st.lists(inner) | st.dictionaries(TEXTS, inner), max_leaves=12
)


def counted(value):
    if not isinstance(value, dict | list):
        return 1, int(isinstance(value, str))
    keys = len(value) if isinstance(value, dict) else 0
    inner = [counted(item) for item in (value.values() if keys else value)]
    return 1 + (not value) + sum(values for values, _ in inner), 1 + keys + sum(objects for _, objects in inner)


@given(VALUES, st.integers(1, 9))
def test_what_stands_in_a_string_is_never_counted(value, block):
    with mock.patch.object(json_text, "BLOCK_CHARACTERS", block):
        size = measure(json.dumps(value))
    assert (size.values, size.objects) == counted(value)


@pytest.mark.parametrize(
    ("item", "count"), [("{}", MAX_OBJECTS), ('""', MAX_OBJECTS), ("1.5", MAX_OBJECTS), ("0", MAX_VALUES)]
)
def test_too_many_small_values_are_refused(item, count):
    with pytest.raises(TooManyValuesError, match=f"more than {count:,}"):
        parse_json("[" + f"{item}," * count + "0]")


def test_integers_count_once_each_and_numbers_keep_their_kinds():
    numbers = [70_000, 1.0, 1, -7, 1e30] * 120_000
    assert repr(parse_json(json.dumps(numbers))) == repr(numbers)
    with pytest.raises(TooManyValuesError, match="distinct integers"):
        parse_json(json.dumps(list(range(MAX_OBJECTS))))


def test_the_deepest_json_is_read_and_one_more_level_is_refused():
    assert parse_json("[" * 64 + "]" * 63 + ",[]]")[1] == []
    with pytest.raises(ValueError, match="64 levels"):
        parse_json("[" * 65 + "]" * 65)
