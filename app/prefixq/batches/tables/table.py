"""What every table provides, whatever it was read from."""

import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple

MAX_COLUMNS = 16_384


class Absent(Enum):
    CELL = "absent"


ABSENT = Absent.CELL
"""Stands for a key that a JSON object lacks, or a cell beyond the end of a short line. An empty cell is not absent."""


class Row(NamedTuple):
    line: int
    """Where it starts in its file, or its place in its frame. It counts from 1."""
    cells: list[Any]
    """One for each column."""
    source: str | None = None
    """A CSV row as its file has it, without the line's end."""
    problem: str | None = None
    """Why it has no text, if its file could not be read."""


class Table(ABC):
    columns: list[str]
    """Two may have the same name."""
    unit = "row"
    """What a message calls a row's `line`."""
    notice: str | None = None
    """What its user should know of how it was read."""

    @abstractmethod
    def rows(self, used: Collection[int] | None = None) -> Iterator[Row]:
        """Reads the table from its start, for one caller at a time. Raises TableError at a row that is malformed.

        If `used` has the indices of some columns, the others' cells may be None.
        """


class Column(NamedTuple):
    name: str
    kind: type | None = None
    """Of its values, as far as that is known before there are any."""


@dataclass(frozen=True)
class ExtendedTable:
    """A table with further columns on its right."""

    table: Table
    added_columns: Sequence[Column]
    added_cells: Callable[[], Iterator[list[Any] | None]]
    """Yields those of each row, or None for a row that is left out. The rows behind its end are left out too."""

    @property
    def added_names(self) -> list[str]:
        return [column.name for column in self.added_columns]

    def rows(self) -> Iterator[tuple[Row, list[Any]]]:
        pairs = zip(self.added_cells(), self.table.rows(), strict=False)
        return ((row, added) for added, row in pairs if added is not None)


def folded(name: str) -> str:
    """Returns a column's name without what people and programs vary in it: case, spacing, and the form of accents."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def matching_columns(columns: Sequence[str], name: str) -> list[int]:
    """Returns the indices of the columns that have this name or, if none has, a name that is the same once `folded`."""
    exact = [index for index, column in enumerate(columns) if column == name]
    if exact or name != name.strip():
        return exact
    return [index for index, column in enumerate(columns) if folded(column) == folded(name)]


def distinct_names(names: Iterable[str], taken: Iterable[str] = ()) -> list[str]:
    """Returns the names, with a number behind each that is taken or has come before."""
    wanted = list(names)
    used = set(taken)
    reserved = set(wanted)
    numbers: dict[str, int] = {}
    distinct = []
    for name in wanted:
        candidate = name
        while candidate in used or (candidate != name and candidate in reserved):
            numbers[name] = numbers.get(name, 1) + 1
            candidate = f"{name}_{numbers[name]}"
        used.add(candidate)
        distinct.append(candidate)
    return distinct
