"""Writes an Excel workbook, a row at a time. Text is always written as text, and never as a formula or a link."""

import math
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import IO, Any

import xlsxwriter

from prefixq.batches.errors import TableError
from prefixq.batches.tables.cells import cell_text, encodable, is_null
from prefixq.batches.tables.table import MAX_COLUMNS, ExtendedTable, Row

EXACT_DIGITS = 15
"""Excel keeps so many of a number."""
MAX_ROWS = 1_048_575
MAX_CELL = 32_767
"""In UTF-16 code units."""
CUT_MARK = " [cut here, since a cell holds no more]"
FIRST_DATE = date(1900, 3, 1)
TIME_FORMATS = {datetime: "yyyy-mm-dd hh:mm:ss", date: "yyyy-mm-dd", time: "hh:mm:ss", timedelta: "[h]:mm:ss"}
COLUMN_WIDTH = 20


def check_fits(number: int, row: Row, added_columns: int) -> None:
    """Raises TableError if a sheet cannot hold this row of the user's, which is the `number`th."""
    fix = "Give -o a .csv or a .parquet."
    if number > MAX_ROWS:
        raise TableError(f"An Excel sheet holds {MAX_ROWS:,} rows below its header. {fix}", row.line)
    if len(row.cells) + added_columns > MAX_COLUMNS:
        raise TableError(f"An Excel sheet holds {MAX_COLUMNS:,} columns. {fix}")
    if any(_is_too_long(cell_text(cell)) for cell in row.cells):
        raise TableError(f"An Excel cell holds {MAX_CELL:,} characters, and one here has more. {fix}", row.line)


def write_workbook(extended: ExtendedTable, file: IO[bytes]) -> None:
    """Raises TableError where `check_fits` does. An added cell that is too long is cut, and says so."""
    with xlsxwriter.Workbook(file, {"constant_memory": True, "use_zip64": True}) as workbook:
        sheet = _Sheet(workbook, extended.table.columns + extended.added_names)
        for number, (row, added) in enumerate(extended.rows(), 1):
            check_fits(number, row, len(added))
            for index, cell in enumerate(row.cells + added):
                sheet.write(number, index, cell)


class _Sheet:
    def __init__(self, workbook: Any, header: list[str]) -> None:
        self._sheet = workbook.add_worksheet()
        self._plain = workbook.add_format()
        self._time_formats = {kind: workbook.add_format({"num_format": code}) for kind, code in TIME_FORMATS.items()}
        self._sheet.freeze_panes(1, 0)
        self._sheet.set_column(0, len(header) - 1, COLUMN_WIDTH)
        bold = workbook.add_format({"bold": True})
        for index, name in enumerate(header):
            self._write_text(0, index, name, bold)

    def write(self, row: int, column: int, value: Any) -> None:
        """A value that Excel would change, such as a number of 16 digits or a time with a zone, is written as text."""
        if is_null(value):
            return
        if isinstance(value, bool):
            self._sheet.write_boolean(row, column, value)
        elif _is_exact_number(value):
            self._sheet.write_number(row, column, value)
        elif _is_exact_time(value):
            self._sheet.write_datetime(row, column, value, self._time_formats[type(value)])
        else:
            self._write_text(row, column, cell_text(value), self._plain)

    def _write_text(self, row: int, column: int, text: str, style: Any) -> None:
        text = encodable(text)
        if _is_too_long(text):
            kept = text.encode("utf-16-le")[: 2 * (MAX_CELL - len(CUT_MARK))]
            text = kept.decode("utf-16-le", "ignore") + CUT_MARK
        if text.startswith("<r>") and text.endswith("</r>"):  # XlsxWriter would take it for XML of its own.
            self._sheet.write_rich_string(row, column, text[:1], style, text[1:], style)
        elif text:
            self._sheet.write_string(row, column, text, style)


def _is_too_long(text: str) -> bool:
    return len(text) > MAX_CELL // 2 and len(text.encode("utf-16-le", "replace")) > 2 * MAX_CELL


def _is_exact_number(value: Any) -> bool:
    if isinstance(value, Decimal):
        return len(value.as_tuple().digits) <= EXACT_DIGITS
    if isinstance(value, int):
        return len(str(abs(value))) <= EXACT_DIGITS
    return isinstance(value, float) and math.isfinite(value)


def _is_exact_time(value: Any) -> bool:
    if type(value) not in TIME_FORMATS or getattr(value, "tzinfo", None):
        return False
    if isinstance(value, timedelta):
        return value.days >= 0 and not value.microseconds % 1000
    if isinstance(value, date) and value.toordinal() < FIRST_DATE.toordinal():
        return False
    return not getattr(value, "microsecond", 0) % 1000
