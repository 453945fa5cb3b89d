"""A claim: the most urgent jobs together with their neighbours in the prefix tree, found by range scans."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from os.path import commonprefix
from typing import Any

from sqlalchemy import Connection, bindparam, literal_column, select, update

from prefixq.store import leases, prompts
from prefixq.store.columns import Record
from prefixq.store.tables import jobs

# A literal, because planners only use a partial index whose condition they can see.
_QUEUED = (jobs.c.status == literal_column("'queued'"), jobs.c.model_pk == bindparam("model"))
_MOST_URGENT = (
    select(jobs.c.pk, jobs.c.priority, jobs.c.sort_key, jobs.c.crashes)
    .where(*_QUEUED)
    .order_by(jobs.c.priority.desc(), jobs.c.pk)
    .limit(bindparam("limit"))
)
_NEAR = (
    select(jobs.c.pk, jobs.c.sort_key)
    .where(*_QUEUED, jobs.c.priority == bindparam("level"), jobs.c.crashes < leases.SUSPECT_CRASHES)
    .limit(bindparam("limit"))
)
_KEY, _BOUND = bindparam("key", type_=jobs.c.sort_key.type), bindparam("bound", type_=jobs.c.sort_key.type)
_BEFORE = _NEAR.where(jobs.c.sort_key < _KEY, jobs.c.sort_key >= _BOUND).order_by(jobs.c.sort_key.desc())
_FROM = _NEAR.where(jobs.c.sort_key >= _KEY, jobs.c.sort_key <= _BOUND).order_by(jobs.c.sort_key, jobs.c.pk)


@dataclass(frozen=True)
class ClaimedJob:
    pk: int
    id: str
    url: str
    priority: int
    suspect: bool
    options: dict[str, Any]
    tokens: bytes


def top_priority(connection: Connection, model_pk: int) -> int | None:
    """A cheap look at the queue, for polling."""
    job = connection.execute(_MOST_URGENT, {"model": model_pk, "limit": 1}).first()
    return None if job is None else int(job.priority)


def claim(connection: Connection, lease_pk: int, model_pk: int, size: int, *, idle: bool) -> list[ClaimedJob]:
    """Take about `size` jobs of the highest priority, or up to three times that to avoid cutting a group.

    A job suspected of crashing workers is claimed alone, and only by an idle worker.
    """
    seeds = connection.execute(_MOST_URGENT, {"model": model_pk, "limit": size}).all()
    if not seeds or not leases.hold(connection, lease_pk):
        return []
    chosen: set[int] = set()
    if seeds[0].crashes >= leases.SUSPECT_CRASHES:
        chosen = {seeds[0].pk} if idle else set()
    else:
        for seed in seeds:
            if len(chosen) >= size or seed.priority != seeds[0].priority:
                break
            if seed.pk not in chosen and seed.crashes < leases.SUSPECT_CRASHES:
                chosen |= {seed.pk, *_neighbours(connection, model_pk, seed, size)}

    free = select(jobs.c.pk).where(jobs.c.pk.in_(chosen), jobs.c.status == "queued").with_for_update(skip_locked=True)
    taken = (
        update(jobs).where(jobs.c.pk.in_(connection.scalars(free).all())).values(status="running", lease_pk=lease_pk)
    )
    columns = ("pk", "id", "batch_pk", "url", "priority", "crashes", "options", "chunks", "tail")
    rows = sorted(connection.execute(taken.returning(*(jobs.c[name] for name in columns))), key=lambda row: row.pk)
    return [
        ClaimedJob(row.pk, row.id, row.url, row.priority, row.crashes >= leases.SUSPECT_CRASHES, row.options, tokens)
        for row, tokens in zip(rows, prompts.unpack(connection, rows), strict=True)
    ]


def _neighbours(connection: Connection, model_pk: int, seed: Record, room: int) -> list[int]:
    """Jobs whose prompts begin like the seed's, the closest kin first."""
    family = seed.sort_key[: prompts.HASH_BYTES]
    if not family:
        return []
    scan = {"model": model_pk, "level": seed.priority, "key": seed.sort_key, "limit": 2 * room}
    before = connection.execute(_BEFORE, scan | {"bound": family}).all()
    after = connection.execute(_FROM, scan | {"bound": family.ljust(prompts.MAX_KEY_BYTES, b"\xff")}).all()
    near = [*reversed(before), *after]
    return [job.pk for job in near[subtree_around([job.sort_key for job in near], len(before), room)]]


def subtree_around(keys: Sequence[bytes], seed: int, room: int) -> slice:
    """Grow a range of sorted keys from `seed`, always across the stronger link, to `room` keys or up to twice that.

    It ends only at links no stronger than the weakest inside, so the questions about one document stay together.
    """
    links = [-1, *(len(commonprefix(pair)) // prompts.HASH_BYTES for pair in pairwise(keys)), -1]  # noqa: RUF071
    start, stop, weakest = seed, min(seed + 1, len(keys)), None
    while keys and stop - start < 2 * room and (link := max(links[start], links[stop])) >= 0:
        if stop - start >= room and weakest is not None and link <= weakest:
            break
        start, stop = (start, stop + 1) if links[stop] == link else (start - 1, stop)
        weakest = link if weakest is None else min(link, weakest)
    return slice(start, stop)
