"""Writes a table with its answers beside it."""

import codecs
import csv
import io
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from prefixq.batches.errors import TableError
from prefixq.batches.tables.reading import Dialect, Row, cell_text
from prefixq.protocol.errors import quoted
from prefixq.protocol.file_text import UTF_8
from prefixq.protocol.objects import Json

AnsweredRows = Iterable[tuple[Row, Json | None]]
"""Each row with its output line, or with None if it has no result yet."""

SPREADSHEET_DELIMITERS = ",;\t"
FORMULA = re.compile(r"[\s\0]*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r]")
NUMBER = re.compile(r"[+-]?[0-9]+(\.[0-9]+)?")
INNER_FORMULA = r'([{delimiters}\r\n][ \0"]*)(?=[=\uff1d]|[+\-@\uff0b\uff0d\uff20][^\r\n]*?(?:\w\(|\||![\w$]))'
"""A formula inside a cell, after a line break or after a delimiter that is not the file's.

A spreadsheet that expects that delimiter starts a new cell there, in spite of any quotes. List items and negative
numbers do not match, unless the rest of their line could call a function or follow a link.
"""


class _AddedCells(NamedTuple):
    answer: Any = None
    finish_reason: str | None = None
    error: str | None = None


def join_results(rows: Iterable[tuple[str, Row]], results: Iterable[Json]) -> AnsweredRows:
    """Takes rows with their ids, and output lines, both in input order. Raises TableError if a line fits no row."""
    remaining = iter(results)
    result = next(remaining, None)
    for custom_id, row in rows:
        if result is not None and result["custom_id"] == custom_id:
            yield row, result
            result = next(remaining, None)
        else:
            yield row, None
    if result is not None:
        message = f"No row has the id {quoted(result['custom_id'])} in its place."
        raise TableError(f"{message} Give the table as it was submitted, with the same --id-column.")


def as_csv(columns: list[str], answered: AnsweredRows, answer_column: str, dialect: Dialect) -> Iterator[bytes]:
    """Yields the table in UTF-8. The user's cells are unchanged, and no added cell can run as a formula.

    Unless the input was plain UTF-8, it starts with the byte order mark that Excel needs.
    """
    buffer = io.StringIO()
    writer = csv.writer(buffer, delimiter=dialect.delimiter)

    def encoded(cells: list[str]) -> bytes:
        buffer.seek(0)
        buffer.truncate()
        writer.writerow(cells)
        return buffer.getvalue().encode(errors="replace")

    other_delimiters = SPREADSHEET_DELIMITERS.replace(dialect.delimiter, "")
    inner_formula = re.compile(INNER_FORMULA.format(delimiters=other_delimiters))
    if dialect.encoding != UTF_8:
        yield codecs.BOM_UTF8
    if dialect.declared:
        yield f"sep={dialect.delimiter}\r\n".encode()
    yield encoded(columns + _added_columns(columns, answer_column))
    for row, result in answered:
        cells = row.cells
        if cells is None:
            cells = [cell_text(row.values.get(column)) for column in columns]
        added = [_escape_formulas(cell_text(value), inner_formula) for value in _added_cells(result)]
        yield encoded(cells + added)


def as_json_lines(columns: list[str], answered: AnsweredRows, answer_column: str) -> Iterator[bytes]:
    """Yields a JSON object for each row, with the answer exactly as the model gave it."""
    added_columns = _added_columns(columns, answer_column)
    for row, result in answered:
        added = dict(zip(added_columns, _added_cells(result), strict=True))
        yield f"{json.dumps(row.values | added)}\n".encode()


def _added_columns(columns: list[str], answer_column: str) -> list[str]:
    """Returns a name for each of `_AddedCells`. A name that the table has already gets a number."""
    added: list[str] = []
    for wanted in (answer_column, "finish_reason", "error"):
        name = wanted
        number = 1
        while name in columns or name in added:
            number += 1
            name = f"{wanted}_{number}"
        added.append(name)
    return added


def _added_cells(result: Json | None) -> _AddedCells:
    """The answer is a list if the request asked for several."""
    if result is None:
        return _AddedCells()
    if result["error"]:
        return _AddedCells(error=result["error"]["message"])
    body = result["response"]["body"]
    if "choices" in body:
        return _cells_of_choices(body["choices"])
    if "output" in body:
        return _cells_of_items(body["output"], body["status"])
    if "answers" in body:
        return _AddedCells(answer=body["answers"])
    vectors = [entry["embedding"] for entry in body["data"]]
    return _AddedCells(answer=vectors if len(vectors) > 1 else vectors[0])


def _cells_of_items(items: list[Json], status: str) -> _AddedCells:
    """Returns the cells that the same answer would have from a chat."""
    calls = [{"name": item["name"], "arguments": item["arguments"]} for item in items if "call_id" in item]
    text = "".join(part["text"] for item in items if item["type"] == "message" for part in item["content"])
    ending = "tool_calls" if calls else "stop"
    return _AddedCells(answer=calls or text, finish_reason="length" if status == "incomplete" else ending)


def _cells_of_choices(choices: list[Json]) -> _AddedCells:
    answers = [_answer(choice) for choice in choices]
    distinct_reasons = dict.fromkeys(choice["finish_reason"] for choice in choices)
    return _AddedCells(answer=answers if len(answers) > 1 else answers[0], finish_reason=" ".join(distinct_reasons))


def _answer(choice: Json) -> Any:
    """Returns the choice's tool calls if it has any, and otherwise its text."""
    if "text" in choice:
        return choice["text"]
    calls = [call["function"] for call in choice["message"].get("tool_calls", ())]
    return calls or choice["message"]["content"]


def _escape_formulas(text: str, inner_formula: re.Pattern[str]) -> str:
    """Puts an apostrophe before each formula, which makes a spreadsheet take it as text."""
    text = inner_formula.sub(r"\1'", text)
    if FORMULA.match(text) and not NUMBER.fullmatch(text):
        return f"'{text}"
    return text
