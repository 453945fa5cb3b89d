"""Jobs on their way into the queue. A batch's line and a job that came alone are the same kind of row."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from sqlalchemy import Connection, Select, Text, func, insert, select, text, type_coerce, update

from prefixq.protocol.batch_file import Line
from prefixq.protocol.errors import not_found
from prefixq.protocol.json_text import to_json
from prefixq.store import prompts, results
from prefixq.store.columns import Now, Record, has_id, json_rows, json_text, new_id
from prefixq.store.idempotency import Idempotency
from prefixq.store.paging import Page, first_rows, read_page
from prefixq.store.prompts import StoredPrompt
from prefixq.store.results import Result
from prefixq.store.schema import jobs

PAGE = 500
_JOBS = select(*results.RAW_OUTPUT_COLUMNS, *jobs.c["pk", "tenant", "url", "priority", "created_at", "finished_at"])

_INSERT_LINES = text("""
    INSERT INTO jobs (
        batch_pk, model_pk, tenant, created_at, priority, status, crashes,
        id, line, custom_id, url, options, sort_key, chunks, tail
    )
    SELECT :batch_pk, :model_pk, :tenant, :created_at, :priority, :status, 0,
        id, line, custom_id, url, options, decode(sort_key, 'base64'), decode(chunks, 'base64'), decode(tail, 'base64')
    FROM json_to_recordset(CAST(:rows AS json))
        AS new (id text, line integer, custom_id text, url text, options text, sort_key text, chunks text, tail text)
""")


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
        body = to_json(values["body"])  # Written here, so that its size is known without writing it twice.
        stored_body = {"body": type_coerce(body, Text), "body_bytes": len(body)}
        connection.execute(insert(jobs).values(row | values | stored_body))
    return get(connection, tenant, job_id)


def requests(connection: Connection, pks: Collection[int]) -> list[Record]:
    """Return what those of these jobs ask for that still wait to be tokenised, oldest first."""
    query = select(*jobs.c["pk", "status", "model_pk", "url", "body", "created_at"]).where(jobs.c.pk.in_(pks))
    return [job for job in connection.execute(query.order_by(jobs.c.pk)) if job.status == "received"]


def enqueue(connection: Connection, prepared: Mapping[int, Prepared | Result]) -> None:
    """Queue received jobs, or end those that could not be prepared. Workers count their crashes from zero."""
    for pk, job in prepared.items():
        if isinstance(job, Prepared):
            query = update(jobs).where(jobs.c.pk == pk, jobs.c.status == "received")
            connection.execute(query.values(status="queued", body=None, dispatcher_pk=None, crashes=0, **_columns(job)))
    results.commit(connection, {pk: job for pk, job in prepared.items() if isinstance(job, Result)})


def add_lines(
    connection: Connection, batch: Record, lines: Sequence[tuple[Line, Prepared | Result]], *, held: bool
) -> None:
    """Add a job for each line, and end at once those that have a result. Workers see `held` jobs after `release`."""
    prompts.save_chunks(connection, batch.pk, (job.prompt for _, job in lines if isinstance(job, Prepared)))
    shared = {"batch_pk": batch.pk, "model_pk": batch.model_pk, "tenant": batch.tenant, "created_at": batch.created_at}
    shared |= {"priority": batch.priority, "status": "held" if held else "queued"}
    rows = [
        {"id": new_id("batch_req_"), "line": line.number, "custom_id": line.custom_id, "url": line.url} | _columns(job)
        for line, job in lines
    ]
    _insert_lines(connection, shared, rows)
    ended = {line.number: job for line, job in lines if isinstance(job, Result)}
    if ended:
        added = select(jobs.c.line, jobs.c.pk).where(
            jobs.c.batch_pk == batch.pk, jobs.c.line.between(min(ended), max(ended))
        )
        results.commit(connection, {job.pk: ended[job.line] for job in connection.execute(added) if job.line in ended})


def _insert_lines(connection: Connection, shared: dict[str, Any], rows: list[dict[str, Any]]) -> None:
    if connection.dialect.name != "postgresql":
        connection.execute(insert(jobs), [row | shared for row in rows])
        return
    stored = [row | {"custom_id": json_text(row["custom_id"]), "options": json_text(row["options"])} for row in rows]
    connection.execute(_INSERT_LINES, {"rows": json_rows(stored), **shared})


def release(connection: Connection, batch_pk: int) -> None:
    """Queue a batch's held jobs, but for those that wait for an identical one."""
    held = (jobs.c.batch_pk == batch_pk, jobs.c.finished_at.is_(None), jobs.c.status == "held")
    connection.execute(update(jobs).where(*held, jobs.c.first_job_pk.is_(None)).values(status="queued"))


def get(connection: Connection, tenant: str, job_id: str) -> Record:
    """Return a tenant's job. Raises RequestError if there is none."""
    job = connection.execute(_JOBS.where(has_id(jobs.c.id, job_id))).first()
    if job is None or job.tenant != tenant:
        raise not_found("job", job_id)
    return job


def latest(connection: Connection, tenant: str, limit: int) -> Sequence[Record]:
    """Return how the tenant's newest single jobs stand, without their responses."""
    query = select(*jobs.c["id", "custom_id", "url", "status", "error"], (Now() - jobs.c.created_at).label("age"))
    query = query.where(jobs.c.batch_pk.is_(None), jobs.c.tenant == tenant)
    return connection.execute(query.order_by(jobs.c.pk.desc()).limit(limit)).all()


def first_lines(connection: Connection, batch_pk: int, limit: int, response_bytes: int) -> Sequence[Record]:
    """Return a batch's first jobs. Each has the first `response_bytes` of its response's JSON as `response_start`."""
    response_start = func.substr(type_coerce(jobs.c.response, Text), 1, response_bytes).label("response_start")
    query = select(*jobs.c["line", "custom_id", "finished_at", "error"], response_start)
    return connection.execute(query.where(jobs.c.batch_pk == batch_pk).order_by(jobs.c.line).limit(limit)).all()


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
    line = 0
    while rows := output_page(connection, batch_pk, line, completed):
        yield from rows
        line = rows[-1].line


def output_page(
    connection: Connection,
    batch_pk: int,
    after: int,
    completed: bool | None,
    columns: Sequence[Any] = results.OUTPUT_COLUMNS,
) -> Page:
    """Return the next page of `outputs` behind the line `after`. It is empty only at the end."""
    query = _lines_behind(batch_pk, after).add_columns(*columns)
    if completed is not None:
        query = query.where((jobs.c.status == "completed") == completed)
    return first_rows(connection, jobs, query, PAGE)


def prompt_page(connection: Connection, batch_pk: int, after: int) -> list[tuple[Record, bytes]]:
    """Return the next completed jobs behind the line `after`: each one's `line` and `options`, and its tokens."""
    query = _lines_behind(batch_pk, after).add_columns(*jobs.c["batch_pk", "options", "chunks", "tail"])
    rows = first_rows(connection, jobs, query.where(jobs.c.status == "completed"), PAGE, prompts.JOB_TOKEN_BYTES)
    return list(zip(rows, prompts.unpack(connection, rows), strict=True))


def _lines_behind(batch_pk: int, after: int) -> Select[*tuple[Any, ...]]:
    return select(jobs.c.line).where(jobs.c.batch_pk == batch_pk, jobs.c.line > after).order_by(jobs.c.line)


def _columns(job: Prepared | Result) -> dict[str, Any]:
    if isinstance(job, Result):
        return dict.fromkeys(("options", "sort_key", "chunks", "tail"))
    prompt = job.prompt
    return {"options": job.options, "sort_key": prompt.sort_key, "chunks": prompt.contents, "tail": prompt.tail}
