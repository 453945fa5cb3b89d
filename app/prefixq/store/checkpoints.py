"""The index of checkpoints: for each store, a tree of parts in which a block leads to the parts that follow it.

A part has its row before it has its object, and loses it first. So an object without a row is always an orphan.
"""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

from sqlalchemy import ColumnElement, Connection, delete, exists, func, insert, select, update

from prefixq.store.columns import Now, Record
from prefixq.store.database import advisory_lock
from prefixq.store.schema import checkpoint_parts as parts
from prefixq.store.schema import installation

GRACE_SECONDS = 60
"""A part that was used this lately may be being read or written, and is not evicted."""
UNFINISHED_SECONDS = 3600
QUERY_KEYS = 500

_CHILD = parts.alias()
_IS_LEAF = ~exists().where(_CHILD.c.store == parts.c.store, _CHILD.c.parent == parts.c.key)


def installation_id(connection: Connection) -> str:
    """Return the id that tells this database from others that use the same store or broker."""
    return str(connection.execute(select(installation.c.id)).scalar_one())


def lock(connection: Connection) -> None:
    """Let one transaction at a time add or remove parts, so that none loses a block that it builds on."""
    advisory_lock(connection, "checkpoints")


def find(connection: Connection, store: str, keys: Collection[str]) -> list[Record]:
    """Return the ready blocks with these keys, and the ready resume objects that follow them."""
    ready = select(parts).where(parts.c.store == store, parts.c.ready)
    return [
        row
        for some in _batched(keys)
        for which in (parts.c.key.in_(some), parts.c.parent.in_(some) & parts.c.resumes)
        for row in connection.execute(ready.where(which))
    ]


def everything(connection: Connection, store: str) -> Sequence[Record]:
    return connection.execute(select(parts, Now().label("now")).where(parts.c.store == store)).all()


def touch(connection: Connection, store: str, keys: Collection[str]) -> None:
    """Mark these parts as used now. Those that were marked a moment ago are skipped, to save writes."""
    _update(connection, store, keys, parts.c.used_at < Now() - GRACE_SECONDS / 6, used_at=Now())


def set_ready(connection: Connection, store: str, keys: Collection[str], ready: bool) -> None:
    _update(connection, store, keys, ready=ready)


def reference(connection: Connection, store: str, rows: Sequence[dict[str, Any]]) -> set[str]:
    """Give a checkpoint's parts their rows. Returns the keys of those that have to be written."""
    known = {
        row.key: row.ready
        for some in _batched([row["key"] for row in rows])
        for row in connection.execute(select(parts).where(parts.c.store == store, parts.c.key.in_(some)))
    }
    new = [row for row in rows if row["key"] not in known]
    if new:
        fresh = {"store": store, "ready": False, "created_at": Now(), "used_at": Now()}
        connection.execute(insert(parts).values([row | fresh for row in new]))
    touch(connection, store, [row["key"] for row in rows if row["resumes"]])
    return {row["key"] for row in rows if not known.get(row["key"])}


def total_bytes(connection: Connection, store: str) -> int:
    return int(connection.scalar(select(func.sum(parts.c.bytes)).where(parts.c.store == store)) or 0)


def evict(connection: Connection, store: str, budget: int) -> list[str] | None:
    """Remove the least recently used parts that nothing builds on, down to `budget` bytes.

    Returns their keys, or None if that is not possible yet. The caller then rolls back.
    """
    excess = total_bytes(connection, store) - budget
    removed = []
    idle = select(parts).where(parts.c.store == store, parts.c.used_at < Now() - GRACE_SECONDS, _IS_LEAF)
    while excess > 0:
        row = connection.execute(idle.order_by(parts.c.used_at).limit(1)).first()
        if row is None:
            return None
        remove(connection, store, [row.key])
        removed.append(row.key)
        excess -= row.bytes
    return removed


def expire(connection: Connection, store: str, max_age: float) -> None:
    """Remove what has not been used for so long, what a crash left unfinished, and stores that nobody uses."""
    age = Now() - parts.c.used_at
    due = (age > max_age) | (~parts.c.ready & (age > UNFINISHED_SECONDS))
    delete_leaves = delete(parts).where(parts.c.store == store, due, _IS_LEAF)
    while connection.execute(delete_leaves).rowcount:
        pass  # Removing a leaf may make its parent one.
    unused = select(_CHILD.c.store).group_by(_CHILD.c.store).having(func.max(_CHILD.c.used_at) < Now() - max_age)
    connection.execute(delete(parts).where(parts.c.store.in_(unused)))


def abandon(connection: Connection, store: str, keys: Collection[str]) -> list[str]:
    """Remove those of these parts that are not ready, unless others build on them. Returns their keys."""
    query = delete(parts).where(parts.c.store == store, parts.c.key.in_(keys), ~parts.c.ready, _IS_LEAF)
    removed: list[str] = []
    while leaves := connection.scalars(query.returning(parts.c.key)).all():
        removed += leaves
    return removed


def remove(connection: Connection, store: str, keys: Collection[str]) -> None:
    for some in _batched(keys):
        connection.execute(delete(parts).where(parts.c.store == store, parts.c.key.in_(some)))


def _update(
    connection: Connection, store: str, keys: Collection[str], *conditions: ColumnElement[bool], **values: Any
) -> None:
    for some in _batched(keys):
        connection.execute(
            update(parts).where(parts.c.store == store, parts.c.key.in_(some), *conditions).values(values)
        )


def _batched(keys: Collection[str]) -> Iterator[list[str]]:
    ordered = sorted(keys)
    return (ordered[start : start + QUERY_KEYS] for start in range(0, len(ordered), QUERY_KEYS))
