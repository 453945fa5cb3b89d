"""The columns that a table's answers fill."""

import json
import math
import pickle
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import IO, Any

from prefixq.batches.answers.calibration import Calibration
from prefixq.batches.questions import Question, Questionnaire
from prefixq.batches.tables.table import Column, ExtendedTable, Table, distinct_names
from prefixq.protocol.answer import Answer, answer_of
from prefixq.protocol.objects import Json

DEFAULT_ANSWER_COLUMN = "answer"
CUT_OFF = "The answer was cut off before its JSON ended. Raise max_tokens with --body, or bound the schema's texts."

RowResults = Iterable[list[Json | None]]
"""For each row: the output line of each question, or None if it has none yet."""


class _QuestionColumns:
    def __init__(self, questionnaire: Questionnaire, question: Question) -> None:
        self.question = question
        self._prefix = "" if question.name is None else f"{question.name}_"
        self._weighs = questionnaire.weighs(question)
        self._choice_texts = list(question.choice_by_text)
        self._place_of_text = {text.strip(): place for place, text in enumerate(self._choice_texts)}
        self._place_of_text |= {text: place for place, text in enumerate(self._choice_texts)}
        self._calibration = Calibration(len(self._choice_texts)) if questionnaire.calibrate and self._weighs else None
        self._has_whole_answer = not question.properties or questionnaire.answer_column is not None
        self.columns = self._columns(question.name or questionnaire.answer_column or DEFAULT_ANSWER_COLUMN)

    def note(self, answer: Answer) -> None:
        """Must see every row's answer before `cells` is asked for any."""
        if self._calibration and answer.logprobs:
            self._calibration.add(answer.logprobs)

    def cells(self, answer: Answer) -> tuple[list[Any], str | None]:
        """Returns a cell for each of its columns, and the answer's error."""
        if answer.value is None:
            return [None] * len(self.columns), answer.error
        if self.question.schema is not None:
            return self._cells_of_json(answer)
        if self.question.choices is not None and isinstance(answer.value, str):
            return self._cells_of_choice(answer), None
        return [answer.value] + [None] * (len(self.columns) - 1), None

    def _columns(self, name: str) -> list[Column]:
        columns = [Column(name)] if self._has_whole_answer else []
        columns += [Column(self._prefix + key, kind) for key, kind in self.question.properties.items()]
        if self._weighs:
            columns.append(Column(f"{self._prefix}confidence", float))
            columns += [Column(f"{self._prefix}p_{text}", float) for text in self._choice_texts]
        return columns

    def _cells_of_json(self, answer: Answer) -> tuple[list[Any], str | None]:
        properties = self.question.properties
        whole = [answer.value] if properties and self._has_whole_answer else []
        try:
            value = json.loads(answer.value)
        except (TypeError, ValueError):
            value = None
            is_complete = False
        else:  # The beginning of a number is a number too.
            is_complete = answer.finish_reason != "length" or not isinstance(value, int | float)
        if not is_complete:
            return whole + [None] * max(1, len(properties)), CUT_OFF
        if not properties:
            return [value], None
        fields = value if isinstance(value, dict) else {}
        return whole + [fields.get(key) for key in properties], None

    def _cells_of_choice(self, answer: Answer) -> list[Any]:
        place = self._place_of_text.get(answer.value, self._place_of_text.get(answer.value.strip()))
        probabilities = [math.exp(logprob) for logprob in answer.logprobs or ()]
        if self._calibration and answer.logprobs:
            probabilities = self._calibration.probabilities(answer.logprobs)
            place = probabilities.index(max(probabilities))
        value = answer.value if place is None else self.question.choice_by_text[self._choice_texts[place]]
        if not self._weighs:
            return [value]
        if not probabilities:
            return [value, None] + [None] * len(self._choice_texts)
        return [value, None if place is None else probabilities[place], *probabilities]


class AnswerColumns:
    """Each question's own columns, and then `finish_reason` and `error` for them all."""

    def __init__(self, questionnaire: Questionnaire) -> None:
        self._truncates = questionnaire.truncate
        self._questions = [_QuestionColumns(questionnaire, question) for question in questionnaire.questions]
        self.columns = [column for question in self._questions for column in question.columns]
        if self._truncates:
            self.columns.append(Column("truncated", bool))
        self.columns += [Column("finish_reason", str), Column("error", str)]

    def note(self, answers: list[Answer]) -> None:
        for question, answer in zip(self._questions, answers, strict=True):
            question.note(answer)

    def cells(self, answers: list[Answer]) -> list[Any]:
        cells = []
        errors = {}
        for columns, answer in zip(self._questions, answers, strict=True):
            own_cells, errors[columns.question.name] = columns.cells(answer)
            cells += own_cells
        if self._truncates:
            cells.append(any(answer.truncated for answer in answers))
        reasons = dict.fromkeys(reason for answer in answers for reason in (answer.finish_reason or "").split())
        return [*cells, " ".join(reasons) or None, _joined(errors)]


@contextmanager
def answered_table(
    table: Table, questionnaire: Questionnaire, results: RowResults, *, finished_only: bool = False
) -> Iterator[ExtendedTable]:
    """Yields the table with its answers beside it, which wait in a temporary file. No column of its own is replaced."""
    columns = AnswerColumns(questionnaire)
    with tempfile.TemporaryFile() as spool:
        count = 0
        for row in results:
            answers = [Answer() if result is None else answer_of(result) for result in row]
            columns.note(answers)
            pickle.dump(None if finished_only and None in row else answers, spool)
            count += 1
        names = distinct_names((column.name for column in columns.columns), taken=table.columns)
        added = [Column(name, column.kind) for name, column in zip(names, columns.columns, strict=True)]
        yield ExtendedTable(table, added, lambda: _spooled_cells(spool, count, columns))


def _spooled_cells(spool: IO[bytes], count: int, columns: AnswerColumns) -> Iterator[list[Any] | None]:
    spool.seek(0)
    for _ in range(count):
        answers = pickle.load(spool)
        yield None if answers is None else columns.cells(answers)


def _joined(errors: dict[str | None, str | None]) -> str | None:
    """Takes each question's by its name. One that all have stands once, and others follow their questions' names."""
    if len(set(errors.values())) == 1:
        return next(iter(errors.values()))
    return " ".join(f"{name}: {error}" for name, error in errors.items() if error)
