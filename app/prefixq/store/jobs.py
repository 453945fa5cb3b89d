"""Jobs on their way into the queue. A batch's line and a job that came alone are the same kind of row."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from sqlalchemy import ColumnElement, Connection, insert, select, update

from prefixq.protocol.batch_file import Line
from prefixq.protocol.errors import not_found
from prefixq.store import prompts, results
from prefixq.store.columns import Now, Record, has_id, new_id
from prefixq.store.idempotency import Idempotency
from prefixq.store.paging import Page, first_rows, read_page
from prefixq.store.prompts import StoredPrompt
from prefixq.store.results import Result
from prefixq.store.schema import RECEIVED, jobs, models

PAGE = 500
_JOBS = select(*results.RAW_OUTPUT_COLUMNS, *jobs.c["pk", "tenant", "url", "priority", "created_at", "finished_at"])


@dataclass(frozen=True)
class Prepared:
    """A tokenised request, as its job's row stores it."""

    prompt: StoredPrompt
    options: dict[str, Any]


def receive(
    connection: Connection,
    tenant: str,
    idempotency: Idempotency,
    admit: Callable[[Connection, str, int], None],
    **values: Any,
) -> Record:
    """Store a job that was submitted singly, or return the one that its idempotency key made before.

    `values` are `model_pk`, `url`, `body`, `priority` and `custom_id`. `admit` may raise RequestError to refuse it.
    """
    job_id = idempotency.earlier_id(connection, jobs)
    if job_id is None:
        admit(connection, tenant, 1)
        job_id = new_id("job_")
        row = {"id": job_id, "tenant": tenant, "status": "received", "created_at": Now(), **asdict(idempotency)}
        connection.execute(insert(jobs).values(row | values))
    return get(connection, tenant, job_id)


def received(connection: Connection, scope: str, limit: int) -> Sequence[Record]:
    """Return the most urgent of the jobs that are not yet tokenised."""
    query = select(*jobs.c["pk", "tenant", "model_pk", "url", "body", "created_at"]).join_from(jobs, models)
    query = query.where(RECEIVED, models.c.scope == scope).order_by(jobs.c.priority.desc(), jobs.c.pk)
    return connection.execute(query.limit(limit)).all()


def enqueue(connection: Connection, prepared: Mapping[int, Prepared | Result]) -> None:
    """Queue received jobs, or end those that could not be prepared."""
    for pk, job in prepared.items():
        if isinstance(job, Prepared):
            query = update(jobs).where(jobs.c.pk == pk, jobs.c.status == "received")
            connection.execute(query.values(status="queued", body=None, **_columns(job)))
    results.commit(connection, {pk: job for pk, job in prepared.items() if isinstance(job, Result)})


def add_lines(
    connection: Connection, batch: Record, lines: Sequence[tuple[Line, Prepared | Result]], *, held: bool
) -> None:
    """Add a job for each line, and end at once those that have a result. Workers see `held` jobs after `release`."""
    prompts.save_chunks(connection, batch.pk, (job.prompt for _, job in lines if isinstance(job, Prepared)))
    shared = {"batch_pk": batch.pk, "model_pk": batch.model_pk, "tenant": batch.tenant, "created_at": batch.created_at}
    shared |= {"priority": batch.priority, "status": "held" if held else "queued"}
    rows = [
        {"id": new_id("batch_req_"), "line": line.number, "custom_id": line.custom_id, "url": line.url}
        | shared
        | _columns(job)
        for line, job in lines
    ]
    inserted = connection.execute(insert(jobs).returning(jobs.c.line, jobs.c.pk), rows)
    pks = {row.line: row.pk for row in inserted}
    results.commit(connection, {pks[line.number]: job for line, job in lines if isinstance(job, Result)})


def release(connection: Connection, batch_pk: int) -> None:
    """Queue a batch's held jobs."""
    held = (jobs.c.batch_pk == batch_pk, jobs.c.finished_at.is_(None), jobs.c.status == "held")
    connection.execute(update(jobs).where(*held).values(status="queued"))


def get(connection: Connection, tenant: str, job_id: str) -> Record:
    """Return a tenant's job. Raises RequestError if there is none."""
    job = connection.execute(_JOBS.where(has_id(jobs.c.id, job_id))).first()
    if job is None or job.tenant != tenant:
        raise not_found("job", job_id)
    return job


def page(connection: Connection, tenant: str, after: str | None, limit: int) -> Page:
    return read_page(connection, jobs, _JOBS.where(jobs.c.batch_pk.is_(None)), tenant, after, limit)


def cancel(connection: Connection, tenant: str, job_id: str) -> Record:
    """Cancel a job and return it. One that has ended stays as it is."""
    job = get(connection, tenant, job_id)
    results.commit(connection, {job.pk: results.CANCELLED})
    return get(connection, tenant, job_id)


def ended(connection: Connection, pks: Collection[int]) -> Sequence[Record]:
    """Return those of these jobs that have ended, as many as fit on a page."""
    query = _JOBS.where(jobs.c.pk.in_(pks), jobs.c.finished_at.is_not(None))
    return first_rows(connection, jobs, query, len(pks))


def any_expired(connection: Connection, batch_pk: int) -> bool:
    query = select(jobs.c.pk).where(jobs.c.batch_pk == batch_pk, jobs.c.status == "expired")
    return connection.scalar(query.limit(1)) is not None


def outputs(connection: Connection, batch_pk: int, completed: bool | None = None) -> Iterator[Record]:
    """Yield a batch's jobs in input order: all, the completed ones, or the others."""
    conditions = [] if completed is None else [(jobs.c.status == "completed") == completed]
    for rows in _in_line_order(connection, batch_pk, results.OUTPUT_COLUMNS, conditions):
        yield from rows


def completed_prompts(connection: Connection, batch_pk: int) -> Iterator[tuple[dict[str, Any], bytes]]:
    """Yield the stored options and the packed tokens of each of a batch's completed jobs."""
    columns = (jobs.c.batch_pk, jobs.c.options, jobs.c.chunks, jobs.c.tail)
    for rows in _in_line_order(connection, batch_pk, columns, [jobs.c.status == "completed"]):
        yield from zip((row.options for row in rows), prompts.unpack(connection, rows), strict=True)


def _in_line_order(
    connection: Connection, batch_pk: int, columns: Sequence[ColumnElement[Any]], conditions: list[ColumnElement[bool]]
) -> Iterator[Sequence[Record]]:
    query = select(jobs.c.line, *columns).where(jobs.c.batch_pk == batch_pk, *conditions).order_by(jobs.c.line)
    line = 0
    while rows := connection.execute(query.where(jobs.c.line > line).limit(PAGE)).all():
        yield rows
        line = rows[-1].line


def _columns(job: Prepared | Result) -> dict[str, Any]:
    if isinstance(job, Result):
        return dict.fromkeys(("options", "sort_key", "chunks", "tail"))
    prompt = job.prompt
    return {"options": job.options, "sort_key": prompt.sort_key, "chunks": prompt.contents, "tail": prompt.tail}
