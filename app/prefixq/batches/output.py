"""Where a batch's results go, and in which form."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Self

from prefixq.batches.errors import OutputError
from prefixq.batches.input import BatchInput
from prefixq.batches.tables import writing
from prefixq.batches.tables.prompts import rows_with_ids
from prefixq.batches.tables.reading import Dialect, Row, Table
from prefixq.protocol.json_text import to_json
from prefixq.protocol.objects import Json
from prefixq.store.folder import write_atomically

CSV_SUFFIXES = (".csv", ".tsv")
DEFAULT_ANSWER_COLUMN = "answer"


@dataclass(frozen=True, kw_only=True)
class OutputFormat:
    """Turns a batch's output lines into a file's bytes. Without any field set, they stay OpenAI's output lines."""

    table: Table | None = None
    """The table that was asked about. It is written back to a .csv or .tsv, or whenever `answer_column` is set."""
    id_column: str | None = None
    answer_column: str | None = None
    limit: int | None = None
    """How many of the table's rows were asked about."""
    ids_as_table: bool = False
    """Without a `table`, a .csv or .tsv gets the ids and their answers."""

    @classmethod
    def of(cls, source: BatchInput) -> Self:
        """Returns the format that writes the results of this input."""
        options = source.options
        return cls(
            table=source.table, id_column=options.id_column, answer_column=options.answer_column, limit=options.limit
        )

    def encode(self, results: Iterable[Json], suffix: str = "") -> Iterator[bytes]:
        """Takes output lines in input order, and yields the bytes for a file with this suffix.

        Raises TableError if a result fits no row of the table.
        """
        answer_column = self.answer_column or DEFAULT_ANSWER_COLUMN
        as_csv = suffix in CSV_SUFFIXES
        if self.table is not None and (as_csv or self.answer_column):
            rows = islice(rows_with_ids(self.table, self.id_column), self.limit)
            answered = writing.join_results(rows, results)
            if as_csv:
                return writing.as_csv(self.table.columns, answered, answer_column, _for(suffix, self.table.dialect))
            return writing.as_json_lines(self.table.columns, answered, answer_column)
        if as_csv and self.ids_as_table:
            answered = ((Row(line=0, values={"custom_id": result["custom_id"]}), result) for result in results)
            return writing.as_csv(["custom_id"], answered, answer_column, _for(suffix, Dialect()))
        return (f"{to_json(result)}\n".encode() for result in results)

    def write(self, path: Path, results: Iterable[Json]) -> None:
        """Writes in the form that the path's suffix asks for. A regular file appears whole or not at all."""
        parts = self.encode(results, path.suffix.lower())
        if is_stream(path):
            with path.open("ab") as stream:
                stream.writelines(parts)
        else:
            write_atomically(path.resolve(), parts)


def check_output(path: Path, input_path: Path | None = None) -> None:
    """Raises OutputError if results could not be written to `path`, or would replace the input."""
    if path.is_dir():
        raise OutputError(f"{path} is a folder; give -o a file name")
    if input_path and path.is_file() and path.samefile(input_path):
        raise OutputError(f"{path} is the input file; give -o another name")
    if is_stream(path):
        return
    folder = path.resolve().parent
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise OutputError(f"cannot write {path}: its folder is missing or read-only")


def is_stream(path: Path) -> bool:
    """Returns whether the path must be appended to and never replaced, as /dev/stdout or a named pipe must."""
    is_device = path.parts[1:2] == ("dev",) and "shm" not in path.parts
    return path.exists() and (is_device or not path.is_file())


def _for(suffix: str, dialect: Dialect) -> Dialect:
    return replace(dialect, delimiter="\t") if suffix == ".tsv" else dialect
