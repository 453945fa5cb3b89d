"""The options of a batch file or a table, as the commands and `prefixq.run` take them."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypedDict

from prefixq.batches import option_values
from prefixq.batches.changes import RequestChanges
from prefixq.batches.errors import OptionError
from prefixq.batches.option_values import text_or_file
from prefixq.batches.questions import Question, Questionnaire
from prefixq.batches.tables.cells import cell_text
from prefixq.batches.tables.reading import ReadOptions

JsonFile = str | os.PathLike[str]
"""JSON text, or the path of a file that holds it."""


class Asking(TypedDict, total=False):
    """Each is the command's option of that name, and docs/tables.md explains them."""

    prompt: str | None
    system: str | None
    choices: str | Iterable[str | int | float | bool] | None
    schema: Mapping[str, Any] | type | JsonFile | None
    ask: Mapping[str, str] | Iterable[str] | None
    questions: Mapping[str, Any] | Iterable[Mapping[str, Any]] | JsonFile | None
    probabilities: bool
    calibrate: bool
    raw: bool
    truncate: bool
    no_thinking: bool
    body: Mapping[str, Any] | str | None
    fresh: bool
    reuse_answers: bool
    limit: int | None
    id_column: str | None
    answer_column: str | None
    encoding: str | None
    sheet: str | int | None
    header_row: int | None


TEXT_OPTIONS = ("prompt", "system", "id_column", "answer_column", "encoding")
FOR_BATCH_FILES = {"choices", "no_thinking", "body", "fresh", "reuse_answers", "limit"}


@dataclass(frozen=True, kw_only=True)
class InputOptions:
    """How an input is read. With a `questionnaire` it is a table, and otherwise a batch file."""

    questionnaire: Questionnaire | None = None
    reading: ReadOptions = field(default_factory=ReadOptions)
    limit: int | None = None
    """Takes only the first so many rows or lines."""
    changes: RequestChanges = field(default_factory=RequestChanges)


def input_options(given: Asking, model: str | None = None) -> InputOptions:
    """Parses the options, and reads those that name a file. Raises OptionError.

    With a `model`, every request is made to name it.
    """
    if given.get("fresh") and given.get("reuse_answers"):
        raise OptionError("give --fresh or --reuse-answers, not both")
    for name, number in (("--limit", given.get("limit")), ("--header-row", given.get("header_row"))):
        if number is not None and (not isinstance(number, int) or number < 1):
            raise OptionError(f"{name} must be a whole number of at least 1")
    for name in TEXT_OPTIONS:
        if not isinstance(given.get(name), str | None):
            raise OptionError(f"--{name.replace('_', '-')} must be a string")
    changes = request_changes(given, model)
    if (prompt := given.get("prompt")) is None:
        for name, value in given.items():
            if name not in FOR_BATCH_FILES and value not in (None, False, [], ()):
                raise OptionError(f"--{name.replace('_', '-')} is for tables, which need --prompt")
        return InputOptions(limit=given.get("limit"), changes=changes)
    return InputOptions(
        questionnaire=_questionnaire(prompt, given),
        reading=read_options(given),
        limit=given.get("limit"),
        changes=replace(changes, choices=None, reuse_answers=not given.get("fresh")),
    )


def request_changes(given: Asking, model: str | None = None) -> RequestChanges:
    body, choices = given.get("body"), given.get("choices")
    return RequestChanges(
        body=option_values.parse_body(body) if body else {},
        choices=None if choices is None else [cell_text(choice) for choice in option_values.parse_choices(choices)],
        no_thinking=given.get("no_thinking", False),
        reuse_answers=given.get("reuse_answers", False),
        model=model,
    )


def read_options(given: Asking) -> ReadOptions:
    sheet = given.get("sheet")
    return ReadOptions(
        encoding=given.get("encoding"), sheet=None if sheet is None else str(sheet), header_row=given.get("header_row")
    )


def _questionnaire(prompt: str, given: Asking) -> Questionnaire:
    system = given.get("system")
    questionnaire = Questionnaire(
        prompt=text_or_file(prompt, "--prompt"),
        system=text_or_file(system, "--system") if system else None,
        questions=tuple(_questions(given)),
        raw=bool(given.get("raw")),
        truncate=bool(given.get("truncate")),
        probabilities=bool(given.get("probabilities") or given.get("calibrate")),
        calibrate=bool(given.get("calibrate")),
        id_column=given.get("id_column"),
        answer_column=given.get("answer_column"),
    )
    questionnaire.check()
    return questionnaire


def _questions(given: Asking) -> Iterable[Question]:
    """`choices` and `schema` hold for each question that has neither of its own."""
    questions = option_values.parse_asked(given.get("ask") or ())
    if given.get("questions") is not None:
        questions += option_values.parse_questions(given["questions"])
    choices = None if given.get("choices") is None else option_values.parse_choices(given["choices"])
    schema = None if given.get("schema") is None else option_values.parse_schema(given["schema"])
    for question in questions or [Question()]:
        has_own_format = question.choices is not None or question.schema is not None
        yield question if has_own_format else replace(question, choices=choices, schema=schema)
