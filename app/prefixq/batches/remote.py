"""Runs a batch on a server. It is submitted once, however often its caller is interrupted.

A batch is the dict that the API shows. Every function that takes a `Client` may raise `ClientError`.
"""

import json
import secrets
import tempfile
import time
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import IO

from prefixq.batches.answers.submitted import copy_with_questionnaire, questionnaire_of
from prefixq.batches.changes import RequestChanges
from prefixq.batches.errors import RunError
from prefixq.batches.input import BatchInput, content_id, write_lines
from prefixq.batches.progress import FAILURES_KEPT, Deliver, OnNotice, OnProgress, Outcome, Progress, ignore
from prefixq.batches.questions import Questionnaire
from prefixq.client import ENDED, Client, ClientError
from prefixq.protocol.batch_file import Survey, valid_lines
from prefixq.protocol.metadata import MAX_METADATA_KEYS
from prefixq.protocol.objects import Json
from prefixq.store.folder import write_atomically

DEFAULT_WINDOW = "24h"
MAX_POLL_SECONDS = 2
REASONS_GIVEN = 3


@dataclass(frozen=True, kw_only=True)
class Submission:
    """A batch on a server. Until `finish` or `detach`, submitting the same again gives this batch and no new one."""

    client: Client
    batch: Json
    receipt: Path
    """A file that holds the upload's id and the idempotency key. It is written before the batch is created."""

    def finish(self, deliver: Deliver | None = None, on_progress: OnProgress = ignore) -> Outcome:
        """Waits for the batch, and delivers its results. Raises RunError, delivering nothing, if no line ran."""
        batch = wait_for(self.client, self.batch, on_progress)
        if deliver and not _never_ran(batch):
            deliver(self.client.results(batch["id"]))
        self.detach()
        return outcome_of(self.client, batch)

    def detach(self) -> None:
        """Leaves the batch to the server. Submitting the same file again then makes a new one."""
        self.receipt.unlink(missing_ok=True)


def submit(
    client: Client,
    source: BatchInput,
    data_dir: Path,
    *,
    completion_window: str = DEFAULT_WINDOW,
    on_notice: OnNotice = ignore,
) -> Submission:
    """Uploads the input and creates its batch, or reattaches to that of an interrupted call with this `data_dir`."""
    fields = {"endpoint": source.endpoint, "completion_window": completion_window}
    questionnaire = source.rows.questionnaire if source.rows else None
    return _submit_once(client, data_dir, source.file, source.name, questionnaire, fields, on_notice)


def retry(
    client: Client,
    batch_id: str,
    data_dir: Path,
    *,
    changes: RequestChanges | None = None,
    completion_window: str = DEFAULT_WINDOW,
    on_notice: OnNotice = ignore,
) -> Submission | None:
    """Submits an ended batch's failed, expired and cancelled lines as a new batch. Returns None if it has none.

    Raises RunError if the batch was refused or has not ended.
    """
    ended = client.batch(batch_id)
    _require_accepted(ended)
    if ended["status"] not in ENDED:
        raise RunError(f"{ended['id']} is {ended['status']}; wait until it has ended, or cancel it")
    if not ended["request_counts"]["failed"] and not _never_ran(ended):
        on_notice(f"No line of {ended['id']} failed.")
        return None

    metadata = dict(islice((ended["metadata"] or {}).items(), MAX_METADATA_KEYS - 1))
    metadata["retry_of"] = ended["id"]
    fields = {"endpoint": ended["endpoint"], "completion_window": completion_window, "metadata": metadata}
    with tempfile.TemporaryFile() as original, tempfile.TemporaryFile() as file:
        client.download(ended["input_file_id"], original)
        _write_unanswered_lines(client, ended, original, file, changes, on_notice)
        name = f"{ended['id']}_retry.jsonl"
        return _submit_once(client, data_dir, file, name, questionnaire_of(original), fields, on_notice)


def wait_for(client: Client, batch: Json, on_progress: OnProgress = ignore) -> Json:
    """Returns the batch once it has ended. The longer that takes, the less often the server is asked."""
    started = time.monotonic()
    on_progress(Progress(batch))
    while batch["status"] not in ENDED:
        waited = time.monotonic() - started
        time.sleep(min(MAX_POLL_SECONDS, 0.1 + waited / 20))
        batch = client.batch(batch["id"])
        on_progress(Progress(batch))
    return batch


def outcome_of(client: Client, batch: Json) -> Outcome:
    """Sums up an ended batch. Raises RunError if no line of it ran."""
    require_results(batch)
    failures = (result for result in client.results(batch["id"]) if result["error"])
    first_failures = list(islice(failures, min(batch["request_counts"]["failed"], FAILURES_KEPT)))
    ended_at = batch[f"{batch['status']}_at"]
    return Outcome(batch=batch, seconds=ended_at - batch["created_at"], first_failures=first_failures)


def require_results(batch: Json) -> None:
    """Raises RunError if the batch was refused, or ended before any line ran."""
    _require_accepted(batch)
    if _never_ran(batch):
        raise RunError(
            f"{batch['id']} is {batch['status']}, and no line ran; `prefixq retry {batch['id']}` submits them"
        )


def refusal_reasons(batch: Json) -> list[str]:
    """Returns the server's first reasons for refusing the batch, or none if it did not."""
    if not batch["errors"]:
        return []
    reasons = []
    for problem in batch["errors"]["data"][:REASONS_GIVEN]:
        place = f"Line {problem['line']}: " if problem.get("line") else ""
        reasons.append(place + problem["message"])
    return reasons


def _require_accepted(batch: Json) -> None:
    if batch["status"] == "failed":
        raise RunError(f"{batch['id']} was refused: {' '.join(refusal_reasons(batch))}")


def _never_ran(batch: Json) -> bool:
    """A batch that ends while it is being validated has counted none of its lines."""
    if batch["status"] == "failed":
        return True
    return batch["status"] in ENDED and not batch["request_counts"]["total"]


def _write_unanswered_lines(
    client: Client,
    batch: Json,
    original: IO[bytes],
    target: IO[bytes],
    changes: RequestChanges | None,
    on_notice: OnNotice,
) -> None:
    survey = Survey(original, endpoint=None)
    if survey.problems:
        raise RunError(f"the file of {batch['id']} is not a valid batch file: {survey.problems[0].message}")
    answered = {result["custom_id"] for result in client.results(batch["id"]) if not result["error"]}
    unanswered = (line for line in valid_lines(original) if line.custom_id not in answered)
    write_lines(target, unanswered, changes)
    on_notice(f"Submitting {survey.total - len(answered):,} of {survey.total:,} lines again.")


def _submit_once(
    client: Client,
    data_dir: Path,
    file: IO[bytes],
    name: str,
    questionnaire: Questionnaire | None,
    fields: Json,
    on_notice: OnNotice,
) -> Submission:
    receipt = data_dir / "submissions" / f"{content_id(file, (str(client.url), fields))}.json"
    batch = _reattach(client, receipt, fields, on_notice)
    if batch is None:
        with tempfile.TemporaryFile() as described:
            if questionnaire:
                copy_with_questionnaire(file, questionnaire, described)
            batch = _create(client, receipt, fields, described if questionnaire else file, name)
    return Submission(client=client, batch=batch, receipt=receipt)


def _reattach(client: Client, receipt: Path, fields: Json, on_notice: OnNotice) -> Json | None:
    """Returns the receipt's batch, unless there is no receipt or its batch is gone or cancelled."""
    try:
        saved = json.loads(receipt.read_text())
    except (FileNotFoundError, ValueError):
        return None
    try:
        batch = _post_batch(client, saved, fields)
    except ClientError as error:
        if error.status == 404:  # It has passed the server's retention, or was another tenant's.
            return None
        raise
    if batch["status"] in ("cancelling", "cancelled"):
        return None
    on_notice(f"Reattaching to {batch['id']}.")
    return batch


def _create(client: Client, receipt: Path, fields: Json, file: IO[bytes], name: str) -> Json:
    """Uploads the file and creates its batch. The receipt stays unless the server has surely created none."""
    receipt.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    saved = {"file": client.upload(file, name)["id"], "key": secrets.token_hex(16)}
    write_atomically(receipt, [json.dumps(saved).encode()])
    try:
        return _post_batch(client, saved, fields)
    except ClientError as error:
        if error.status and error.status < 500:
            receipt.unlink()
        raise


def _post_batch(client: Client, saved: Json, fields: Json) -> Json:
    return client.create_batch(fields | {"input_file_id": saved["file"]}, idempotency_key=saved["key"])
