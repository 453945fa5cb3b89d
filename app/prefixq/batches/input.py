"""From the file that a user names, or the rows that a program gives, to a valid batch file."""

import hashlib
import shutil
import sys
import tempfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import IO

from prefixq.batches.changes import RequestChanges
from prefixq.batches.errors import BatchError, InvalidFileError, OptionError, TableError, naming_table
from prefixq.batches.options import InputOptions
from prefixq.batches.progress import OnNotice, ignore
from prefixq.batches.row_requests import AskedRow, RowRequests, wanted_columns
from prefixq.batches.tables.csv_encoding import codec_name
from prefixq.batches.tables.csv_reading import CsvTable
from prefixq.batches.tables.destination import STANDARD_STREAM
from prefixq.batches.tables.reading import ReadOptions, read_table
from prefixq.batches.tables.table import Table
from prefixq.batches.tables.text_files import FolderTable
from prefixq.protocol.batch_file import Line, Survey, valid_lines
from prefixq.protocol.endpoints.registry import ENDPOINTS
from prefixq.protocol.file_text import WESTERN
from prefixq.protocol.json_text import Unparsed, to_json
from prefixq.store.folder import read_parts

ROWS_PER_CHOICE = 5
"""With fewer rows for each choice, calibration gets a warning."""


@dataclass(frozen=True, kw_only=True)
class BatchInput:
    """A valid batch file and what it was made from. It can be used until the block that made it ends."""

    name: str
    file: IO[bytes]
    """It is empty if no row of a table can run."""
    endpoint: str | None
    """The url of the first line."""
    rows: RowRequests | None = None
    """None for a user's own batch file."""
    rows_not_run: int = 0


@contextmanager
def open_input(path: Path, options: InputOptions | None = None, on_notice: OnNotice = ignore) -> Iterator[BatchInput]:
    """Checks the whole of a batch file or table, and yields it as a batch file at its start.

    The path may be a pipe, or `-` for standard input. Raises a BatchError for what is wrong with the file or the
    options, and OSError.
    """
    options = options or InputOptions()
    if options.questionnaire is None:
        with _open_batch_file(path, options) as source:
            if options.changes.choices and source.endpoint and not ENDPOINTS[source.endpoint].writes_text:
                on_notice(f"--choices changes nothing in the lines for {source.endpoint}.")
            yield source
        return
    with (
        open_table(path, wanted_columns(options.questionnaire), options.reading, on_notice) as table,
        table_as_batch(path.name, table, options, on_notice) as source,
    ):
        if source.endpoint is None and source.rows_not_run:
            raise TableError("No row can run. Check the columns that --prompt names.")
        if source.endpoint is None:
            raise BatchError(f"{path} has no rows; it needs a header line, and a line for each row")
        yield source


@contextmanager
def open_table(
    path: Path, wanted: Collection[str], options: ReadOptions, on_notice: OnNotice = ignore
) -> Iterator[Table]:
    """Yields a table that later edits of the file do not change. A TableError of the block gets the table's path."""
    name = "standard input" if path == STANDARD_STREAM else path
    with tempfile.TemporaryFile() as copy:
        with naming_table(name):
            table = _copied_table(path, copy, wanted, options)
        if isinstance(table, CsvTable) and table.dialect.encoding == WESTERN and not options.encoding:
            on_notice(f"{name} is not UTF-8, and is read as Windows-1252; --encoding names another.")
        if table.notice:
            on_notice(f"{name}: {table.notice}")
        with naming_table(name, table.unit):
            yield table


@contextmanager
def table_as_batch(name: str, table: Table, options: InputOptions, on_notice: OnNotice) -> Iterator[BatchInput]:
    """Checks all rows, and yields their requests as a batch file at its start. Raises a BatchError."""
    assert options.questionnaire is not None
    rows = RowRequests(table, options.questionnaire, options.changes, options.limit)
    rows.check_options()
    endpoint = None
    rows_run = 0
    rows_not_run = 0
    first_not_run: AskedRow | None = None
    with tempfile.TemporaryFile() as file:
        for row in rows:
            if row.problem:
                rows_not_run += 1
                first_not_run = first_not_run or row
            else:
                rows_run += 1
                endpoint = row.requests[0].url
                write_lines(file, row.requests)
        if first_not_run:
            others = f" In all, {rows_not_run:,} rows are not run." if rows_not_run > 1 else ""
            on_notice(f"{table.unit.title()} {first_not_run.line}: {first_not_run.problem}{others}")
        if options.questionnaire.calibrate and rows_run:
            _check_calibration(rows, rows_run, on_notice)
        file.seek(0)
        yield BatchInput(name=name, file=file, endpoint=endpoint, rows=rows, rows_not_run=rows_not_run)


def write_lines(file: IO[bytes], lines: Iterable[Line], changes: RequestChanges | None = None) -> None:
    """Writes the lines as a batch file, with the changes made to each."""
    for line in lines:
        body = changes.applied_to(line) if changes else line.body
        text = body.text if isinstance(body, Unparsed) else to_json(body).encode()
        start = f'{{"custom_id":{to_json(line.custom_id)},"method":"POST","url":{to_json(line.url)},"body":'
        file.writelines([start.encode(), text, b"}\n"])


def content_id(file: IO[bytes], context: object) -> str:
    """Returns 32 hex digits that are the same only for the same bytes and the same `ascii(context)`."""
    digest = hashlib.sha256(ascii(context).encode())
    file.seek(0)
    for part in read_parts(file):
        digest.update(part)
    return digest.hexdigest()[:32]


def _copied_table(path: Path, copy: IO[bytes], wanted: Collection[str], options: ReadOptions) -> Table:
    if not path.is_dir():
        with _open_bytes(path) as file:
            shutil.copyfileobj(file, copy)
        return read_table(copy, wanted, options)
    if options.sheet is not None or options.header_row is not None:
        raise OptionError("--sheet and --header-row are not for a folder of text files")
    return FolderTable(path, options.encoding and codec_name(options.encoding), copy)


def _check_calibration(rows: RowRequests, count: int, on_notice: OnNotice) -> None:
    choices = max(len(question.choice_by_text) for question in rows.questionnaire.questions)
    if count == 1:
        raise OptionError("--calibrate compares rows, and there is only one; give --probabilities")
    if count < ROWS_PER_CHOICE * choices:
        on_notice(f"--calibrate assumes that every choice occurs, and {count} rows are few for {choices} choices.")


@contextmanager
def _open_batch_file(path: Path, options: InputOptions) -> Iterator[BatchInput]:
    if path.is_dir():
        raise OptionError(f"{path} is a folder; to ask about its files, give --prompt 'text with {{text}}'")
    with ExitStack() as stack:
        file = stack.enter_context(_open_bytes(path))
        if path == STANDARD_STREAM or not file.seekable():
            pipe, file = file, stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(pipe, file)
        endpoint = _checked_endpoint(path, file)
        if options.changes or options.limit:
            lines = islice(valid_lines(file), options.limit)
            file = stack.enter_context(tempfile.TemporaryFile())
            write_lines(file, lines, options.changes)
            _checked_endpoint(path, file)
        file.seek(0)
        yield BatchInput(name=path.name, file=file, endpoint=endpoint)


def _checked_endpoint(path: Path, file: IO[bytes]) -> str | None:
    survey = Survey(file, endpoint=None)
    if survey.problems:
        is_text = survey.problems[0].line is not None
        raise InvalidFileError(path, survey.problems, may_be_table=is_text and not survey.total)
    return survey.endpoint


@contextmanager
def _open_bytes(path: Path) -> Iterator[IO[bytes]]:
    if path == STANDARD_STREAM:
        yield sys.stdin.buffer
    else:
        with path.open("rb") as file:
            yield file
