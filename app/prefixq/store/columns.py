"""Column types and expressions that behave alike on SQLite and Postgres."""

import re
import secrets
from typing import Any

import msgspec
from sqlalchemy import BigInteger, ColumnElement, Double, Integer, Row, Text, TypeDecorator, false, select
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.functions import FunctionElement

from prefixq.protocol.json_text import from_json, to_json

Record = Row[*tuple[Any, ...]]

Key = BigInteger().with_variant(Integer, "sqlite")
"""SQLite numbers rows by itself only in a column of type INTEGER."""


class JsonText(TypeDecorator[Any]):
    """Holds all of users' text. Postgres refuses NUL in text and jsonb, but not its JSON escape in text."""

    impl = Text
    cache_ok = True

    def process_bind_param(self, value: Any, dialect: Any) -> str | None:
        return None if value is None else to_json(value)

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


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def has_id(column: ColumnElement[str], text: str) -> ColumnElement[bool]:
    """Compare with an id that a user sent, which may hold characters that a driver refuses."""
    return column == text if re.fullmatch(r"[\w-]{1,64}", text, re.ASCII) else false()
