"""The one way in which a job ends, and the reading of a batch's results."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import ColumnElement, Connection, bindparam, select, update

from prefixq.protocol.errors import RequestError
from prefixq.store.columns import Now, Record
from prefixq.store.tables import batches, jobs

TOKEN_COUNTS = ("prompt_tokens", "cached_tokens", "generated_tokens", "restored_tokens")
OUTPUT_COLUMNS = (jobs.c.id, jobs.c.custom_id, jobs.c.status, jobs.c.status_code, jobs.c.response, jobs.c.error)


@dataclass(frozen=True)
class Result:
    status: str
    status_code: int | None = None
    response: dict[str, Any] | None = None
    error: dict[str, Any] | None = None
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    restored_tokens: int = 0

    @classmethod
    def failed(cls, error: RequestError) -> "Result":
        return cls(
            "failed", error.status, error.body(), {"code": error.code or "invalid_request", "message": str(error)}
        )


CANCELLED = Result("cancelled", error={"code": "job_cancelled", "message": "The job was cancelled before it finished."})
BATCH_CANCELLED = Result(
    "cancelled", error={"code": "batch_cancelled", "message": "The batch was cancelled before this request finished."}
)
BATCH_EXPIRED = Result(
    "expired", error={"code": "batch_expired", "message": "The completion window ended before this request finished."}
)

_END_JOB = update(jobs).where(jobs.c.pk == bindparam("job_pk")).values(finished_at=Now(), lease_pk=None, body=None)


@dataclass(frozen=True)
class Committed:
    job_pks: list[int]
    ended_a_batch: bool


def commit(connection: Connection, results: Mapping[int, Result], *conditions: ColumnElement[bool]) -> Committed:
    """End those of these jobs that are still open and meet the conditions. So a job gets exactly one result.

    A batch's results are numbered while its row is locked, so numbers appear in order, and a reader that
    follows them never skips one.
    """
    chosen = jobs.c.pk.in_(list(results))
    locked = select(batches.c.pk, (batches.c.completed + batches.c.failed).label("ended"), batches.c.total)
    locked = locked.where(batches.c.pk.in_(select(jobs.c.batch_pk).where(chosen))).order_by(batches.c.pk)
    owners = {batch.pk: batch for batch in connection.execute(locked.with_for_update(key_share=True))}
    still_open = select(jobs.c.pk, jobs.c.batch_pk).where(chosen, jobs.c.finished_at.is_(None), *conditions)

    rows = []
    added: dict[int, Counter[str]] = defaultdict(Counter)
    for pk, batch_pk in connection.execute(still_open.order_by(jobs.c.pk).with_for_update(of=jobs)).all():
        result, number = results[pk], None
        if batch_pk is not None:
            counts = added[batch_pk]
            counts["completed" if result.status == "completed" else "failed"] += 1
            counts.update({name: getattr(result, name) for name in TOKEN_COUNTS})
            number = owners[batch_pk].ended + counts["completed"] + counts["failed"]
        outcome = {name: getattr(result, name) for name in ("status", "status_code", "response", "error")}
        rows.append({"job_pk": pk, "result_number": number, **outcome})
    if rows:
        connection.execute(_END_JOB, rows)
    for batch_pk, counts in added.items():
        totals = {name: batches.c[name] + count for name, count in counts.items()}
        connection.execute(update(batches).where(batches.c.pk == batch_pk).values(totals))
    ended = any(owners[pk].ended + new["completed"] + new["failed"] == owners[pk].total for pk, new in added.items())
    return Committed([row["job_pk"] for row in rows], ended)


def end_open_jobs(connection: Connection, batch_pk: int, result: Result, limit: int) -> int:
    query = select(jobs.c.pk).where(jobs.c.batch_pk == batch_pk, jobs.c.finished_at.is_(None)).limit(limit)
    return len(commit(connection, dict.fromkeys(connection.scalars(query), result)).job_pks)


def since(connection: Connection, batch_pk: int, after: int, limit: int) -> Sequence[Record]:
    query = select(*OUTPUT_COLUMNS, jobs.c.result_number).where(
        jobs.c.batch_pk == batch_pk, jobs.c.result_number > after
    )
    return connection.execute(query.order_by(jobs.c.result_number).limit(limit)).all()
