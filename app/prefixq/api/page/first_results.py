"""The first few requests of a batch, each with its answer. A bounded amount is read, however large they are."""

import io
import json
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from typing import Any

from prefixq.api.service import Service
from prefixq.protocol import batch_file, file_text
from prefixq.protocol.answer import answer_of
from prefixq.protocol.json_text import from_json
from prefixq.store import jobs
from prefixq.store.columns import Record
from prefixq.store.folder import Folder

RESULTS_SHOWN = 5
CHARACTERS_SHOWN = 400
RESPONSE_BYTES = 256 << 10
INPUT_BYTES = 1 << 20
"""Prompts are looked for in this much of the file's beginning."""


@dataclass(frozen=True)
class ShownResult:
    custom_id: str
    prompt: str | None
    """Its end, where prompts differ. None if the file is gone, or the line is not in its beginning."""
    answer: str | None = None
    error: str | None = None
    remark: str | None = None


def first_results(service: Service, batch: Record) -> list[ShownResult]:
    with service.database.read() as connection:
        first_jobs = jobs.first_lines(connection, batch.pk, RESULTS_SHOWN, RESPONSE_BYTES)
    prompts: dict[int, str] = {}
    if first_jobs and batch.input_filename is not None:
        with suppress(OSError, *file_text.BROKEN_GZIP):  # The answers are worth showing without them.
            prompts = _first_prompts(service.contents, batch.input_file_id)
    return [_shown(job, prompts.get(job.line)) for job in first_jobs]


def _shown(job: Record, prompt: str | None) -> ShownResult:
    if job.finished_at is None:
        return ShownResult(job.custom_id, prompt, remark="Not finished yet.")
    if job.error:
        return ShownResult(job.custom_id, prompt, error=_beginning(job.error["message"]))
    if len(job.response_start) >= RESPONSE_BYTES:
        return ShownResult(job.custom_id, prompt, remark="The answer is too large to show. It is in the results.")
    answer = answer_of({"error": None, "response": {"body": from_json(job.response_start)}})
    text = _beginning(_as_text(answer.value))
    if answer.finish_reason == "length":
        return ShownResult(job.custom_id, prompt, text, remark="Cut off by max_tokens or the context.")
    return ShownResult(job.custom_id, prompt, text, remark=None if text else "The answer is empty.")


@lru_cache(maxsize=64)  # A stored file never changes, and an open page asks every few seconds.
def _first_prompts(contents: Folder, file_id: str) -> dict[int, str]:
    """Returns the ends of the first prompts, by their lines' numbers."""
    with contents.open(file_id) as file:
        beginning = io.BytesIO(file_text.unpacked(file).read(INPUT_BYTES))
    lines = islice(batch_file.valid_lines(beginning), RESULTS_SHOWN)
    return {line.number: _end(_last_text(line.body)) for line in lines}


def _last_text(value: Any) -> str:
    """Returns the text that a request ends with: its prompt, or the last part of its last message."""
    while True:
        if isinstance(value, list) and value and not isinstance(value[-1], int):
            value = value[-1]
        elif isinstance(value, dict) and (field := _text_field(value)):
            value = value[field]
        else:
            return _as_text(value)


def _text_field(fields: dict[str, Any]) -> str | None:
    return next((name for name in ("messages", "prompt", "input", "content", "text") if fields.get(name)), None)


def _as_text(value: Any) -> str:
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=lambda _: "…")


def _beginning(text: str) -> str:
    return text if len(text) <= CHARACTERS_SHOWN else f"{text[:CHARACTERS_SHOWN]}…"


def _end(text: str) -> str:
    return text if len(text) <= CHARACTERS_SHOWN else f"…{text[-CHARACTERS_SHOWN:]}"
