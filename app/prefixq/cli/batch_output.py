"""Where a batch's results go, and in which form."""

import os
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path

from prefixq.cli.failure import fail
from prefixq.cli.table_options import Rows
from prefixq.protocol.json_text import to_json
from prefixq.protocol.objects import Json
from prefixq.store.folder import write_atomically
from prefixq.tables import writing
from prefixq.tables.prompts import identified
from prefixq.tables.reading import Dialect, Row, Table

TABLE_SUFFIXES = (".csv", ".tsv")


@dataclass(frozen=True)
class BatchOutput:
    path: Path | None
    """None is standard output."""
    table: Table | None = None
    rows: Rows = field(default_factory=Rows)
    limit: int | None = None

    def write(self, outputs: Iterable[Json]) -> None:
        """Takes output lines in input order. A file appears whole or not at all."""
        parts = self._formatted(outputs)
        if self.path is None:
            sys.stdout.buffer.writelines(parts)
            sys.stdout.flush()
        elif is_stream(self.path):
            with self.path.open("ab") as stream:
                stream.writelines(parts)
        else:
            write_atomically(self.path.resolve(), parts)

    def _formatted(self, outputs: Iterable[Json]) -> Iterator[bytes]:
        suffix, column = self.path.suffix.lower() if self.path else "", self.rows.answer_column
        if self.table is None or not (column or suffix in TABLE_SUFFIXES):
            return (f"{to_json(output)}\n".encode() for output in outputs)
        answered = writing.joined(islice(identified(self.table, self.rows.id_column), self.limit), outputs)
        if suffix not in TABLE_SUFFIXES:
            return writing.as_json_lines(self.table.columns, answered, column or "answer")
        return writing.as_csv(self.table.columns, answered, column or "answer", _dialect(self.table.dialect, suffix))


class AnswersAlone(BatchOutput):
    """For a batch whose table is not at hand: as CSV, it has only the ids beside the answers."""

    def _formatted(self, outputs: Iterable[Json]) -> Iterator[bytes]:
        if self.path is None or (suffix := self.path.suffix.lower()) not in TABLE_SUFFIXES:
            return super()._formatted(outputs)
        answered = ((Row(0, {"custom_id": output["custom_id"]}), output) for output in outputs)
        return writing.as_csv(["custom_id"], answered, self.rows.answer_column or "answer", _dialect(Dialect(), suffix))


def check_output(input_file: Path | None, output: Path) -> None:
    if output.is_dir():
        fail(f"{output} is a folder; give -o a file name")
    if input_file and output.is_file() and output.samefile(input_file):
        fail(f"{output} is the input file; give -o another name")
    if not is_stream(output) and not (output.resolve().parent.is_dir() and os.access(output.resolve().parent, os.W_OK)):
        fail(f"cannot write {output}: its folder is missing or read-only")


def is_stream(output: Path) -> bool:
    """Such as /dev/stdout or a named pipe, which must be written to and never replaced."""
    return output.exists() and (not output.is_file() or (output.parts[1:2] == ("dev",) and "shm" not in output.parts))


def _dialect(given: Dialect, suffix: str) -> Dialect:
    return replace(given, delimiter="\t") if suffix == ".tsv" else given
