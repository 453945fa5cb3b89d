"""A request for each question about each row of a table."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

from prefixq.batches.changes import RequestChanges
from prefixq.batches.errors import OptionError, TableError
from prefixq.batches.questions import Question, Questionnaire
from prefixq.batches.tables.cells import cell_text, is_empty
from prefixq.batches.tables.table import ABSENT, Row, Table
from prefixq.batches.templates import Parts, column_index, listed, names_in, parse_template
from prefixq.protocol.batch_file import MAX_CUSTOM_ID, MAX_LINES, Line
from prefixq.protocol.endpoints.chat import Chat
from prefixq.protocol.endpoints.completions import Completions
from prefixq.protocol.endpoints.registry import ENDPOINTS
from prefixq.protocol.errors import RequestError, quoted
from prefixq.protocol.json_text import MAX_REQUEST_BYTES, to_json
from prefixq.protocol.objects import Json

BEFORE_QUESTION = "\n\n"
RAW_SCHEMA_TOKENS = 256
"""The default of a raw completion, 16 tokens, would cut off nearly all JSON."""
SURELY_FITTING = 100_000
"""The request of a row with fewer characters is not measured."""
ENVELOPE_BYTES = 1 << 13


class AskedRow(NamedTuple):
    line: int
    requests: list[Line]
    """One for each question."""
    problem: RequestError | None
    """Why they are not run, if they are not."""


def wanted_columns(questionnaire: Questionnaire) -> list[str]:
    """Returns the names that it may mean as columns."""
    templates = [questionnaire.prompt, questionnaire.system or "", *(each.text for each in questionnaire.questions)]
    names = [name for template in templates for name in names_in(template)]
    return [*names, questionnaire.id_column] if questionnaire.id_column else names


def rows_with_ids(table: Table, id_column: str | None, used: Collection[int] = ()) -> Iterator[tuple[str, Row]]:
    """Yields each row with its id: its cell in `id_column`, or else its number from 1. `used` is for `Table.rows`.

    Raises TableError for an id that is empty, too long or repeated.
    """
    if not id_column:
        yield from ((str(number), row) for number, row in enumerate(table.rows(used), 1))
        return
    index = column_index(table.columns, id_column, "--id-column")
    line_of_id: dict[str, int] = {}
    for row in table.rows({*used, index}):
        row_id = cell_text(_cell(table, row, index))
        if not 0 < len(row_id) <= MAX_CUSTOM_ID:
            raise TableError(f"The id must have 1 to {MAX_CUSTOM_ID} characters. Choose another --id-column.", row.line)
        if row_id in line_of_id:
            message = f"The id {quoted(row_id)} is also on {table.unit} {line_of_id[row_id]}."
            raise TableError(f"{message} Choose another --id-column.", row.line)
        line_of_id[row_id] = row.line
        yield row_id, row


class RowRequests:
    """They are greedy unless the changes say otherwise, since a label should not be left to chance."""

    def __init__(
        self, table: Table, questionnaire: Questionnaire, changes: RequestChanges, limit: int | None = None
    ) -> None:
        """Raises TableError if a template names what is no column, or if a question's templates name none."""
        self.table = table
        self.questionnaire = questionnaire
        self.limit = limit
        self._body = changes.body
        self._askers = [_Asker(table, questionnaire, question, changes) for question in questionnaire.questions]
        self._used = {index for asker in self._askers for index in asker.columns}

    def check_options(self) -> None:
        """Raises OptionError. All rows get the same options, so a wrong one is refused once and fails no row."""
        for name in ("messages", "prompt"):
            if name in self._body:
                raise OptionError(f"{name!r} in --body would replace every row's text; use --prompt and --system")
        for asker in self._askers:
            line = asker.request(0, "1", dict.fromkeys(self._used, "text"))
            try:
                request = ENDPOINTS[line.url].parse(line.body)
            except RequestError as error:
                raise OptionError(f"--body, --choices or --schema is wrong. {error}") from None
            if request.n > 1 and (self.questionnaire.probabilities or asker.question.schema is not None):
                raise OptionError("--probabilities, --calibrate and --schema take one answer; remove 'n' from --body")

    def __iter__(self) -> Iterator[AskedRow]:
        """Raises TableError for a row that lacks a cell or an id, and for more requests than a batch holds."""
        most_rows = MAX_LINES // len(self._askers)
        rows = islice(rows_with_ids(self.table, self.questionnaire.id_column, self._used), self.limit)
        for number, (row_id, row) in enumerate(rows, 1):
            if number > most_rows:
                raise TableError(
                    f"A batch holds {MAX_LINES:,} requests: {most_rows:,} rows. Split the table.", row.line
                )
            texts = {index: cell_text(_cell(self.table, row, index)) for index in self._used}
            requests = [asker.request(row.line, row_id, texts) for asker in self._askers]
            if any(len(request.custom_id) > MAX_CUSTOM_ID for request in requests):
                message = f"The id and a question's name may have {MAX_CUSTOM_ID} characters together."
                raise TableError(f"{message} Choose another --id-column.", row.line)
            yield AskedRow(row.line, requests, self._problem(row, texts, requests))

    def _problem(self, row: Row, texts: dict[int, str], requests: list[Line]) -> RequestError | None:
        if row.problem:
            return RequestError(row.problem, code="unreadable_file")
        if all(map(is_empty, texts.values())):
            columns = listed([self.table.columns[index] for index in sorted(texts)])
            return RequestError(f"The row was not run, since it is empty in {columns}.", code="empty_row")
        may_be_too_long = sum(map(len, texts.values())) > SURELY_FITTING
        if may_be_too_long and max(len(to_json(each.body)) for each in requests) > MAX_REQUEST_BYTES - ENVELOPE_BYTES:
            message = f"The row's request is over {MAX_REQUEST_BYTES >> 20} MiB. Shorten its text."
            return RequestError(message, code="context_length_exceeded")
        return None


class _Asker:
    """Makes the requests of one question."""

    def __init__(self, table: Table, questionnaire: Questionnaire, question: Question, changes: RequestChanges) -> None:
        self.question = question
        self._raw = questionnaire.raw
        self._truncate = questionnaire.truncate
        user = parse_template(questionnaire.prompt, table.columns, "--prompt")
        if question.name is not None:
            user += [BEFORE_QUESTION, *parse_template(question.text, table.columns, f"The question {question.name!r}")]
        self._templates: dict[str, Parts] = {"user": user}
        if questionnaire.system is not None:
            self._templates = {"system": parse_template(questionnaire.system, table.columns, "--system"), "user": user}
        self.columns = {part for parts in self._templates.values() for part in parts if isinstance(part, int)}
        if not self.columns:
            message = "--prompt names no column, so every row would get the same."
            raise TableError(f"{message} Use one of: {listed(table.columns)}.")

        choices = None if question.choices is None else list(question.choice_by_text)
        defaults: Json = {"parse_special": False} if self._raw else {}
        if self._raw and choices:
            choices = self._as_next_words(choices, user)
            defaults["max_tokens"] = max(len(choice.encode(errors="replace")) for choice in choices) + 1
        body = defaults | dict(changes.body)
        if question.schema is not None:
            body["structured_outputs"] = {"json": question.schema}
            if self._raw:
                body.setdefault("max_tokens", RAW_SCHEMA_TOKENS)
        if questionnaire.weighs(question):
            body["logprobs"] = body.get("logprobs") or True
        self._changes = replace(changes, body=body, choices=choices)

    def request(self, line: int, row_id: str, texts: dict[int, str]) -> Line:
        """Takes the text of each of its `columns`."""
        messages: list[Json] = []
        spans: list[Json] = []
        for role, parts in self._templates.items():
            pieces = [texts[part] if isinstance(part, int) else part for part in parts]
            if self._truncate:
                spans += _spans_of_cells(len(messages), parts, pieces)
            messages.append({"role": role, "content": "".join(pieces)})
        body: Json = {"prompt": messages[0]["content"]} if self._raw else {"messages": messages}
        body["temperature"] = 0
        if spans:
            body["truncate"] = spans
        url = Completions.url if self._raw else Chat.url
        plain = Line(number=line, custom_id=self.question.custom_id(row_id), url=url, body=body)
        return replace(plain, body=self._changes.applied_to(plain))

    @staticmethod
    def _as_next_words(choices: list[str], prompt: Parts) -> list[str]:
        """A token holds the space before its word. So the prompt loses its last spaces, and each choice gets one."""
        ending = str(prompt[-1]).rstrip(" ")
        prompt[-1] = ending
        return choices if ending.endswith("\n") else [f" {choice}" for choice in choices]


def _spans_of_cells(message: int, parts: Parts, pieces: list[str]) -> Iterator[Json]:
    start = 0
    for part, piece in zip(parts, pieces, strict=True):
        if isinstance(part, int):
            yield {"message": message, "start": start, "end": start + len(piece)}
        start += len(piece)


def _cell(table: Table, row: Row, index: int) -> Any:
    if row.cells[index] is ABSENT:
        message = f"The row has no {quoted(table.columns[index])}. Give every row a value, if only an empty one."
        raise TableError(message, row.line)
    return row.cells[index]
