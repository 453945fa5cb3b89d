"""From the file that a user names to a valid batch file."""

import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import IO, NoReturn

import typer

from prefixq.cli.failure import fail
from prefixq.cli.table_options import Changes, TableOptions, text_of
from prefixq.protocol.batch_file import Line, Problem, Survey, read_lines
from prefixq.protocol.errors import RequestError
from prefixq.protocol.json_text import to_json
from prefixq.protocol.requests import parse_request
from prefixq.tables.prompts import Template, requests
from prefixq.tables.reading import Table, TableError, read_table

PROBLEMS_SHOWN = 10


@dataclass(frozen=True)
class BatchInput:
    path: Path
    file: IO[bytes]
    survey: Survey
    table: Table | None


@contextmanager
def batch_input(path: Path, options: TableOptions, model: str | None = None) -> Iterator[BatchInput]:
    """A malformed file is refused before any model is fetched. With `model`, every line is made to name it."""
    fields = options.fields() | ({"model": model} if model else {})
    with rewindable(path, snapshot=options.prompt is not None) as file, tempfile.TemporaryFile() as made:
        table, lines = _table(path, file, options) if options.prompt is not None else (None, None)
        if table is None:
            if options.system or options.id_column or options.answer_column or options.encoding:
                fail("--system, --id-column, --answer-column and --encoding are for tables, and need --prompt")
            survey = _survey(path, file)
        if lines or fields or options.limit or options.no_thinking:
            lines = lines or (line for line in read_lines(file, None) if isinstance(line, Line))
            with reporting_table_errors(path):
                write_lines(made, islice(lines, options.limit), options, fields, check_first=table is not None)
            if not made.tell():
                fail(f"{path} has no rows; it needs a header line, and a line for each row")
            file, survey = made, _survey(path, made)
        file.seek(0)
        with reporting_table_errors(path):
            yield BatchInput(path, file, survey, table)


@contextmanager
def rewindable(path: Path, *, snapshot: bool) -> Iterator[IO[bytes]]:
    """Even if it is a pipe. A table needs a `snapshot`: it is read again at the end, and may be edited meanwhile."""
    with tempfile.TemporaryFile() as copy:
        with path.open("rb") as file:
            if file.seekable() and not snapshot:
                yield file
                return
            shutil.copyfileobj(file, copy)
        yield copy


@contextmanager
def reporting_table_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except TableError as error:
        fail(_located(path, error.line, str(error)))


def write_lines(
    file: IO[bytes], lines: Iterable[Line], changes: Changes, fields: dict[str, object], *, check_first: bool = False
) -> None:
    """A table's rows all have the same options, so one that is wrong is refused here and not in every row."""
    for line in (replace(line, body=changes.applied(line.body, fields)) for line in lines):
        try:
            if check_first and not file.tell():
                parse_request(line.url, line.body)
        except RequestError as error:
            fail(f"--body or --choices is wrong. {error}")
        entry = {"custom_id": line.custom_id, "method": "POST", "url": line.url, "body": line.body}
        file.write(f"{to_json(entry)}\n".encode())


def _table(path: Path, file: IO[bytes], options: TableOptions) -> tuple[Table, Iterator[Line]]:
    prompt = Template(text_of(options.prompt or "", "--prompt"))
    system = Template(text_of(options.system, "--system")) if options.system else None
    with reporting_table_errors(path):
        table = read_table(
            file, [*prompt.names, *(system.names if system else ()), options.id_column or ""], options.encoding
        )
    if table.dialect.encoding == "cp1252" and not options.encoding:
        typer.echo(f"{path} is not UTF-8, and is read as Windows-1252; --encoding names another.", err=True)
    return table, requests(table, prompt, system, options.id_column)


def _survey(path: Path, file: IO[bytes]) -> Survey:
    survey = Survey(file, endpoint=None)
    if survey.problems:
        _refuse(path, survey.problems, like_a_table=not survey.total)
    return survey


def _refuse(path: Path, problems: list[Problem], *, like_a_table: bool) -> NoReturn:
    for problem in problems[:PROBLEMS_SHOWN]:
        typer.echo(_located(path, problem.line, problem.message), err=True)
    more = f" (only the first {PROBLEMS_SHOWN} problems are shown)" if len(problems) > PROBLEMS_SHOWN else ""
    hint = ". If it is a table, give --prompt 'text with {column}'" if like_a_table and problems[0].line else ""
    fail(f"{path} is not a valid batch file{more}; nothing was run{hint}")


def _located(path: Path, line: int | None, message: str) -> str:
    return f"{path}{f', line {line}' if line else ''}: {message}"
