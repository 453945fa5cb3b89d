"""Reads and writes Parquet. Both stream, and a Parquet file's own columns pass through untouched."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from itertools import count, islice
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from prefixq.batches.errors import TableError
from prefixq.batches.tables.arrow_columns import arrays_of, float32_values, schema_of
from prefixq.batches.tables.table import Column, ExtendedTable, Row, Table, distinct_names

BATCH_ROWS = 1024
READ_BUFFER_BYTES = 1 << 20
ROW_GROUP_BYTES = 16 << 20


class ParquetTable(Table):
    def __init__(self, file: IO[bytes]) -> None:
        """Raises TableError."""
        with _refusing_damage():
            self._file = pq.ParquetFile(file, buffer_size=READ_BUFFER_BYTES, pre_buffer=False)
            self.schema = self._file.schema_arrow
        self.columns = self.schema.names

    def rows(self, used: Collection[int] | None = None) -> Iterator[Row]:
        numbers = count(1)
        for batch in self.batches():
            unused = [None] * len(batch)
            columns = [
                _values(name, array) if used is None or index in used else unused
                for index, (name, array) in enumerate(zip(self.columns, batch.columns, strict=True))
            ]
            for cells in zip(*columns, strict=True):
                yield Row(next(numbers), list(cells))

    def batches(self) -> Iterator[pa.RecordBatch]:
        with _refusing_damage():
            yield from self._file.iter_batches(BATCH_ROWS, use_threads=False)


def write_parquet(extended: ExtendedTable, file: IO[bytes]) -> None:
    table = extended.table
    if isinstance(table, ParquetTable):
        added = schema_of(extended.added_columns, (cells for cells in extended.added_cells() if cells is not None))
        schema = pa.schema([*table.schema, *added]).with_metadata(table.schema.metadata or {})
        batches = _extended_batches(table, extended.added_cells(), added, schema)
    else:
        own_columns = map(Column, distinct_names(table.columns, extended.added_names))
        schema = schema_of([*own_columns, *extended.added_columns], _whole_rows(extended))
        batches = _converted_batches(_whole_rows(extended), schema)
    with pq.ParquetWriter(file, schema) as writer:
        for row_group in _row_groups(batches):
            writer.write_table(pa.Table.from_batches(row_group, schema))


def _whole_rows(extended: ExtendedTable) -> Iterator[list[Any]]:
    return (row.cells + added for row, added in extended.rows())


def _converted_batches(rows: Iterator[list[Any]], schema: pa.Schema) -> Iterator[pa.RecordBatch]:
    while some := list(islice(rows, BATCH_ROWS)):
        yield pa.RecordBatch.from_arrays(arrays_of(schema, some), schema=schema)


def _extended_batches(
    table: ParquetTable, added_cells: Iterator[list[Any] | None], added: pa.Schema, schema: pa.Schema
) -> Iterator[pa.RecordBatch]:
    for batch in table.batches():
        some = list(islice(added_cells, len(batch)))
        if not some:
            return
        kept = [cells for cells in some if cells is not None]
        own = batch.slice(0, len(some))
        if len(kept) < len(some):
            own = own.filter(pa.array([cells is not None for cells in some]))
        yield pa.RecordBatch.from_arrays([*own.columns, *arrays_of(added, kept)], schema=schema)


def _row_groups(batches: Iterable[pa.RecordBatch]) -> Iterator[list[pa.RecordBatch]]:
    group = []
    size = 0
    for batch in batches:
        group.append(batch)
        size += batch.nbytes
        if size >= ROW_GROUP_BYTES:
            yield group
            group = []
            size = 0
    if group:
        yield group


def _values(name: str, array: "pa.Array[Any]") -> list[Any]:
    """Returns a column's cells as Python values that print as the column's do."""
    kind = array.type
    try:
        if pa.types.is_float32(kind):
            return float32_values(array)
        if pa.types.is_timestamp(kind) and kind.unit == "ns":
            return _timestamps(array)
        return array.to_pylist()
    except (ValueError, OverflowError, pa.ArrowException) as error:
        message = f"The column {name!r} of type {kind} can only be copied to another Parquet file ({error})."
        raise TableError(f"{message} Leave it out of the prompt, and give -o a .parquet.") from None


def _timestamps(array: "pa.Array[Any]") -> list[Any]:
    """Python's own have no nanoseconds, so timestamps that do become text."""
    try:
        return array.cast(pa.timestamp("us", array.type.tz)).to_pylist()
    except pa.ArrowInvalid:
        return array.cast(pa.string()).to_pylist()


@contextmanager
def _refusing_damage() -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        raise TableError(f"The file starts as Parquet but is damaged or cut off ({error}).") from None
