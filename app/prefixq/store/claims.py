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
_AFTER = _FROM.where(jobs.c.sort_key > _KEY)


@dataclass(frozen=True)
class ClaimedJob:
    pk: int
    id: str
    url: str
    priority: int
    suspect: bool
    options: dict[str, Any]
    tokens: bytes


@dataclass(frozen=True)
class Claim:
    jobs: list[ClaimedJob]
    relatives: list[tuple[dict[str, Any], bytes]]
    """The options and tokens of some jobs that stay queued: one for each place where any part from the claimed ones."""


def top_priority(connection: Connection, model_pk: int) -> int | None:
    """A cheap look at the queue, for polling."""
    job = connection.execute(_MOST_URGENT, {"model": model_pk, "limit": 1}).first()
    return None if job is None else int(job.priority)


def claim(connection: Connection, lease_pk: int, model_pk: int, size: int, *, idle: bool) -> Claim:
    """Take about `size` jobs of the highest priority, or up to three times that to avoid cutting a group.

    A job suspected of crashing workers is claimed alone, and only by an idle worker.
    """
    seeds = connection.execute(_MOST_URGENT, {"model": model_pk, "limit": size}).all()
    if not seeds or not leases.hold(connection, lease_pk):
        return Claim([], [])
    chosen: set[int] = set()
    relatives: set[int] = set()
    if seeds[0].crashes >= leases.SUSPECT_CRASHES:
        chosen = {seeds[0].pk} if idle else set()
    else:
        for seed in seeds:
            if len(chosen) >= size or seed.priority != seeds[0].priority:
                break
            if seed.pk not in chosen and seed.crashes < leases.SUSPECT_CRASHES:
                taken, left = _neighbours(connection, model_pk, seed, size)
                chosen |= {seed.pk, *taken}
                relatives |= left

    free = select(jobs.c.pk).where(jobs.c.pk.in_(chosen), jobs.c.status == "queued").with_for_update(skip_locked=True)
    take = update(jobs).where(jobs.c.pk.in_(connection.scalars(free).all())).values(status="running", lease_pk=lease_pk)
    columns = ("pk", "id", "batch_pk", "url", "priority", "crashes", "options", "chunks", "tail")
    returned = [jobs.c[name] for name in columns]
    rows = sorted(connection.execute(take.returning(*returned)), key=lambda row: row.pk)
    claimed = [
        ClaimedJob(row.pk, row.id, row.url, row.priority, row.crashes >= leases.SUSPECT_CRASHES, row.options, tokens)
        for row, tokens in zip(rows, prompts.unpack(connection, rows), strict=True)
    ]
    rows = list(connection.execute(select(*returned).where(jobs.c.pk.in_(relatives - chosen))))
    return Claim(claimed, list(zip((row.options for row in rows), prompts.unpack(connection, rows), strict=True)))


def _neighbours(connection: Connection, model_pk: int, seed: Record, room: int) -> tuple[set[int], set[int]]:
    """Jobs whose prompts begin like the seed's: the closest kin, to claim, and the relatives that are left."""
    family = seed.sort_key[: prompts.HASH_BYTES]
    if not family:
        return set(), set()
    scan = {"model": model_pk, "level": seed.priority, "key": seed.sort_key, "limit": 2 * room}
    before = connection.execute(_BEFORE, scan | {"bound": family}).all()
    after = connection.execute(_FROM, scan | {"bound": _last_key(family)}).all()
    near = [*reversed(before), *after]
    taken = subtree_around([job.sort_key for job in near], len(before), room)

    # From each edge outwards, step over all that parts at one link of the key, to the first job that parts earlier.
    relatives = set()
    for edge, beyond, query in ((taken.start, taken.start - 1, _BEFORE), (taken.stop - 1, taken.stop, _AFTER)):
        job = near[beyond] if 0 <= beyond < len(near) else None
        while job is not None:
            relatives.add(job.pk)
            shared = near[edge].sort_key[: _links(near[edge].sort_key, job.sort_key) * prompts.HASH_BYTES]
            ends = (shared, family) if query is _BEFORE else (_last_key(shared), _last_key(family))
            job = connection.execute(query, scan | {"key": ends[0], "bound": ends[1], "limit": 1}).first()
    return {job.pk for job in near[taken]}, relatives


def _last_key(prefix: bytes) -> bytes:
    return prefix.ljust(prompts.MAX_KEY_BYTES, b"\xff")


def _links(*keys: bytes) -> int:
    return len(commonprefix(keys)) // prompts.HASH_BYTES  # noqa: RUF071


def subtree_around(keys: Sequence[bytes], seed: int, room: int) -> slice:
    """Grow a range of sorted keys from `seed`, always across the stronger link, to `room` keys or up to twice that.

    It ends only at links no stronger than the weakest inside, so the questions about one document stay together.
    """
    links = [-1, *(_links(*pair) for pair in pairwise(keys)), -1]
    start, stop, weakest = seed, min(seed + 1, len(keys)), None
    while keys and stop - start < 2 * room and (link := max(links[start], links[stop])) >= 0:
        if stop - start >= room and weakest is not None and link <= weakest:
            break
        start, stop = (start, stop + 1) if links[stop] == link else (start - 1, stop)
        weakest = link if weakest is None else min(link, weakest)
    return slice(start, stop)
