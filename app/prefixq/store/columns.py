"""Column types and expressions that behave alike on SQLite and Postgres."""

import re
import secrets
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import msgspec
from sqlalchemy import (
    BigInteger,
    BindParameter,
    ColumnElement,
    Double,
    Integer,
    Row,
    Text,
    TypeDecorator,
    bindparam,
    false,
    select,
)
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.functions import FunctionElement
from sqlalchemy.types import NullType

from prefixq.protocol.json_text import from_json, to_json

Record = Row[*tuple[Any, ...]]

Key = BigInteger().with_variant(Integer, "sqlite")
"""SQLite numbers rows by itself only in a column of type INTEGER."""


class JsonText(TypeDecorator[Any]):
    """Holds all of users' text. Postgres refuses NUL in text and jsonb, but not its JSON escape in text."""

    impl = Text
    cache_ok = True

    def process_bind_param(self, value: Any, dialect: Any) -> str | None:
        return json_text(value)

    def process_result_value(self, value: str | None, dialect: Any) -> Any:
        return None if value is None else from_json(value)


class RawJsonText(JsonText):
    """Reads a `JsonText` without parsing it, for a response that only passes it on."""

    cache_ok = True

    def process_result_value(self, value: str | None, dialect: Any) -> msgspec.Raw | None:
        return None if value is None else msgspec.Raw(value)


class Now(FunctionElement[float]):
    """Seconds since 1970 by the database's clock, which is the one that all hosts share."""

    type = Double()
    inherit_cache = True


@compiles(Now, "sqlite")
def _sqlite_now(element: Now, compiler: Any, **options: Any) -> str:
    return "((julianday('now') - 2440587.5) * 86400.0)"


@compiles(Now, "postgresql")
def _postgresql_now(element: Now, compiler: Any, **options: Any) -> str:
    return "CAST(extract(epoch FROM clock_timestamp()) AS double precision)"


STATEMENT_TIME = select(Now()).scalar_subquery()
"""`Now`, read once for the whole statement, so that it can bound an index scan."""


class _KeyList(TypeDecorator[Collection[int]]):
    """Keys as one text: an array on Postgres, and a JSON list on SQLite."""

    impl = NullType  # Sent without a type, it is a constant array to Postgres, and not a text to convert for each row.
    cache_ok = True

    def process_bind_param(self, value: Collection[int] | None, dialect: Any) -> str:
        listed = ",".join(map(str, value or ()))
        return f"{{{listed}}}" if dialect.name == "postgresql" else f"[{listed}]"


class _Among(FunctionElement[bool]):
    inherit_cache = True


@compiles(_Among, "sqlite")
def _sqlite_among(element: _Among, compiler: Any, **options: Any) -> str:
    column, keys = (compiler.process(clause, **options) for clause in element.clauses)
    return f"{column} IN (SELECT value FROM json_each({keys}))"


@compiles(_Among, "postgresql")
def _postgresql_among(element: _Among, compiler: Any, **options: Any) -> str:
    column, keys = (compiler.process(clause, **options) for clause in element.clauses)
    return f"{column} = ANY(CAST({keys} AS bigint[]))"


def key_list(name: str) -> BindParameter[Collection[int]]:
    """Return a parameter that takes many keys, and that Postgres can cast to `bigint[]`."""
    return bindparam(name, type_=_KeyList())


def among(column: ColumnElement[int], keys: Collection[int] | str) -> ColumnElement[bool]:
    """Test for one of these keys, or of those in the parameter of this name.

    It passes them as one value. `in_` has one for each, which makes a statement with many several times slower.
    """
    if isinstance(keys, str):
        return _Among(column, key_list(keys))
    return _Among(column, bindparam(None, list(keys), type_=_KeyList()))


def json_rows(rows: Sequence[Mapping[str, Any]]) -> str:
    """Write rows as the one value that Postgres's `json_to_recordset` reads. Bytes become base64.

    A statement for each row would be pipelined by psycopg, and Postgres times out no client in a pipeline.
    """
    return msgspec.json.encode(rows).decode()


def json_text(value: Any) -> str | None:
    """Return what a `JsonText` column stores for this value."""
    return None if value is None else to_json(value)


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def has_id(column: ColumnElement[str], text: str) -> ColumnElement[bool]:
    """Compare with an id that a user sent, which may hold characters that a driver refuses."""
    return column == text if re.fullmatch(r"[\w-]{1,64}", text, re.ASCII) else false()
