"""The one way in which a job ends, and the reading of a batch's results."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, bindparam, select, text, update

from prefixq.protocol.errors import RequestError
from prefixq.protocol.json_text import to_json
from prefixq.store.columns import Now, Record
from prefixq.store.schema import batches, jobs, totals

TOKEN_COUNTS = ("prompt_tokens", "cached_tokens", "generated_tokens", "restored_tokens")
ANSWER_COUNTS = ("reasoning_tokens", "cut_off_answers", "empty_answers")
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
    reasoning_tokens: int = 0
    cut_off_answers: int = 0
    empty_answers: int = 0

    def summary(self) -> dict[str, Any]:
        """For the log: nothing of the job's text."""
        counts = {name: getattr(self, name) for name in TOKEN_COUNTS}
        return {"status": self.status, "error": self.error and self.error["code"], **counts}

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

_END_JOB = (
    update(jobs)
    .where(jobs.c.pk == bindparam("job_pk"))
    .values(finished_at=Now(), lease_pk=None, body=None, sort_key=None)
)
_END_JOBS = text("""
    UPDATE jobs SET finished_at = extract(epoch FROM clock_timestamp()), lease_pk = NULL, body = NULL, sort_key = NULL,
        result_number = new.number, status = new.status, status_code = new.code,
        response = new.response, error = new.error
    FROM unnest(
        CAST(:job_pk AS bigint[]), CAST(:result_number AS integer[]), CAST(:status AS text[]),
        CAST(:status_code AS integer[]), CAST(:response AS text[]), CAST(:error AS text[])
    ) AS new (pk, number, status, code, response, error)
    WHERE jobs.pk = new.pk AND jobs.pk = ANY(CAST(:job_pk AS bigint[]))
""")


@dataclass(frozen=True)
class Committed:
    job_pks: list[int]
    ended_a_batch: bool


def commit(connection: Connection, results: Mapping[int, Result], lease_pk: int | None = None) -> Committed:
    """End those of these jobs that are open, and under the lease if one is given. So a job gets exactly one result.

    A batch's results are numbered while its row is locked, so numbers appear in order, and a reader that
    follows them never skips one.
    """
    chosen = jobs.c.pk.in_(list(results))
    locked = select(batches.c.pk, (batches.c.completed + batches.c.failed).label("ended"), batches.c.total)
    locked = locked.where(batches.c.pk.in_(select(jobs.c.batch_pk).where(chosen))).order_by(batches.c.pk)
    owners = {batch.pk: batch for batch in connection.execute(locked.with_for_update(key_share=True))}
    # What is still open is picked out here, so that the primary key is the only index that could serve the query.
    current = select(*jobs.c["pk", "batch_pk", "model_pk", "finished_at", "lease_pk"]).where(chosen).order_by(jobs.c.pk)

    rows = []
    added: dict[int, Counter[str]] = defaultdict(Counter)
    outcomes: Counter[tuple[int, str]] = Counter()
    for pk, batch_pk, model_pk, finished_at, holder in connection.execute(current.with_for_update()).all():
        if finished_at is not None or lease_pk not in (None, holder):
            continue
        result, number = results[pk], None
        outcomes[model_pk, result.status] += 1
        if batch_pk is not None:
            counts = added[batch_pk]
            counts["completed" if result.status == "completed" else "failed"] += 1
            counts.update({name: getattr(result, name) for name in TOKEN_COUNTS + ANSWER_COUNTS})
            number = owners[batch_pk].ended + counts["completed"] + counts["failed"]
        outcome = {name: getattr(result, name) for name in ("status", "status_code", "response", "error")}
        rows.append({"job_pk": pk, "result_number": number, **outcome})
    if rows and connection.dialect.name == "postgresql":
        # psycopg would pipeline a statement for each, and Postgres times out no client that freezes in a pipeline.
        texts = [{name: to_json(row[name]) for name in ("response", "error") if row[name] is not None} for row in rows]
        lists = {name: [row[name] for row in rows] for name in ("job_pk", "result_number", "status", "status_code")}
        connection.execute(
            _END_JOBS, lists | {name: [each.get(name) for each in texts] for name in ("response", "error")}
        )
    elif rows:
        connection.execute(_END_JOB, rows)
    for batch_pk, counts in added.items():
        sums = {name: batches.c[name] + count for name, count in counts.items()}
        connection.execute(update(batches).where(batches.c.pk == batch_pk).values(sums))
    for (model_pk, status), count in sorted(outcomes.items()):
        add_to_total(connection, model_pk, status, count)
    ended = any(owners[pk].ended + new["completed"] + new["failed"] == owners[pk].total for pk, new in added.items())
    return Committed([row["job_pk"] for row in rows], ended)


def add_to_total(connection: Connection, model_pk: int, name: str, count: int) -> None:
    connection.execute(update(totals).where(totals.c.model_pk == model_pk).values({name: totals.c[name] + count}))


def end_open_jobs(connection: Connection, batch_pk: int, result: Result, limit: int) -> int:
    query = select(jobs.c.pk).where(jobs.c.batch_pk == batch_pk, jobs.c.finished_at.is_(None)).limit(limit)
    return len(commit(connection, dict.fromkeys(connection.scalars(query), result)).job_pks)


def since(connection: Connection, batch_pk: int, after: int, limit: int) -> Sequence[Record]:
    query = select(*OUTPUT_COLUMNS, jobs.c.result_number).where(
        jobs.c.batch_pk == batch_pk, jobs.c.result_number > after
    )
    return connection.execute(query.order_by(jobs.c.result_number).limit(limit)).all()


def by_line(connection: Connection, batch_pk: int, after: int, limit: int) -> Sequence[Record]:
    query = select(*OUTPUT_COLUMNS, jobs.c.line).where(jobs.c.batch_pk == batch_pk, jobs.c.line > after)
    return connection.execute(query.where(jobs.c.finished_at.is_not(None)).order_by(jobs.c.line).limit(limit)).all()
