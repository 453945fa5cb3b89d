"""Tells a table's header from the titles and comments above it, by the columns that the prompt names."""

import re
from collections.abc import Collection, Sequence

from prefixq.batches.errors import TableError
from prefixq.batches.tables.cells import cell_text, is_empty
from prefixq.batches.tables.table import Row, folded

SAMPLE_ROWS = 50
"""The header must be among a file's first so many rows that have any text."""
LINE_END = re.compile(r"\r\n?|\n")


def names_found(row: Row, wanted: Collection[str]) -> int:
    """Returns how many of the wanted columns the row would have, if it were the header."""
    return len({folded(name) for name in wanted} & {folded(cell_text(cell)) for cell in row.cells})


def likeliest_header(sample: Sequence[Row], wanted: Collection[str]) -> int:
    """Returns the index of the first row that has the most wanted names. The sample must not be empty."""
    found = [names_found(row, wanted) for row in sample]
    if wanted and not any(found):  # The prompt will be refused, with a list of what look like the columns.
        return next((index for index, row in enumerate(sample) if _filled(row) > 1 and not _is_comment(row)), 0)
    return found.index(max(found))


def find_header(sample: Sequence[Row], wanted: Collection[str], unit: str) -> Row:
    """Returns the `likeliest_header`. Raises TableError if another row could be the header too."""
    index = likeliest_header(sample, wanted)
    header = sample[index]
    found = names_found(header, wanted)
    if not found:
        return header
    rivals = []
    if index and header.line == _last_line(sample[index - 1]) + 1:  # An empty row would set all above it apart.
        rivals += _full_rows_above(header, sample)
    may_be_a_title = _filled(header) == 1 and not is_empty(header.cells[0])
    if may_be_a_title and cell_text(header.cells[0]).strip() not in wanted:  # As `Text` may be, for `{text}`.
        rivals += [row for row in sample[index + 1 :] if _filled(row) > 1 and names_found(row, wanted) == found]
    if rivals:
        first, second = sorted([header.line, rivals[0].line])
        message = f"Either {unit} {first} or {unit} {second} is the header."
        raise TableError(f"{message} Give --header-row {first} or --header-row {second}.")
    return header


def notice_of_rows_above(header: Row, sample: Sequence[Row], unit: str) -> str | None:
    """Returns a warning if what stands above the header could be rows of the table, since they are left out."""
    full_rows = _full_rows_above(header, sample)
    if not full_rows:
        return None
    message = f"{unit.title()} {header.line} is taken as the header, and all above it is left out."
    return f"{message} If {unit} {full_rows[0].line} is the header, give --header-row {full_rows[0].line}."


def _full_rows_above(header: Row, sample: Sequence[Row]) -> list[Row]:
    above = (row for row in sample if row.line < header.line)
    return [row for row in above if _filled(row) >= _filled(header) and not _is_comment(row)]


def _last_line(row: Row) -> int:
    return row.line + len(LINE_END.findall(row.source or ""))


def _filled(row: Row) -> int:
    return sum(not is_empty(cell) for cell in row.cells)


def _is_comment(row: Row) -> bool:
    """A lone `#` is the name of a column of numbers."""
    first = cell_text(row.cells[0]).strip()
    return first.startswith("#") and first != "#"
