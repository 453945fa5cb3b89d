"""Read a CSV file as spreadsheets write it, or JSON Lines with an object for each row."""

import codecs
import csv
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from itertools import islice, zip_longest
from typing import IO, Any

from prefixq.protocol.batch_file import Problem, read_objects
from prefixq.protocol.file_text import BROKEN_GZIP, decoded, is_wide, other_kind, start_of, unpacked
from prefixq.protocol.json_text import MAX_REQUEST_BYTES

DELIMITERS = ",;\t|"
SAMPLE_ROWS = 50
UNDECODED = re.compile("[\udc80-\udcff]")
MULTI_BYTE = re.compile("[^\0-\x7f\udc80-\udcff]")


class TableError(Exception):
    """The message names the cause and the fix."""

    def __init__(self, message: str, line: int | None = None) -> None:
        super().__init__(message)
        self.line = line


@dataclass(frozen=True)
class Row:
    line: int
    values: dict[str, Any]
    cells: list[str] | None = None
    """Of a CSV file, whose columns may share a name."""


@dataclass(frozen=True)
class Dialect:
    delimiter: str = ","
    encoding: str = "utf-8"
    declared: bool = False
    """The file starts with a `sep=` line, which is Excel's way of naming the delimiter."""
    quoted: bool = True
    """Many programs write tab-separated cells as they are, so that a quote is only text."""


class JsonTable:
    dialect = Dialect()

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.columns = list({column: None for row in self.rows() for column in row.values})

    def rows(self) -> Iterator[Row]:
        for entry in read_objects(self._file):
            if isinstance(entry, Problem):
                raise TableError(entry.message, entry.line)
            yield Row(*entry)


class CsvTable:
    def __init__(self, file: IO[bytes], wanted: Collection[str], encoding: str | None) -> None:
        """The names of the `wanted` columns help to tell the delimiter."""
        csv.field_size_limit(MAX_REQUEST_BYTES)
        self._file, encoding = file, _encoding(file, encoding)
        with decoded(unpacked(file), encoding, "strict", newline="") as text:
            declared = re.fullmatch(r"sep=(.)\r?\n", text.readline(16))
        self._skipped = int(bool(declared))
        dialects = [Dialect(each, encoding, bool(declared)) for each in (declared[1] if declared else DELIMITERS)]
        self.dialect = max(dialects, key=lambda dialect: self._fit(dialect, wanted))
        if self.dialect.delimiter == "\t" and not declared:
            self.dialect = self._quoted_or_raw(replace(self.dialect, quoted=True))
        self.columns = [name.strip() for name in next(self._records(self.dialect), (0, list[str]()))[1]]

    def rows(self) -> Iterator[Row]:
        width = len(self.columns)
        for line, cells in islice(self._records(self.dialect), 1, None):
            if any(cells[width:]):
                message = f"The row has {len(cells)} cells, and the header has {width}."
                raise TableError(f"{message} Put text that holds {self.dialect.delimiter!r} in double quotes.", line)
            yield Row(line, dict(zip(self.columns, cells, strict=False)), (cells + [""] * width)[:width])

    def _fit(self, dialect: Dialect, wanted: Collection[str]) -> tuple[int, bool, bool, int]:
        """The best delimiter finds the wanted columns, and cuts every row as it cuts the header."""
        records: list[list[str]] = []
        try:
            records.extend(cells for _, cells in islice(self._records(dialect), SAMPLE_ROWS))
        except TableError:
            records.append([])
        header = [name.strip() for name in records[0]] if records else []
        even = all(len(cells) == len(header) for cells in records)
        return len(set(wanted) & set(header)), len(header) > 1, even, len(header)

    def _quoted_or_raw(self, quoted: Dialect) -> Dialect:
        raw = replace(quoted, quoted=False)
        if not self._is_even(raw):
            return quoted
        if not self._is_even(quoted):
            return raw
        previous = None
        for one, other in zip_longest(self._records(quoted), self._records(raw)):
            if one is None or other is None or one[0] != other[0]:
                message = "A quote here either starts a cell of several lines or is text, and the rows differ by that."
                raise TableError(f"{message} Save the table with commas, or as JSON Lines.", previous)
            previous = one[0]
        return quoted

    def _is_even(self, dialect: Dialect) -> bool:
        try:
            return len({len(cells) for _, cells in self._records(dialect)}) == 1
        except TableError:
            return False

    def _records(self, dialect: Dialect) -> Iterator[tuple[int, list[str]]]:
        """Each with the line on which it starts. Rows without any text are left out."""
        with decoded(unpacked(self._file), dialect.encoding, "strict", newline="") as text:
            reader = csv.reader(
                islice(text, self._skipped, None),
                delimiter=dialect.delimiter,
                quoting=csv.QUOTE_MINIMAL if dialect.quoted else csv.QUOTE_NONE,
                strict=True,
            )
            line = 1 + self._skipped
            try:
                for cells in reader:
                    if any(map(str.strip, cells)):
                        yield line, cells
                    line = reader.line_num + 1 + self._skipped
            except csv.Error as error:
                fix = 'Close each quoted cell, and write a " inside it as "".'
                raise TableError(f"The row is not valid CSV: {error}. {fix}", line) from None


Table = JsonTable | CsvTable


def read_table(file: IO[bytes], wanted: Collection[str], encoding: str | None = None) -> Table:
    """The `encoding` is for a CSV file without a byte order mark."""
    encoding = encoding and _codec(encoding)
    try:
        start = unpacked(file).read(256)
        if (kind := other_kind(start[:4])) and not (encoding or "").startswith(("utf-16", "utf-32")):
            raise TableError(f"The file is {kind}.")
        text = start.decode("utf-16" if is_wide(start) else "utf-8-sig", "replace")
        return JsonTable(file) if re.match(r'\s*(\{\s*["}]|\[\s*\{)', text) else CsvTable(file, wanted, encoding)
    except BROKEN_GZIP:
        raise TableError("The file starts as gzip but is damaged or cut off. Compress it again.") from None


def _codec(name: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise TableError(f"--encoding {name!r} is unknown. Give a name such as cp1251 or shift_jis.") from None
    return codecs.lookup(name).name


def _encoding(file: IO[bytes], given: str | None) -> str:
    """A file without a byte order mark that is not UTF-8 is taken for what Excel writes on Western Windows."""
    start = start_of(unpacked(file))
    marked = "utf-16" if is_wide(start) else "utf-8-sig" if start.startswith(codecs.BOM_UTF8) else None
    known = given if given == "utf-32" else marked or given
    if _decodes(file, known or "utf-8"):
        return known or "utf-8"
    if known in (None, "utf-8", "utf-8-sig") and _first_line(file, MULTI_BYTE):
        message = "This line is not valid UTF-8, though other text in the file is. Repair it, or give --encoding."
        raise TableError(message, _first_line(file, UNDECODED))
    if known is None and _decodes(file, "cp1252"):
        return "cp1252"
    tried = known or "UTF-8, UTF-16 or Windows-1252"
    raise TableError(f"The file is not valid {tried}. Save it as 'CSV UTF-8', or give the right --encoding.")


def _decodes(file: IO[bytes], encoding: str) -> bool:
    try:
        with decoded(unpacked(file), encoding, "strict", newline="") as text:
            while text.read(1 << 20):
                pass
    except UnicodeError:
        return False
    return True


def _first_line(file: IO[bytes], pattern: re.Pattern[str]) -> int | None:
    with decoded(unpacked(file), "utf-8", "surrogateescape", newline="") as text:
        return next((number for number, line in enumerate(text, 1) if pattern.search(line)), None)
