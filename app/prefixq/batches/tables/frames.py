"""A pandas or Polars frame, or an Arrow table. It comes back as the same kind, and its own columns are not touched."""

from collections.abc import Collection, Iterator
from copy import deepcopy
from typing import Any

import narwhals as nw
import pyarrow as pa

from prefixq.batches.errors import TableError
from prefixq.batches.tables.arrow_columns import arrays_of, float32_values, schema_of
from prefixq.batches.tables.table import ExtendedTable, Row, Table


class FrameTable(Table):
    def __init__(self, frame: Any) -> None:
        """Raises TypeError for what is no frame, and TableError if two of its columns have one name."""
        try:
            self._frame = nw.from_native(frame, eager_only=True)
        except TypeError:
            wanted = "a list of dicts, a pandas or Polars DataFrame, an Arrow table or a path"
            hint = " Call its collect() first." if hasattr(frame, "collect") else ""
            raise TypeError(f"rows must be {wanted}, and not a {type(frame).__name__}.{hint}") from None
        except nw.exceptions.DuplicateError:
            raise TableError("Two of the frame's columns have the same name. Rename one.") from None
        self.columns = [str(name) for name in self._frame.columns]

    def rows(self, used: Collection[int] | None = None) -> Iterator[Row]:
        unused = [None] * len(self._frame)
        columns = [
            _values(series) if used is None or index in used else unused
            for index, series in enumerate(self._frame.iter_columns())
        ]
        for number, cells in enumerate(zip(*columns, strict=True), 1):
            yield Row(number, list(cells))

    def extended(self, extended: ExtendedTable) -> Any:
        """Returns a new frame of the kind that was given. None of its rows may be left out, except at the end."""
        rows = [cells for cells in extended.added_cells() if cells is not None]
        schema = schema_of(extended.added_columns, rows)
        added = pa.Table.from_arrays(arrays_of(schema, rows), schema=schema)
        frame = self._frame.head(len(rows))
        if not frame.implementation.is_pandas():
            return frame.with_columns(*nw.from_arrow(added, backend=frame.implementation).iter_columns()).to_native()
        answered = frame.with_columns(*nw.from_native(_as_pandas(added)).iter_columns()).to_native()
        answered.attrs = deepcopy(self._frame.to_native().attrs)
        return answered


def _as_pandas(added: pa.Table) -> Any:
    """By default, one failed row would turn integers into rounded floats, and booleans into objects."""
    pandas = nw.dependencies.get_pandas()
    return added.to_pandas(types_mapper={pa.int64(): pandas.Int64Dtype(), pa.bool_(): pandas.BooleanDtype()}.get)


def _values(series: "nw.Series[Any]") -> list[Any]:
    """Each library has nulls of its own, such as NaT and NA."""
    pairs = zip(series.to_list(), series.is_null().to_list(), strict=True)
    values = [None if is_null else value for value, is_null in pairs]
    return float32_values(pa.array(values, pa.float32())) if series.dtype == nw.Float32 else values
