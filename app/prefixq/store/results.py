"""The one way in which a job ends, and the reading of a batch's results."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from sqlalchemy import Connection, any_, bindparam, func, select, text, type_coerce, update

from prefixq.protocol.errors import RequestError
from prefixq.store import failures
from prefixq.store.columns import Now, RawJsonText, Record, among, json_rows, json_text, key_list
from prefixq.store.paging import Page, first_rows
from prefixq.store.schema import batches, jobs, totals

TOKEN_COUNTS = ("prompt_tokens", "cached_tokens", "generated_tokens", "restored_tokens")
ANSWER_COUNTS = ("reasoning_tokens", "cut_off_answers", "empty_answers", "reused_answers")
OUTPUT_COLUMNS = (jobs.c.id, jobs.c.custom_id, jobs.c.status, jobs.c.status_code, jobs.c.response, jobs.c.error)
RAW_OUTPUT_COLUMNS = (
    *jobs.c["id", "status", "status_code"],
    *(type_coerce(column, RawJsonText).label(column.name) for column in jobs.c["custom_id", "response", "error"]),
)
"""The same, with their JSON left as text."""


@dataclass(frozen=True)
class Result:
    """How a job ended. Its counts are added to those of its batch."""

    status: str
    status_code: int | None = None
    response: dict[str, Any] | None = None
    error: dict[str, Any] | None = None
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    restored_tokens: int = 0
    reasoning_tokens: int = 0
    cut_off_answers: int = 0
    empty_answers: int = 0
    reused_answers: int = 0
    """1 if the response is a stored answer."""
    ended_within: int | None = None
    """If all its answers ended by themselves: the tokens of the longest."""
    param: str | None = None
    """If it failed: the option that is at fault."""

    def summary(self) -> dict[str, Any]:
        """Return the fields for the log, which hold nothing of the job's text."""
        counts = {name: getattr(self, name) for name in TOKEN_COUNTS}
        return {"status": self.status, "error": self.error and self.error["code"], **counts}

    @classmethod
    def failed(cls, error: RequestError) -> "Result":
        summary = {"code": error.code or "invalid_request", "message": str(error)}
        return cls(status="failed", status_code=error.status, response=error.body(), error=summary, param=error.param)


CANCELLED = Result("cancelled", error={"code": "job_cancelled", "message": "The job was cancelled before it finished."})
BATCH_CANCELLED = Result(
    "cancelled", error={"code": "batch_cancelled", "message": "The batch was cancelled before this request finished."}
)
BATCH_EXPIRED = Result(
    "expired", error={"code": "batch_expired", "message": "The completion window ended before this request finished."}
)
BATCH_FAILED = Result(
    "failed",
    error={"code": "batch_failed", "message": "The batch failed before this request finished. Its errors say why."},
)

_END_JOB = (
    update(jobs)
    .where(jobs.c.pk == bindparam("job_pk"))
    .values(finished_at=Now(), lease_pk=None, body=None, sort_key=None)
)
_END_JOBS = text("""
    UPDATE jobs SET finished_at = extract(epoch FROM clock_timestamp()), lease_pk = NULL, body = NULL, sort_key = NULL,
        result_number = new.result_number, status = new.status, status_code = new.status_code,
        response = new.response, error = new.error
    FROM json_to_recordset(CAST(:rows AS json))
        AS new (job_pk bigint, result_number integer, status text, status_code integer, response text, error text)
    WHERE jobs.pk = new.job_pk AND jobs.pk = ANY(CAST(:job_pks AS bigint[]))
""").bindparams(key_list("job_pks"))
_OWNER_PKS = select(jobs.c.batch_pk).where(among(jobs.c.pk, "job_pks"))
_BATCHES = select(batches.c.pk, (batches.c.completed + batches.c.failed).label("ended"), batches.c.total)
_LOCK_BATCHES = {
    "sqlite": _BATCHES.where(batches.c.pk.in_(_OWNER_PKS)),
    # As an array, since the planner may serve a join by reading all batches in the order of their keys.
    "postgresql": _BATCHES.where(batches.c.pk == any_(func.array(_OWNER_PKS.scalar_subquery())))
    .order_by(batches.c.pk)
    .with_for_update(key_share=True),
}
_LOCK_JOBS = (
    select(*jobs.c["pk", "batch_pk", "model_pk", "finished_at", "lease_pk"])
    .where(among(jobs.c.pk, "job_pks"))
    .order_by(jobs.c.pk)
    .with_for_update()
)
_BATCH_COUNTS = ("completed", "failed", *TOKEN_COUNTS, *ANSWER_COUNTS)
_ADD_TO_BATCH = (
    update(batches)
    .where(batches.c.pk == bindparam("batch_pk"))
    .values({name: batches.c[name] + bindparam(f"added_{name}") for name in _BATCH_COUNTS})
)
_ADD_TO_TOTAL = {
    column.name: update(totals)
    .where(totals.c.model_pk == bindparam("model"))
    .values({column: column + bindparam("added")})
    for column in totals.c
    if not column.primary_key
}


@dataclass(frozen=True)
class Committed:
    """The jobs that a commit ended, and whether one of them was its batch's last."""

    job_pks: list[int]
    ended_a_batch: bool


def commit(connection: Connection, results: Mapping[int, Result], lease_pk: int | None = None) -> Committed:
    """End those of these jobs that are open, and under the lease if one is given. So a job gets exactly one result.

    A batch's results are numbered while its row is locked, so numbers appear in order, and a reader that
    follows them never skips one.
    """
    if not results:
        return Committed(job_pks=[], ended_a_batch=False)
    owners = _lock_batches(connection, list(results))
    rows = []
    by_batch: dict[int, dict[int, Result]] = defaultdict(dict)
    model_counts: Counter[tuple[int, str]] = Counter()
    ended_a_batch = False
    for job in _lock_open_jobs(connection, list(results), lease_pk):
        result = results[job.pk]
        model_counts[job.model_pk, result.status] += 1
        result_number = None
        if job.batch_pk is not None:
            batch = owners[job.batch_pk]
            by_batch[batch.pk][job.pk] = result
            result_number = batch.ended + len(by_batch[batch.pk])
            ended_a_batch |= result_number == batch.total
        outcome = {name: getattr(result, name) for name in ("status", "status_code", "response", "error")}
        rows.append({"job_pk": job.pk, "result_number": result_number, **outcome})

    if rows:
        _end_jobs(connection, rows)
    for batch_pk, ended in by_batch.items():
        _add_to_batch(connection, batch_pk, ended)
    for (model_pk, status), count in sorted(model_counts.items()):
        add_to_total(connection, model_pk, status, count)
    return Committed(job_pks=[row["job_pk"] for row in rows], ended_a_batch=ended_a_batch)


def _lock_batches(connection: Connection, job_pks: list[int]) -> dict[int, Record]:
    """Lock these jobs' batches, always in one order. Returns each one's `total` and `ended` jobs, by its key."""
    locked = connection.execute(_LOCK_BATCHES[connection.dialect.name], {"job_pks": job_pks})
    return {batch.pk: batch for batch in locked}


def _lock_open_jobs(connection: Connection, job_pks: list[int], lease_pk: int | None) -> list[Record]:
    """Lock these jobs, and return those that are open, and under the lease if one is given."""
    locked = connection.execute(_LOCK_JOBS, {"job_pks": job_pks}).all()
    # Filtered here, so that the primary key is the only index that could serve the query.
    return [job for job in locked if job.finished_at is None and lease_pk in (None, job.lease_pk)]


def _end_jobs(connection: Connection, rows: list[dict[str, Any]]) -> None:
    if connection.dialect.name != "postgresql":
        connection.execute(_END_JOB, rows)
        return
    stored = [row | {"response": json_text(row["response"]), "error": json_text(row["error"])} for row in rows]
    connection.execute(_END_JOBS, {"rows": json_rows(stored), "job_pks": [row["job_pk"] for row in rows]})


def _add_to_batch(connection: Connection, batch_pk: int, by_job_pk: Mapping[int, Result]) -> None:
    ended = by_job_pk.values()
    completed = sum(result.status == "completed" for result in ended)
    counts = {"completed": completed, "failed": len(ended) - completed}
    counts |= {name: sum(map(attrgetter(name), ended)) for name in TOKEN_COUNTS + ANSWER_COUNTS}
    added = {f"added_{name}": count for name, count in counts.items()}
    connection.execute(_ADD_TO_BATCH, {"batch_pk": batch_pk, **added})
    failed = [
        failures.Failure(job_pk, result.error["code"], result.param, result.error["message"])
        for job_pk, result in by_job_pk.items()
        if result.error
    ]
    if failed:
        failures.count(connection, batch_pk, failed)


def add_to_total(connection: Connection, model_pk: int, name: str, count: int) -> None:
    connection.execute(_ADD_TO_TOTAL[name], {"model": model_pk, "added": count})


def end_open_jobs(connection: Connection, batch_pk: int, result: Result, limit: int) -> int:
    """End up to `limit` of a batch's open jobs with this result. Returns how many it ended."""
    query = select(jobs.c.pk).where(jobs.c.batch_pk == batch_pk, jobs.c.finished_at.is_(None)).limit(limit)
    return len(commit(connection, dict.fromkeys(connection.scalars(query), result)).job_pks)


def since(connection: Connection, batch_pk: int, after: int, limit: int) -> Page:
    """Return a page of a batch's results behind the number `after`, in the order of their commits."""
    query = select(*RAW_OUTPUT_COLUMNS, jobs.c.result_number)
    query = query.where(jobs.c.batch_pk == batch_pk, jobs.c.result_number > after)
    return first_rows(connection, jobs, query.order_by(jobs.c.result_number), limit)


def by_line(connection: Connection, batch_pk: int, after: int, limit: int) -> Page:
    """Return a page of the results that a batch has behind the line `after`, in input order."""
    query = select(*RAW_OUTPUT_COLUMNS, jobs.c.line)
    query = query.where(jobs.c.batch_pk == batch_pk, jobs.c.line > after, jobs.c.finished_at.is_not(None))
    return first_rows(connection, jobs, query.order_by(jobs.c.line), limit)
