"""Tables with an object for each row: JSON Lines, a JSON array, and a list of dicts."""

import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import IO, Any

from prefixq.batches.errors import TableError
from prefixq.batches.tables.cells import as_json_value
from prefixq.batches.tables.table import ABSENT, MAX_COLUMNS, ExtendedTable, Row, Table, distinct_names
from prefixq.protocol.batch_file import Problem, read_objects
from prefixq.protocol.errors import quoted
from prefixq.protocol.file_text import UTF_8, marked_encoding, open_text

MAX_ARRAY_CHARACTERS = 1 << 28

Objects = Iterable[tuple[int, Mapping[Any, Any]]]
"""Each with its line."""


class ObjectTable(Table):
    """Its columns are all the keys of all its rows, in the order in which they first appear."""

    def __init__(self, objects: Callable[[], Objects], unit: str) -> None:
        self._objects = objects
        self.unit = unit
        self._keys: dict[Any, None] = {}
        for line, fields in objects():
            self._keys |= dict.fromkeys(fields)
            if len(self._keys) > MAX_COLUMNS:
                raise TableError(f"A table has at most {MAX_COLUMNS:,} columns. Give its rows the same keys.", line)
        self.columns = [str(key) for key in self._keys]

    def rows(self, used: Collection[int] | None = None) -> Iterator[Row]:
        for line, fields in self._objects():
            yield Row(line, [fields.get(key, ABSENT) for key in self._keys])


def of_list(rows: Sequence[Any]) -> ObjectTable:
    """Raises TableError unless each row is a mapping."""
    for number, row in enumerate(rows, 1):
        if not isinstance(row, Mapping):
            raise TableError(f"""Row {number} is {quoted(row)}. Give each row as an object, like {{"text": "…"}}.""")
    return ObjectTable(lambda: enumerate(rows, 1), "row")


def read_json_lines(file: IO[bytes]) -> ObjectTable:
    """It streams. Raises TableError at a line that is no JSON object."""

    def objects() -> Objects:
        for entry in read_objects(file):
            if isinstance(entry, Problem):
                raise TableError(entry.message, entry.line)
            yield entry.number, entry.fields

    return ObjectTable(objects, "line")


def read_json_array(file: IO[bytes]) -> ObjectTable:
    """It is read whole. Raises TableError."""
    try:
        with open_text(file, marked_encoding(file) or UTF_8) as text:
            content = text.read(MAX_ARRAY_CHARACTERS + 1)
        if len(content) > MAX_ARRAY_CHARACTERS:
            message = f"A JSON array may have {MAX_ARRAY_CHARACTERS:,} characters."
            raise TableError(f"{message} Save it as JSON Lines: jq -c '.[]' does that.")
        return of_list(json.loads(content))
    except UnicodeError:
        raise TableError("The file is not valid UTF-8. Save it as UTF-8.") from None
    except json.JSONDecodeError as error:
        raise TableError(f"The file is not valid JSON: {error.msg}.", error.lineno) from None
    except (ValueError, RecursionError):
        raise TableError("The file's JSON is nested too deeply, or has a number of thousands of digits.") from None


def as_dicts(extended: ExtendedTable) -> Iterator[dict[str, Any]]:
    """Yields each row with its added cells. Of two columns with one name, the second gets a number."""
    names = distinct_names(extended.table.columns, extended.added_names) + extended.added_names
    for row, added in extended.rows():
        yield {name: cell for name, cell in zip(names, row.cells + added, strict=True) if cell is not ABSENT}


def write_json_lines(extended: ExtendedTable, file: IO[bytes]) -> None:
    for fields in as_dicts(extended):
        file.write(f"{json.dumps(as_json_value(fields))}\n".encode())


def write_json_array(extended: ExtendedTable, file: IO[bytes]) -> None:
    file.write(b"[")
    separator = ""
    for fields in as_dicts(extended):
        file.write(f"{separator}\n{json.dumps(as_json_value(fields))}".encode())
        separator = ","
    file.write(b"\n]\n")
