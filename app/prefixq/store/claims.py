"""A claim: the most urgent jobs together with their neighbours in the prefix tree."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, bindparam, func, select, update

from prefixq.store import leases, neighbours, prompts, shares
from prefixq.store.columns import Now, Record
from prefixq.store.schema import QUEUED, batches, jobs
from prefixq.store.schema import leases as leases_table

MOST_TENANTS = 1000
DEFAULT_ANSWER_TOKENS = 256
ANSWERS_PER_JOB = 8
"""A claim of `size` jobs ends once it has this many times `size` answers, of which one job may have thousands."""

_QUEUED = (QUEUED, jobs.c.model_pk == bindparam("model"))
_AT_LEVEL = (*_QUEUED, jobs.c.priority == bindparam("level"))
_FIRST = select(jobs.c.priority, jobs.c.tenant).where(*_QUEUED).order_by(jobs.c.priority.desc(), jobs.c.tenant).limit(1)
_NEXT_TENANT = (
    select(jobs.c.tenant).where(*_AT_LEVEL, jobs.c.tenant > bindparam("name")).order_by(jobs.c.tenant).limit(1)
)
_OLDEST = (
    select(jobs.c.pk, jobs.c.priority, jobs.c.sort_key, jobs.c.crashes)
    # As a range, so that the order can only come from the index of queued jobs, and not from the primary key's.
    .where(*_AT_LEVEL, jobs.c.tenant.between(bindparam("name"), bindparam("name")))
    .order_by(jobs.c.tenant, jobs.c.pk)
    .limit(bindparam("limit"))
)
_PROMPT = (jobs.c.pk, jobs.c.tenant, jobs.c.batch_pk, jobs.c.options, jobs.c.chunks, jobs.c.tail)
_CLAIMED = (*_PROMPT, jobs.c.id, jobs.c.url, jobs.c.priority, jobs.c.crashes, (Now() - jobs.c.created_at).label("age"))


@dataclass(frozen=True)
class Prompt:
    tenant: str
    options: dict[str, Any]
    tokens: bytes


@dataclass(frozen=True)
class ClaimedJob(Prompt):
    pk: int
    id: str
    batch_id: str | None
    url: str
    priority: int
    suspect: bool
    age: float
    """Seconds from its submission to the claim."""


@dataclass(frozen=True)
class Claim:
    jobs: list[ClaimedJob]
    relatives: list[Prompt]
    """Some jobs that stay queued: one for each place where any part from the claimed ones."""
    passed_over_suspects: bool = False


@dataclass(frozen=True)
class Front:
    """The queue's highest priority, and the tenants that have jobs there."""

    priority: int
    tenants: list[str]


def front(connection: Connection, model_pk: int) -> Front | None:
    """A cheap look at the queue, for polling: an index probe for each tenant."""
    if (first := connection.execute(_FIRST, {"model": model_pk}).first()) is None:
        return None
    tenants, level = [first.tenant], {"model": model_pk, "level": first.priority}
    while len(tenants) < MOST_TENANTS and (name := connection.scalar(_NEXT_TENANT, level | {"name": tenants[-1]})):
        tenants.append(name)
    return Front(first.priority, tenants)


def claim(connection: Connection, lease_pk: int, model_pk: int, size: int, *, idle: bool) -> Claim:
    """Take about `size` jobs of the highest priority, or up to twice that to avoid cutting a group.

    Jobs that are suspected of crashing workers are claimed by an idle worker only, in ever smaller groups.
    """
    if not leases.hold(connection, lease_pk):
        return Claim([], [])
    leases.lock_model(connection, model_pk)
    if (queue := front(connection, model_pk)) is None:
        return Claim([], [])
    tenant, start = shares.next_turn(connection, model_pk, queue.tenants)
    seeds = list(
        connection.execute(_OLDEST, {"model": model_pk, "level": queue.priority, "name": tenant, "limit": size})
    )
    if seeds and seeds[0].crashes >= leases.SUSPECT_CRASHES:
        alike = [seed.pk for seed in seeds if seed.crashes == seeds[0].crashes and idle]
        group = _oldest_that_fit(connection, set(alike[: leases.group_size(seeds[0].crashes)]), size)
        return Claim(_take(connection, lease_pk, group), [], not idle)

    others = connection.execute(select(leases_table).where(leases_table.c.model_pk == model_pk)).all()
    room = min(size, _own_part(connection, model_pk, queue.priority, lease_pk, others, size))
    chosen: set[int] = set()
    relatives: set[int] = set()
    for seed in _by_preference(seeds, lease_pk, others):
        if len(chosen) < room and seed.pk not in chosen and seed.crashes < leases.SUSPECT_CRASHES:
            taken, left = neighbours.around(connection, model_pk, seed, room - len(chosen))
            chosen, relatives, range_key = chosen | {seed.pk, *taken}, relatives | left, seed.sort_key
    if not chosen:
        return Claim([], [])
    connection.execute(update(leases_table).where(leases_table.c.pk == lease_pk).values(range_key=range_key))
    fitting = _oldest_that_fit(connection, chosen, size)
    chosen, relatives = fitting, relatives | set(sorted(chosen - fitting)[:1])
    claimed = _take(connection, lease_pk, chosen)
    if len(queue.tenants) > 1:
        shares.charge(connection, model_pk, tenant, start, _work(claimed))
    rows = connection.execute(select(*_PROMPT).where(jobs.c.pk.in_(relatives - chosen))).all()
    unpacked = zip(rows, prompts.unpack(connection, rows), strict=True)
    return Claim(claimed, [Prompt(row.tenant, row.options, tokens) for row, tokens in unpacked])


def _own_part(
    connection: Connection, model_pk: int, level: int, lease_pk: int, all_leases: Sequence[Record], size: int
) -> int:
    """How many more jobs a worker may take, so that those of a small batch are spread evenly."""
    if len(all_leases) == 1:
        return size
    some = select(jobs.c.pk).where(*_AT_LEVEL).limit(4 * size * len(all_leases)).subquery()
    queued = connection.execute(
        select(func.count()).select_from(some), {"model": model_pk, "level": level}
    ).scalar_one()
    running = select(jobs.c.lease_pk, func.count().label("jobs")).group_by(jobs.c.lease_pk)
    running = running.where(jobs.c.lease_pk.in_([lease.pk for lease in all_leases]), jobs.c.priority >= level)
    held = {row.lease_pk: int(row.jobs) for row in connection.execute(running)}
    return -(-(queued + sum(held.values())) // len(all_leases)) - held.get(lease_pk, 0)


def _by_preference(seeds: list[Record], lease_pk: int, all_leases: Sequence[Record]) -> list[Record]:
    """First those near this worker's last claim, whose prefix it still has, and last those near another's."""
    own = next(lease.range_key or b"" for lease in all_leases if lease.pk == lease_pk)
    others = [lease.range_key for lease in all_leases if lease.pk != lease_pk and lease.range_key]

    def distance(seed: Record) -> int:
        theirs = max((neighbours.links(seed.sort_key, key) for key in others), default=0)
        return theirs - neighbours.links(seed.sort_key, own)

    return sorted(seeds, key=distance)


def _oldest_that_fit(connection: Connection, pks: set[int], size: int) -> set[int]:
    fitting, room = set(), size * ANSWERS_PER_JOB
    with connection.execute(select(jobs.c.pk, jobs.c.options).where(jobs.c.pk.in_(pks)).order_by(jobs.c.pk)) as rows:
        for row in rows:
            fitting.add(row.pk)
            if (room := room - _answers(row.options)) <= 0:
                break
    return fitting


def _take(connection: Connection, lease_pk: int, pks: set[int]) -> list[ClaimedJob]:
    free = select(jobs.c.pk).where(jobs.c.pk.in_(pks), jobs.c.lease_pk.is_(None)).with_for_update(skip_locked=True)
    queued = [row.pk for row in connection.execute(free.add_columns(jobs.c.status)) if row.status == "queued"]
    take = update(jobs).where(jobs.c.pk.in_(queued)).values(status="running", lease_pk=lease_pk)
    rows = sorted(connection.execute(take.returning(*_CLAIMED)), key=lambda row: row.pk)
    owners = select(batches.c.pk, batches.c.id).where(batches.c.pk.in_({row.batch_pk for row in rows} - {None}))
    batch_ids = {batch.pk: batch.id for batch in connection.execute(owners)}
    return [
        ClaimedJob(
            **{name: getattr(row, name) for name in ("tenant", "options", "pk", "id", "url", "priority", "age")},
            tokens=tokens,
            batch_id=batch_ids.get(row.batch_pk),
            suspect=row.crashes >= leases.SUSPECT_CRASHES,
        )
        for row, tokens in zip(rows, prompts.unpack(connection, rows), strict=True)
    ]


def _work(claimed: list[ClaimedJob]) -> int:
    """Roughly the tokens that these will take: their prompts' distinct chunks, and their answers."""
    chunks = {chunk for job in claimed for chunk in prompts.pieces(job.tokens, prompts.CHUNK_BYTES)}
    return sum(map(len, chunks)) // 4 + sum(_answer_tokens(job.options) for job in claimed)


def _answers(options: dict[str, Any]) -> int:
    return int(options.get("n", 1) * max(1, len(options.get("prompt_lengths", ()))))


def _answer_tokens(options: dict[str, Any]) -> int:
    return int(_answers(options) * options.get("max_tokens", DEFAULT_ANSWER_TOKENS))
