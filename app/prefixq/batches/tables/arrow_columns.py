"""Gives columns of Python values their Arrow types. A column whose values have no one type becomes text."""

from collections.abc import Iterable, Sequence
from datetime import date, datetime, time, timedelta
from typing import Any

import pyarrow as pa

from prefixq.batches.tables.cells import EXACT_IN_A_FLOAT, cell_text, encodable, is_null
from prefixq.batches.tables.table import Column


class _LargeInteger:
    """The kind of an int64 that a float64 would round."""


TEXT = pa.string()
TYPES: list[tuple[set[type], pa.DataType]] = [
    ({bool}, pa.bool_()),
    ({int, _LargeInteger}, pa.int64()),
    ({int, float}, pa.float64()),
    ({date}, pa.date32()),
    ({date, datetime}, pa.timestamp("us")),
    ({time}, pa.time64("us")),
    ({timedelta}, pa.duration("us")),
]
"""The first that covers all kinds of a column's values is its type."""


def schema_of(columns: Sequence[Column], rows: Iterable[Sequence[Any]]) -> pa.Schema:
    """Reads all rows. Lists of plain values stay lists, and other nested values are JSON text."""
    kinds: list[set[type]] = [{column.kind} if column.kind else set() for column in columns]
    item_kinds: list[set[type]] = [set() for _ in columns]
    for row in rows:
        for cell, own_kinds, own_item_kinds in zip(row, kinds, item_kinds, strict=True):
            if not is_null(cell):
                own_kinds.add(_kind(cell))
            if isinstance(cell, list):
                own_item_kinds.update(_kind(item) for item in cell if not is_null(item))
    types = map(_arrow_type, kinds, item_kinds)
    return pa.schema([(encodable(column.name), arrow_type) for column, arrow_type in zip(columns, types, strict=True)])


def arrays_of(schema: pa.Schema, rows: Sequence[Sequence[Any]]) -> "list[pa.Array[Any]]":
    """Takes rows of those that the schema was made from."""
    return [
        pa.array([_converted(row[index], field.type) for row in rows], field.type) for index, field in enumerate(schema)
    ]


def float32_values(array: "pa.Array[Any]") -> list[Any]:
    """Returns floats that print as the array's do. Otherwise 0.1 would become 0.10000000149011612."""
    return array.cast(pa.string()).cast(pa.float64()).to_pylist()


def _kind(value: Any) -> type:
    if type(value) is int and abs(value) > EXACT_IN_A_FLOAT:
        return _LargeInteger if -(1 << 63) <= value < 1 << 63 else object
    return type(value)


def _arrow_type(kinds: set[type], item_kinds: set[type]) -> pa.DataType:
    if kinds != {list}:
        plain_type = _plain_type(kinds)
        return TEXT if plain_type is None else plain_type
    item_type = _plain_type(item_kinds)
    return TEXT if item_type is None else pa.list_(item_type)


def _plain_type(kinds: set[type]) -> pa.DataType | None:
    if kinds <= {str}:
        return TEXT
    return next((arrow_type for covered, arrow_type in TYPES if kinds <= covered), None)


def _converted(value: Any, arrow_type: pa.DataType) -> Any:
    if is_null(value):
        return None
    if arrow_type == TEXT:
        return encodable(cell_text(value))
    if isinstance(arrow_type, pa.ListType):
        return [_converted(item, arrow_type.value_type) for item in value]
    if type(value) is date and pa.types.is_timestamp(arrow_type):
        return datetime.combine(value, time())
    return value
