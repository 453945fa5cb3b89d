"""A table with its answers beside it."""

import codecs
import csv
import io
import json
import re
from collections.abc import Iterable, Iterator
from itertools import count
from typing import Any

from prefixq.protocol.errors import quoted
from prefixq.protocol.objects import Json
from prefixq.tables.prompts import as_text
from prefixq.tables.reading import Dialect, Row, TableError

Answered = Iterable[tuple[Row, Json | None]]
"""Rows with their output lines, where they have one."""

FORMULA = re.compile(r"[\s\0]*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r]")
NUMBER = re.compile(r"[+-]?[0-9]+(\.[0-9]+)?")
INNER_FORMULA = r'([{}\r\n][ \0"]*)(?=[=\uff1d]|[+\-@\uff0b\uff0d\uff20][^\r\n]*?(?:\w\(|\||![\w$]))'
"""After another delimiter than the file's, or a line break, where a spreadsheet that expects that delimiter starts a
cell in spite of any quotes. Lists and negative numbers stay, unless their line could call a function or a link."""


def joined(rows: Iterable[tuple[str, Row]], outputs: Iterable[Json]) -> Answered:
    """Both are in input order. Rows that have no result yet are kept."""
    pending = iter(outputs)
    output = next(pending, None)
    for custom_id, row in rows:
        own = output is not None and output["custom_id"] == custom_id
        yield row, output if own else None
        output = next(pending, None) if own else output
    if output is not None:
        message = f"No row has the id {quoted(output['custom_id'])} in its place."
        raise TableError(f"{message} Give the table as it was submitted, with the same --id-column.")


def as_csv(columns: list[str], answered: Answered, answer_column: str, dialect: Dialect) -> Iterator[bytes]:
    """In UTF-8, with the byte order mark that Excel needs if the input came from there."""
    buffer = io.StringIO()
    writer = csv.writer(buffer, delimiter=dialect.delimiter)

    def record(cells: list[str]) -> bytes:
        buffer.truncate(buffer.seek(0))
        writer.writerow(cells)
        return buffer.getvalue().encode(errors="replace")

    inner = re.compile(INNER_FORMULA.format(",;\t".replace(dialect.delimiter, "")))
    declaration = f"sep={dialect.delimiter}\r\n".encode() * dialect.declared
    yield (
        codecs.BOM_UTF8 * (dialect.encoding != "utf-8") + declaration + record(columns + _added(columns, answer_column))
    )
    for row, output in answered:
        own = [as_text(row.values.get(column)) for column in columns] if row.cells is None else row.cells
        yield record(own + [_inert(as_text(value), inner) for value in _outcome(output)])


def as_json_lines(columns: list[str], answered: Answered, answer_column: str) -> Iterator[bytes]:
    added = _added(columns, answer_column)
    for row, output in answered:
        line = json.dumps(row.values | dict(zip(added, _outcome(output), strict=True)))
        yield f"{line}\n".encode()


def _added(columns: list[str], answer_column: str) -> list[str]:
    """No column of the user's is overwritten: a table often has the right `answer` already."""
    added: list[str] = []
    for name in (answer_column, "finish_reason", "error"):
        candidates = (f"{name}_{number}" if number > 1 else name for number in count(1))
        added.append(next(each for each in candidates if each not in columns + added))
    return added


def _outcome(output: Json | None) -> tuple[Any, str | None, str | None]:
    """Several answers make a list."""
    if output is None or output["error"]:
        return None, None, output["error"]["message"] if output else None
    choices = output["response"]["body"]["choices"]
    answers = [_answer(choice) for choice in choices]
    reasons = " ".join(dict.fromkeys(choice["finish_reason"] for choice in choices))
    return answers if len(answers) > 1 else answers[0], reasons, None


def _answer(choice: Json) -> Any:
    if "text" in choice:
        return choice["text"]
    return [call["function"] for call in choice["message"].get("tool_calls", ())] or choice["message"]["content"]


def _inert(text: str, inner: re.Pattern[str]) -> str:
    """A spreadsheet takes what follows an apostrophe as text."""
    text = inner.sub(r"\1'", text)
    return f"'{text}" if FORMULA.match(text) and not NUMBER.fullmatch(text) else text
