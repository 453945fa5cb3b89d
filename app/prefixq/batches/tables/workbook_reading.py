"""Reads one sheet of an Excel or OpenDocument workbook. A formula counts as the value that was saved with it."""

from collections.abc import Collection, Iterator
from itertools import islice
from typing import IO, Any

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, PasswordError, SheetTypeEnum

from prefixq.batches.errors import TableError
from prefixq.batches.tables.cells import EXACT_IN_A_FLOAT, cell_text, is_empty
from prefixq.batches.tables.header import SAMPLE_ROWS, find_header, names_found, notice_of_rows_above
from prefixq.batches.tables.table import Row, Table
from prefixq.protocol.errors import quoted


class WorkbookTable(Table):
    """Rows without any text are skipped, and so are columns that have neither a name nor a value."""

    def __init__(self, file: IO[bytes], wanted: Collection[str], sheet: str | None, header_row: int | None) -> None:
        """The `wanted` columns tell the sheet and the header, if those are not given. Raises TableError."""
        file.seek(0)
        try:
            self._sheet = _choose_sheet(CalamineWorkbook.from_filelike(file), wanted, sheet)
        except PasswordError:
            raise TableError("The workbook has a password. Save it without one.") from None
        except CalamineError as error:
            message = f"The file is a zip archive or a damaged workbook ({error})."
            raise TableError(f"{message} Unpack it, or export it as CSV.") from None
        sample = _sample(self._sheet)
        self._first_row = header_row or 1
        if sample and header_row is None:
            header = find_header(sample, wanted, self.unit)
            self._first_row = header.line
            self.notice = notice_of_rows_above(header, sample, self.unit)
        filled = {index for row in self._records() for index, cell in enumerate(row.cells) if cell is not None}
        self._kept = sorted(filled)
        header = next(self._records(), Row(0, []))
        self.columns = [cell_text(header.cells[index]).strip() for index in self._kept]

    def rows(self, used: Collection[int] | None = None) -> Iterator[Row]:
        for row in islice(self._records(), 1, None):
            yield Row(row.line, [row.cells[index] for index in self._kept])

    def _records(self) -> Iterator[Row]:
        return (row for row in _filled_rows(self._sheet) if row.line >= self._first_row)


def _choose_sheet(workbook: CalamineWorkbook, wanted: Collection[str], name: str | None) -> CalamineSheet:
    """Without a name, it is the one sheet that has the most wanted columns."""
    names = [sheet.name for sheet in workbook.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
    if name is not None:
        named = [each for each in names if each.casefold() == name.casefold()]
        if not named and name.isdecimal() and 1 <= int(name) <= len(names):
            named = [names[int(name) - 1]]
        if not named:
            raise TableError(f"--sheet names {quoted(name)}, which is no sheet. There are: {_listed(names)}.")
        return workbook.get_sheet_by_name(named[0])

    best: list[CalamineSheet] = []
    most_found = -1
    for sheet in map(workbook.get_sheet_by_name, names):
        found = max((names_found(row, wanted) for row in _sample(sheet)), default=-1)
        if found > most_found:
            best, most_found = [], found
        if found == most_found >= 0:
            best.append(sheet)
    if not best:
        raise TableError("The workbook has no sheet with any text.")
    if len(best) > 1:
        problem = "Several sheets have" if most_found else "No sheet has"
        choices = _listed([sheet.name for sheet in best])
        raise TableError(f"{problem} the columns that are asked for. Give --sheet one of: {choices}.")
    return best[0]


def _sample(sheet: CalamineSheet) -> list[Row]:
    return list(islice(_filled_rows(sheet), SAMPLE_ROWS))


def _filled_rows(sheet: CalamineSheet) -> Iterator[Row]:
    if sheet.start is None:
        return
    for number, cells in enumerate(sheet.iter_rows(), 1):
        if not all(map(is_empty, cells)):
            yield Row(number, [_value(cell) for cell in cells])


def _value(cell: Any) -> Any:
    """A workbook has only floats, and the library gives an empty cell as an empty string."""
    if isinstance(cell, float) and cell.is_integer() and abs(cell) <= EXACT_IN_A_FLOAT:
        return int(cell)
    return None if cell == "" else cell


def _listed(names: list[str]) -> str:
    return ", ".join(map(quoted, names))
