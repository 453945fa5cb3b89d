"""The rows that a program gives, as a table, and the way back to rows of the same kind."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from prefixq.batches.errors import naming_table
from prefixq.batches.input import open_table
from prefixq.batches.options import InputOptions
from prefixq.batches.progress import OnNotice
from prefixq.batches.row_requests import wanted_columns
from prefixq.batches.tables import json_rows
from prefixq.batches.tables.table import ExtendedTable, Table


@dataclass(frozen=True)
class GivenRows:
    table: Table
    rebuild: Callable[[ExtendedTable], Any]
    """Returns new rows of the kind that was given, with the added columns."""


@contextmanager
def open_rows(rows: Any, options: InputOptions, on_notice: OnNotice) -> Iterator[GivenRows]:
    """Raises TypeError for what is no table. A TableError of the block gets the table's name and the row."""
    assert options.questionnaire is not None
    if isinstance(rows, str | os.PathLike):
        path = Path(rows).expanduser()
        with open_table(path, wanted_columns(options.questionnaire), options.reading, on_notice) as table:
            yield GivenRows(table, lambda extended: list(json_rows.as_dicts(extended)))
        return
    with naming_table("rows", "row"):
        if isinstance(rows, Iterator | Sequence):
            dicts = list(rows)
            yield GivenRows(json_rows.of_list(dicts), lambda extended: _extended_dicts(dicts, extended))
        else:
            from prefixq.batches.tables.frames import FrameTable  # Its libraries take long to import.

            frame = FrameTable(rows)
            yield GivenRows(frame, frame.extended)


def _extended_dicts(dicts: list[Any], extended: ExtendedTable) -> list[dict[Any, Any]]:
    names = extended.added_names
    pairs = zip(dicts, extended.added_cells(), strict=False)
    return [{**row, **dict(zip(names, added, strict=True))} for row, added in pairs if added is not None]
