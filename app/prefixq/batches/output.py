"""Writes a batch's results as OpenAI's output lines, or as a table."""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import IO, Self

from prefixq.batches.answers.columns import AnswerColumns, RowResults, answered_table
from prefixq.batches.answers.joining import in_order
from prefixq.batches.input import BatchInput
from prefixq.batches.questions import Questionnaire
from prefixq.batches.tables.csv_writing import write_csv
from prefixq.batches.tables.destination import Destination, Format
from prefixq.batches.tables.json_rows import write_json_array, write_json_lines
from prefixq.batches.tables.table import ExtendedTable, Row, Table
from prefixq.protocol.json_text import to_json
from prefixq.protocol.objects import Json


@dataclass(frozen=True, kw_only=True)
class Layout:
    """How results belong to a table's rows. Without a table, a format for tables gets the ids and their answers."""

    table: Table | None = None
    questionnaire: Questionnaire = field(default_factory=Questionnaire)
    join: Callable[[Iterable[Json]], RowResults] = field(default=lambda results: ([result] for result in results))
    """Takes output lines in input order."""
    limit: int | None = None
    """How many of the table's rows were asked about."""

    @classmethod
    def of(cls, source: BatchInput) -> Self:
        """Returns the one for a batch that is made of this input now."""
        rows = source.rows
        if rows is None:
            return cls()
        return cls(table=rows.table, questionnaire=rows.questionnaire, join=partial(in_order, rows), limit=rows.limit)

    def check(self, destination: Destination) -> None:
        """Raises TableError if the destination's format cannot hold the table."""
        if self.table is None or self._as_output_lines(destination) or destination.format is Format.PARQUET:
            return
        rows = islice(self.table.rows(), self.limit)
        if destination.format is Format.EXCEL:
            from prefixq.batches.tables.workbook_writing import check_fits

            added_columns = len(AnswerColumns(self.questionnaire).columns)
            for number, row in enumerate(rows, 1):
                check_fits(number, row, added_columns)
        for _ in rows:  # Some of Parquet's types fail only when their cells are read.
            pass

    def write(self, destination: Destination, results: Iterable[Json], *, finished_only: bool = False) -> None:
        """Takes output lines in input order. Raises TableError, and writes no file, if one fits no row."""
        joined = self.join(results)
        if self._as_output_lines(destination):
            with destination.open() as file:
                file.writelines(f"{to_json(result)}\n".encode() for row in joined for result in row if result)
            return
        table = self.table
        if table is None:
            table = _IdTable()
            joined = table.noting(joined)
        with (
            answered_table(table, self.questionnaire, joined, finished_only=finished_only) as answered,
            destination.open() as file,
        ):
            _write_table(answered, destination.format, file)

    def _as_output_lines(self, destination: Destination) -> bool:
        if self.table is None:
            return destination.format in (Format.JSON_LINES, Format.JSON_ARRAY)
        return destination.format is Format.JSON_LINES and not self.questionnaire.asks_for_columns


class _IdTable(Table):
    """Its rows are the ids of the results that have passed through `noting`."""

    def __init__(self) -> None:
        self.columns = ["custom_id"]
        self._ids: list[str] = []

    def noting(self, results: RowResults) -> RowResults:
        for row in results:
            self._ids += [result["custom_id"] for result in row if result]
            yield row

    def rows(self, used: Collection[int] | None = None) -> Iterator[Row]:
        return (Row(number, [custom_id]) for number, custom_id in enumerate(self._ids, 1))


def _write_table(answered: ExtendedTable, wanted: Format, file: IO[bytes]) -> None:
    match wanted:
        case Format.JSON_LINES:
            write_json_lines(answered, file)
        case Format.JSON_ARRAY:
            write_json_array(answered, file)
        case Format.CSV | Format.TSV:
            write_csv(answered, file, tabs=wanted is Format.TSV)
        case Format.PARQUET:  # The libraries for the last two take long to import.
            from prefixq.batches.tables.parquet import write_parquet

            write_parquet(answered, file)
        case Format.EXCEL:
            from prefixq.batches.tables.workbook_writing import write_workbook

            write_workbook(answered, file)
