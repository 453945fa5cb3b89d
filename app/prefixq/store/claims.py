"""A claim: the most urgent queued jobs, together with those whose prompts begin alike."""

import math
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sqlalchemy import Connection, Text, bindparam, func, literal_column, select, type_coerce, update

from prefixq.protocol.endpoints.endpoint import Endpoint
from prefixq.protocol.endpoints.registry import ENDPOINTS
from prefixq.protocol.json_text import from_json
from prefixq.protocol.requests import Options
from prefixq.store import leases, neighbours, prompts, schema, several_prompts, shares
from prefixq.store.columns import Now, Record, among
from prefixq.store.schema import QUEUED, batches, jobs

MOST_TENANTS = 1000
ANSWERS_PER_JOB = 8
"""A claim of `size` jobs ends once it has this many times `size` answers, of which one job may have thousands."""
CLAIM_BYTES = 32 << 20
"""It also ends once its tokens and options take so much."""
OPTIONS_GROWTH = 16
"""A running job's compiled grammar takes about so many times the bytes of its text."""

_SUSPECT = jobs.c.crashes >= literal_column(str(leases.SUSPECT_CRASHES))
"""A literal, as in the condition of its index."""
_SUSPECTS = (
    select(jobs.c.pk, jobs.c.priority, jobs.c.crashes)
    .where(QUEUED, _SUSPECT, jobs.c.model_pk == bindparam("model"))
    .order_by(jobs.c.priority.desc(), jobs.c.pk)
    .limit(bindparam("limit"))
)
_QUEUED = (QUEUED, ~_SUSPECT, jobs.c.model_pk == bindparam("model"))
_AT_PRIORITY = (*_QUEUED, jobs.c.priority == bindparam("level"))
_FIRST = select(jobs.c.priority, jobs.c.tenant).where(*_QUEUED).order_by(jobs.c.priority.desc(), jobs.c.tenant).limit(1)
_NEXT_TENANT = (
    select(jobs.c.tenant).where(*_AT_PRIORITY, jobs.c.tenant > bindparam("name")).order_by(jobs.c.tenant).limit(1)
)
_OLDEST = (
    select(jobs.c.pk, jobs.c.priority, jobs.c.sort_key)
    # As a range, so that the order can only come from the index of queued jobs, and not from the primary key's.
    .where(*_AT_PRIORITY, jobs.c.tenant.between(bindparam("name"), bindparam("name")))
    .order_by(jobs.c.tenant, jobs.c.pk)
    .limit(bindparam("limit"))
)
_OPTIONS = type_coerce(jobs.c.options, Text).label("options")
"""As JSON, since neighbours mostly store the same text, which is then parsed once."""
_PROMPT = (jobs.c.pk, jobs.c.tenant, jobs.c.batch_pk, _OPTIONS, jobs.c.chunks, jobs.c.tail)
_CLAIMED = (*_PROMPT, jobs.c.id, jobs.c.url, jobs.c.priority, jobs.c.crashes, (Now() - jobs.c.created_at).label("age"))
_SIZE = func.length(jobs.c.options) * OPTIONS_GROWTH + prompts.JOB_TOKEN_BYTES


@dataclass(frozen=True, eq=False)
class ClaimedJob:
    pk: int
    id: str
    batch_id: str | None
    lease_pk: int
    """The lease that it was claimed under. Its result commits under no other."""
    tenant: str
    priority: int
    endpoint: Endpoint[Any]
    options: Options
    tokens: NDArray[np.int32]
    """Its prompts, for `several_prompts.split`. Read-only."""
    size: int
    """About the bytes that its tokens and options take while it runs."""
    suspect: bool
    """Whether it has been in so many crashes that it may be their cause."""
    submitted_at: float
    """By this process's `time.monotonic`."""


@dataclass(frozen=True, eq=False)
class Relative:
    """A job that stays queued, and shares a prefix with claimed ones."""

    salt: str | None
    first_prompt: NDArray[np.int32]


@dataclass(frozen=True)
class Claim:
    jobs: tuple[ClaimedJob, ...] = ()
    relatives: tuple[Relative, ...] = ()
    """One for each position at which queued prompts branch off from the claimed ones."""


@dataclass(frozen=True)
class QueueHead:
    """The highest priority among a model's queued jobs that are no suspects, and the tenants that have jobs there."""

    priority: int
    tenants: list[str]


def queue_head(connection: Connection, model_pk: int) -> QueueHead | None:
    """Return None if nothing is queued. It costs one index probe for each tenant, so it is fit for polling."""
    first = connection.execute(_FIRST, {"model": model_pk}).first()
    if first is None:
        return None
    tenants = [first.tenant]
    while len(tenants) < MOST_TENANTS:
        following = connection.scalar(_NEXT_TENANT, {"model": model_pk, "level": first.priority, "name": tenants[-1]})
        if following is None:
            break
        tenants.append(following)
    return QueueHead(first.priority, tenants)


def suspects_priority(connection: Connection, model_pk: int) -> int | None:
    """Return the highest priority of a queued suspect, or None if there is none."""
    suspect = connection.execute(_SUSPECTS, {"model": model_pk, "limit": 1}).first()
    return None if suspect is None else int(suspect.priority)


def is_next(priority: int | None, head: QueueHead | None) -> bool:
    """Return whether there are suspects of this priority, and no other queued job outranks them."""
    return priority is not None and (head is None or priority >= head.priority)


def claim(
    connection: Connection, lease_pk: int, model_pk: int, size: int, *, idle: bool, supplied: Collection[str] = ()
) -> Claim:
    """Put about `size` jobs of the highest priority under a lease, or up to twice that to keep a group whole.

    They are of the tenant that has used least, but for the `supplied` ones. Suspects go only to a worker that is `idle`
    and known to work, in ever smaller groups. The claim is empty if the lease has expired.
    """
    if not leases.hold(connection, lease_pk):
        return Claim()
    leases.lock_model(connection, model_pk)
    head = queue_head(connection, model_pk)
    if idle and is_next(suspects_priority(connection, model_pk), head):
        return _claim_suspects(connection, lease_pk, model_pk, size)
    if head is None or not (tenants := [tenant for tenant in head.tenants if tenant not in supplied]):
        return Claim()
    tenant = shares.next_tenant(connection, model_pk, tenants)
    parameters = {"model": model_pk, "level": head.priority, "name": tenant, "limit": size}
    oldest = connection.execute(_OLDEST, parameters).all()

    all_leases = connection.execute(select(schema.leases).where(schema.leases.c.model_pk == model_pk)).all()
    room = min(size, _fair_part(connection, model_pk, head.priority, lease_pk, all_leases, size))
    seeds = _by_preference(oldest, lease_pk, all_leases)
    chosen, relatives = _choose_around(connection, lease_pk, model_pk, seeds, room)
    if not chosen:
        return Claim()
    fitting = _oldest_that_fit(connection, chosen, size)
    if left_out := chosen - fitting.keys():
        relatives.add(min(left_out))
    return Claim(_take(connection, lease_pk, fitting), _read_relatives(connection, relatives - fitting.keys()))


def _claim_suspects(connection: Connection, lease_pk: int, model_pk: int, size: int) -> Claim:
    """Claim a group of the suspects that have been in as many crashes as the first."""
    suspects = connection.execute(_SUSPECTS, {"model": model_pk, "limit": size}).all()
    alike = [job.pk for job in suspects if job.crashes == suspects[0].crashes]
    group = alike[: leases.group_size(suspects[0].crashes)] if suspects else []
    return Claim(_take(connection, lease_pk, _oldest_that_fit(connection, group, size)))


def _fair_part(
    connection: Connection, model_pk: int, priority: int, lease_pk: int, all_leases: Sequence[Record], size: int
) -> int:
    """Return how many more jobs this worker may take, so that a small batch is spread evenly over the workers."""
    workers = len(all_leases)
    if workers == 1:
        return size
    some_queued = select(jobs.c.pk).where(*_AT_PRIORITY).limit(4 * size * workers).subquery()
    count_queued = select(func.count()).select_from(some_queued)
    queued = connection.execute(count_queued, {"model": model_pk, "level": priority}).scalar_one()
    count_held = (
        select(jobs.c.lease_pk, func.count().label("jobs"))
        .where(jobs.c.lease_pk.in_([lease.pk for lease in all_leases]), jobs.c.priority >= priority)
        .group_by(jobs.c.lease_pk)
    )
    held = {row.lease_pk: int(row.jobs) for row in connection.execute(count_held)}
    even_part = math.ceil((queued + sum(held.values())) / workers)
    return even_part - held.get(lease_pk, 0)


def _by_preference(seeds: Sequence[Record], lease_pk: int, all_leases: Sequence[Record]) -> list[Record]:
    """Put first the jobs near this worker's last claim, whose prefix it still has, and last those near another's."""
    own_key = next(lease.range_key or b"" for lease in all_leases if lease.pk == lease_pk)
    other_keys = [lease.range_key for lease in all_leases if lease.pk != lease_pk and lease.range_key]

    def distance(seed: Record) -> int:
        shared_with_others = max((neighbours.common_hashes(seed.sort_key, key) for key in other_keys), default=0)
        return shared_with_others - neighbours.common_hashes(seed.sort_key, own_key)

    return sorted(seeds, key=distance)


def _choose_around(
    connection: Connection, lease_pk: int, model_pk: int, seeds: list[Record], room: int
) -> tuple[set[int], set[int]]:
    """Return about `room` jobs, which are seeds and their neighbours, and their relatives.

    The lease keeps the last seed's sort key, for `_by_preference`.
    """
    chosen: set[int] = set()
    relatives: set[int] = set()
    range_key = None
    for seed in seeds:
        if len(chosen) >= room:
            break
        if seed.pk not in chosen:
            near, branching_off = neighbours.around(connection, model_pk, seed, room - len(chosen))
            chosen.update([seed.pk], near)
            relatives.update(branching_off)
            range_key = seed.sort_key
    if chosen:
        connection.execute(update(schema.leases).where(schema.leases.c.pk == lease_pk).values(range_key=range_key))
    return chosen, relatives


def _oldest_that_fit(connection: Connection, pks: Collection[int], size: int) -> dict[int, int]:
    """Return the oldest of these jobs with their bytes, up to the one whose bytes or answers fill the claim."""
    sizes = _within_bytes(connection, pks)
    fitting = {}
    room = size * ANSWERS_PER_JOB
    room_in_bytes = CLAIM_BYTES
    rows = connection.execute(select(jobs.c.pk, _OPTIONS).where(among(jobs.c.pk, sizes)).order_by(jobs.c.pk)).all()
    for stored, alike in groupby(rows, key=itemgetter(1)):
        # Counted on the stored fields, so that only the jobs that are taken have their options validated.
        options = from_json(stored)
        prompt_count = max(1, len(options.get("prompt_lengths", ())))
        repeated_bytes = (prompt_count - 1) * options.get("shared_length", 0) * prompts.TOKEN_BYTES
        for pk, _ in alike:
            fitting[pk] = sizes[pk] + repeated_bytes
            room -= prompt_count * options.get("n", 1)
            room_in_bytes -= fitting[pk]
            if room <= 0 or room_in_bytes <= 0:
                return fitting
    return fitting


def _within_bytes(connection: Connection, pks: Collection[int]) -> dict[int, int]:
    """Return the oldest of these jobs with their bytes, up to the one that reaches CLAIM_BYTES. It reads no more."""
    sizes = {}
    room = CLAIM_BYTES
    for pk, size in connection.execute(select(jobs.c.pk, _SIZE).where(among(jobs.c.pk, pks)).order_by(jobs.c.pk)).all():
        sizes[pk] = size
        room -= size
        if room <= 0:
            break
    return sizes


def _take(connection: Connection, lease_pk: int, sizes: Mapping[int, int]) -> tuple[ClaimedJob, ...]:
    """Put those of these jobs that are still queued under the lease, and return them, oldest first."""
    unclaimed = select(jobs.c.pk, jobs.c.status).where(among(jobs.c.pk, sizes), jobs.c.lease_pk.is_(None))
    locked = connection.execute(unclaimed.with_for_update(skip_locked=True)).all()
    queued = [pk for pk, status in locked if status == "queued"]
    take = update(jobs).where(among(jobs.c.pk, queued)).values(status="running", lease_pk=lease_pk)
    rows = sorted(connection.execute(take.returning(*_CLAIMED)).all(), key=lambda row: row.pk)
    now = time.monotonic()

    batch_pks = {row.batch_pk for row in rows if row.batch_pk is not None}
    owners = connection.execute(select(batches.c.pk, batches.c.id).where(batches.c.pk.in_(batch_pks)))
    batch_ids = {batch.pk: batch.id for batch in owners}
    return tuple(
        ClaimedJob(
            pk=row.pk,
            id=row.id,
            batch_id=batch_ids.get(row.batch_pk),
            lease_pk=lease_pk,
            tenant=row.tenant,
            priority=row.priority,
            endpoint=ENDPOINTS[row.url],
            options=options,
            tokens=np.frombuffer(packed, prompts.DTYPE),
            size=sizes[row.pk],
            suspect=row.crashes >= leases.SUSPECT_CRASHES,
            submitted_at=now - row.age,
        )
        for row, options, packed in zip(rows, _options_of(rows), prompts.unpack(connection, rows), strict=True)
    )


def _options_of(rows: Sequence[Record]) -> Iterator[Options]:
    """Yield each row's options. Neighbours that store the same ones share the object, which is frozen."""
    for stored, alike in groupby(row.options for row in rows):
        options = Options(**from_json(stored))
        for _ in alike:
            yield options


def _read_relatives(connection: Connection, pks: set[int]) -> tuple[Relative, ...]:
    rows = connection.execute(select(*_PROMPT).where(among(jobs.c.pk, _within_bytes(connection, pks)))).all()
    relatives = []
    for row, packed in zip(rows, prompts.unpack(connection, rows), strict=True):
        options = Options(**from_json(row.options))
        tokens = np.frombuffer(packed, prompts.DTYPE)
        first_prompt = next(several_prompts.split(options, tokens))
        relatives.append(Relative(salt=options.salt(row.tenant), first_prompt=first_prompt))
    return tuple(relatives)
