"""Lays the results of a batch on a server beside a table that the user names again, and may have changed."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO

from prefixq.batches.answers import submitted
from prefixq.batches.answers.columns import DEFAULT_ANSWER_COLUMN
from prefixq.batches.changes import RequestChanges
from prefixq.batches.errors import RunError
from prefixq.batches.input import open_table
from prefixq.batches.output import Layout
from prefixq.batches.progress import OnNotice
from prefixq.batches.questions import Questionnaire
from prefixq.batches.row_requests import RowRequests, wanted_columns
from prefixq.batches.tables.reading import ReadOptions
from prefixq.client import Client, ClientError
from prefixq.protocol.objects import Json


@contextmanager
def open_layout(
    client: Client,
    batch: Json,
    path: Path,
    reading: ReadOptions,
    id_column: str | None,
    answer_column: str | None,
    on_notice: OnNotice,
) -> Iterator[Layout]:
    """Yields a layout in which no row gets another's answer. Raises a BatchError if that cannot be made sure of.

    `id_column` counts only for a batch that does not say what was asked, such as one of a user's own file.
    """
    with tempfile.TemporaryFile() as batch_file:
        is_kept = _download_input(client, batch, batch_file)
        asked = submitted.questionnaire_of(batch_file)
        if asked is None and not id_column and not is_kept:
            raise RunError(f"the input file of {batch['id']} is gone, so rows cannot be matched without --id-column")
        questionnaire = asked or Questionnaire(id_column=id_column)
        questionnaire = replace(questionnaire, answer_column=answer_column or questionnaire.answer_column)
        questionnaire.check()
        if not questionnaire.asks_for_columns:
            questionnaire = replace(questionnaire, answer_column=DEFAULT_ANSWER_COLUMN)

        with open_table(path, wanted_columns(questionnaire), reading, on_notice) as table:
            if asked:
                rows = RowRequests(table, questionnaire, RequestChanges())
                join = partial(submitted.by_prompts, rows, batch_file, on_notice)
            else:
                if not id_column:
                    submitted.check_row_numbers(table, batch_file)
                join = partial(submitted.by_ids, table, id_column)
            yield Layout(table=table, questionnaire=questionnaire, join=join)


def _download_input(client: Client, batch: Json, target: IO[bytes]) -> bool:
    """Returns whether the server still has it."""
    try:
        client.download(batch["input_file_id"], target)
    except ClientError as error:
        if error.status != 404:
            raise
        return False
    return True
