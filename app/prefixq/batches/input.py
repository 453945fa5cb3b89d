"""From the file that a user names to a valid batch file."""

import hashlib
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import IO

from prefixq.batches.errors import BatchError, InvalidFileError, OptionError, naming_table
from prefixq.batches.options import InputOptions, RequestChanges
from prefixq.batches.progress import OnNotice, ignore
from prefixq.batches.tables.prompts import Template, row_requests
from prefixq.batches.tables.reading import Table, read_table
from prefixq.protocol.batch_file import Line, Survey, valid_lines
from prefixq.protocol.endpoints.registry import ENDPOINTS
from prefixq.protocol.errors import RequestError
from prefixq.protocol.file_text import WESTERN
from prefixq.protocol.json_text import Unparsed, to_json
from prefixq.store.folder import read_parts


@dataclass(frozen=True, kw_only=True)
class BatchInput:
    """A valid batch file and what it was made from. It can be used until the block of `open_input` ends."""

    path: Path
    options: InputOptions
    file: IO[bytes]
    endpoint: str | None
    """The url of the first line."""
    table: Table | None
    """None if `path` is a batch file."""


@contextmanager
def open_input(path: Path, options: InputOptions | None = None, on_notice: OnNotice = ignore) -> Iterator[BatchInput]:
    """Checks the whole of a batch file or table, which may be a pipe, and yields it as a batch file at its start.

    Raises a BatchError for what is wrong with the file or the options, and OSError.
    """
    options = options or InputOptions()
    if options.prompt is None:
        opening = _open_batch_file(path, options)
    else:
        opening = _open_table_as_batch(path, options.prompt, options, on_notice)
    with opening as source:
        source.file.seek(0)
        yield source


@contextmanager
def open_table(path: Path, wanted_columns: Iterable[str | None], encoding: str | None = None) -> Iterator[Table]:
    """Yields a table that later edits of the file do not change. A TableError of the block gets the table's path."""
    with path.open("rb") as file, _temporary_copy(file) as copy, naming_table(path):
        yield read_table(copy, [column for column in wanted_columns if column], encoding)


def write_lines(file: IO[bytes], lines: Iterable[Line], changes: RequestChanges) -> None:
    """Writes the lines as a batch file, with the changes made to each."""
    for line in lines:
        body = line.body.text if isinstance(line.body, Unparsed) else to_json(changes.applied_to(line)).encode()
        start = f'{{"custom_id":{to_json(line.custom_id)},"method":"POST","url":{to_json(line.url)},"body":'
        file.writelines([start.encode(), body, b"}\n"])


def content_id(file: IO[bytes], context: object) -> str:
    """Returns 32 hex digits that are the same only for the same bytes and the same `ascii(context)`."""
    digest = hashlib.sha256(ascii(context).encode())
    file.seek(0)
    for part in read_parts(file):
        digest.update(part)
    return digest.hexdigest()[:32]


@contextmanager
def _open_batch_file(path: Path, options: InputOptions) -> Iterator[BatchInput]:
    with _open_seekable(path) as file, tempfile.TemporaryFile() as changed:
        if options.system is not None or options.id_column or options.answer_column or options.encoding:
            raise OptionError("--system, --id-column, --answer-column and --encoding are for tables, and need --prompt")
        source = _checked(path, options, file, table=None)
        if options.changes or options.limit:
            write_lines(changed, islice(valid_lines(file), options.limit), options.changes)
            source = _checked(path, options, changed, table=None)
        yield source


@contextmanager
def _open_table_as_batch(path: Path, prompt: str, options: InputOptions, on_notice: OnNotice) -> Iterator[BatchInput]:
    user = Template(prompt)
    system = None if options.system is None else Template(options.system)
    wanted_columns = [*user.names, *(system.names if system else ()), options.id_column]
    with open_table(path, wanted_columns, options.encoding) as table, tempfile.TemporaryFile() as file:
        if table.dialect.encoding == WESTERN and not options.encoding:
            on_notice(f"{path} is not UTF-8, and is read as Windows-1252; --encoding names another.")
        lines = islice(row_requests(table, user, system, options.id_column), options.limit)
        first = next(lines, None)
        if first is None:
            raise BatchError(f"{path} has no rows; it needs a header line, and a line for each row")
        _check_changes(first, options.changes)
        write_lines(file, chain([first], lines), options.changes)
        yield _checked(path, options, file, table=table)


def _check_changes(line: Line, changes: RequestChanges) -> None:
    """All rows get the same options, so a wrong one is refused once and does not fail every row."""
    try:
        ENDPOINTS[line.url].parse(changes.applied_to(line))
    except RequestError as error:
        raise OptionError(f"--body or --choices is wrong. {error}") from None


def _checked(path: Path, options: InputOptions, file: IO[bytes], *, table: Table | None) -> BatchInput:
    survey = Survey(file, endpoint=None)
    if survey.problems:
        is_text = survey.problems[0].line is not None
        raise InvalidFileError(path, survey.problems, may_be_table=is_text and not survey.total)
    return BatchInput(path=path, options=options, file=file, endpoint=survey.endpoint, table=table)


@contextmanager
def _open_seekable(path: Path) -> Iterator[IO[bytes]]:
    with path.open("rb") as file:
        if file.seekable():
            yield file
        else:
            with _temporary_copy(file) as copy:
                yield copy


@contextmanager
def _temporary_copy(file: IO[bytes]) -> Iterator[IO[bytes]]:
    with tempfile.TemporaryFile() as copy:
        shutil.copyfileobj(file, copy)
        yield copy
