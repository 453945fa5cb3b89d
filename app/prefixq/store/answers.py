"""Stored answers: the responses of jobs that asked for `reuse_answers`, bounded in age and in bytes.

They refer to no job, batch or model, and so outlive all of those. Writers take turns, which keeps the totals exact.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from sqlalchemy import ColumnElement, Connection, delete, func, insert, select, update

from prefixq.protocol.json_text import from_json, to_json
from prefixq.store.columns import STATEMENT_TIME, Record, among
from prefixq.store.database import Database, advisory_lock
from prefixq.store.results import Result
from prefixq.store.schema import answer_totals, answers

MAX_ANSWER_BYTES = 4 << 20
"""A larger response is not stored."""
ROW_BYTES = 256
"""About what an answer's row and its index entries take, besides the response."""
REMOVED_ROWS = 1000
REMOVED_BYTES = 32 << 20
"""One transaction removes about so many rows or bytes at most."""

_COUNTS = ("prompt_tokens", "cut_off_answers", "empty_answers")


@dataclass(frozen=True)
class AnswerLimits:
    budget: int = 1 << 30
    """In bytes, for all tenants together."""
    max_age: float = 30 * 86400
    """In seconds since an answer was computed."""


@dataclass(frozen=True)
class NewAnswer:
    key: bytes
    tenant: str
    least_max_tokens: int
    """It serves only requests that allow so many tokens."""
    result: Result


class Amount(NamedTuple):
    answers: int = 0
    bytes: int = 0


def find(connection: Connection, keys: Collection[bytes], limits: AnswerLimits) -> dict[bytes, Record]:
    """Return the `key`, `bytes` and `least_max_tokens` of those of these answers that are stored and not too old."""
    query = select(*answers.c["key", "bytes", "least_max_tokens"], _is_too_old(limits).label("is_too_old"))
    return {row.key: row for row in connection.execute(query.where(answers.c.key.in_(keys))) if not row.is_too_old}


def read(connection: Connection, keys: Collection[bytes]) -> dict[bytes, Result]:
    """Return those of these answers that are stored, as results that computed nothing. Each has its first response."""
    rows = connection.execute(select(*answers.c["key", "response", *_COUNTS]).where(answers.c.key.in_(keys)))
    return {
        row.key: Result(
            status="completed",
            status_code=200,
            response=from_json(row.response),
            prompt_tokens=row.prompt_tokens,
            cached_tokens=row.prompt_tokens,
            cut_off_answers=row.cut_off_answers,
            empty_answers=row.empty_answers,
            reused_answers=1,
        )
        for row in rows
    }


def add(connection: Connection, new: Sequence[NewAnswer], limits: AnswerLimits) -> None:
    """Store those of these answers that are not too large, in place of any with the same keys. Then call `trim`."""
    _lock(connection)
    now = connection.execute(select(STATEMENT_TIME)).scalar_one()
    rows = {}
    for answer in new:
        response = to_json(answer.result.response)
        size = len(response) + ROW_BYTES
        if size <= min(MAX_ANSWER_BYTES, limits.budget):
            rows[answer.key] = {
                "key": answer.key,
                "tenant": answer.tenant,
                "created_at": now,
                "bytes": size,
                "least_max_tokens": answer.least_max_tokens,
                "response": response,
                **{name: getattr(answer.result, name) for name in _COUNTS},
            }
    if rows:  # With RETURNING, SQLAlchemy inserts many rows in each statement.
        _remove(connection, answers.c.key.in_(rows))
        added = connection.execute(insert(answers).returning(answers.c.tenant, answers.c.bytes), list(rows.values()))
        _add_to_totals(connection, added.all(), sign=1)


def exceeds(connection: Connection, limits: AnswerLimits) -> bool:
    """Return whether `trim` has something to remove. It is fit for polling."""
    too_old = select(answers.c.pk).where(_is_too_old(limits)).limit(1)
    return amount(connection).bytes > limits.budget or connection.scalar(too_old) is not None


def trim(connection: Connection, limits: AnswerLimits) -> bool:
    """Remove some answers that are too old, and beyond the budget the oldest of the tenant that stores most.

    Returns whether it removed any, in which case more may be due.
    """
    _lock(connection)
    removed = _remove_oldest(connection, _is_too_old(limits), REMOVED_BYTES).answers
    excess = amount(connection).bytes - limits.budget
    if excess > 0 and not removed:
        largest = connection.scalar(select(answer_totals.c.tenant).order_by(answer_totals.c.bytes.desc()).limit(1))
        removed = _remove_oldest(connection, answers.c.tenant == largest, min(excess, REMOVED_BYTES)).answers
    return removed > 0


def clear(database: Database, tenant: str | None) -> Amount:
    """Remove the answers that a tenant, or any, has stored by now, in short transactions. Returns how much it was."""
    with database.read() as connection:
        condition = answers.c.created_at <= connection.execute(select(STATEMENT_TIME)).scalar_one()
    if tenant is not None:
        condition &= answers.c.tenant == tenant
    cleared = Amount()
    while True:
        with database.write() as connection:
            _lock(connection)
            removed = _remove_oldest(connection, condition, REMOVED_BYTES)
        if not removed.answers:
            return cleared
        cleared = Amount(cleared.answers + removed.answers, cleared.bytes + removed.bytes)


def amount(connection: Connection, tenant: str | None = None) -> Amount:
    """Return how much a tenant, or all together, have stored."""
    query = select(func.sum(answer_totals.c.answers), func.sum(answer_totals.c.bytes))
    if tenant is not None:
        query = query.where(answer_totals.c.tenant == tenant)
    count, size = connection.execute(query).one()
    return Amount(int(count or 0), int(size or 0))


def by_tenant(connection: Connection) -> dict[str, Amount]:
    """Return how much each tenant has stored that has any answer."""
    query = select(answer_totals).where(answer_totals.c.answers > 0).order_by(answer_totals.c.tenant)
    return {row.tenant: Amount(row.answers, row.bytes) for row in connection.execute(query)}


def _lock(connection: Connection) -> None:
    advisory_lock(connection, "answers")


def _is_too_old(limits: AnswerLimits) -> ColumnElement[bool]:
    return answers.c.created_at < STATEMENT_TIME - limits.max_age


def _remove_oldest(connection: Connection, condition: ColumnElement[bool], wanted_bytes: int) -> Amount:
    """Remove the oldest answers that meet the condition, until they make up so many bytes or `REMOVED_ROWS`."""
    rows = min(REMOVED_ROWS, wanted_bytes // ROW_BYTES + 1)
    oldest = select(answers.c.pk, answers.c.bytes).where(condition).order_by(answers.c.created_at).limit(rows)
    pks = []
    for answer in connection.execute(oldest).all():
        pks.append(answer.pk)
        wanted_bytes -= answer.bytes
        if wanted_bytes <= 0:
            break
    return _remove(connection, among(answers.c.pk, pks)) if pks else Amount()


def _remove(connection: Connection, condition: ColumnElement[bool]) -> Amount:
    removed = connection.execute(delete(answers).where(condition).returning(answers.c.tenant, answers.c.bytes)).all()
    _add_to_totals(connection, removed, sign=-1)
    return Amount(len(removed), sum(answer.bytes for answer in removed))


def _add_to_totals(connection: Connection, rows: Sequence[Record], *, sign: int) -> None:
    counts: Counter[str] = Counter()
    sizes: Counter[str] = Counter()
    for answer in rows:
        counts[answer.tenant] += sign
        sizes[answer.tenant] += sign * answer.bytes
    for tenant, count in counts.items():
        sums = {"answers": answer_totals.c.answers + count, "bytes": answer_totals.c.bytes + sizes[tenant]}
        if not connection.execute(update(answer_totals).filter_by(tenant=tenant).values(sums)).rowcount:
            connection.execute(insert(answer_totals).values(tenant=tenant, answers=count, bytes=sizes[tenant]))
