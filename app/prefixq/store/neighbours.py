"""Queued jobs whose prompts begin alike, found by range scans over their sort keys."""

from collections.abc import Sequence
from itertools import pairwise

from sqlalchemy import Connection, bindparam, select

from prefixq.store import leases, prompts
from prefixq.store.columns import Record
from prefixq.store.schema import QUEUED, jobs

_NEAR = (
    select(jobs.c.pk, jobs.c.sort_key)
    .where(QUEUED, jobs.c.model_pk == bindparam("model"), jobs.c.priority == bindparam("level"))
    .where(jobs.c.crashes < leases.SUSPECT_CRASHES)
    .limit(bindparam("limit"))
)
_KEY, _BOUND = bindparam("key", type_=jobs.c.sort_key.type), bindparam("bound", type_=jobs.c.sort_key.type)
_BEFORE = _NEAR.where(jobs.c.sort_key < _KEY, jobs.c.sort_key >= _BOUND).order_by(jobs.c.sort_key.desc())
_FROM, _AFTER = (
    _NEAR.where(start, jobs.c.sort_key <= _BOUND).order_by(jobs.c.sort_key, jobs.c.pk)
    for start in (jobs.c.sort_key >= _KEY, jobs.c.sort_key > _KEY)
)


def around(connection: Connection, model_pk: int, seed: Record, room: int) -> tuple[set[int], set[int]]:
    """The seed's closest kin, to claim, and of the relatives that are left, one for each place where any part."""
    family = seed.sort_key[: prompts.HASH_BYTES]
    if not family:
        return set(), set()
    scan = {"model": model_pk, "level": seed.priority, "key": seed.sort_key, "limit": 2 * room + 1}
    before = connection.execute(_BEFORE, scan | {"bound": family}).all()
    after = connection.execute(_FROM, scan | {"bound": _last_key(family)}).all()
    near = [*reversed(before), *after]
    taken = _subtree([job.sort_key for job in near], min(len(before), len(near) - 1), room)

    # From each edge outwards, step over all that parts at one link of the key, to the first job that parts earlier.
    relatives = set()
    for edge, beyond, query in ((taken.start, taken.start - 1, _BEFORE), (taken.stop - 1, taken.stop, _AFTER)):
        job = near[beyond] if 0 <= beyond < len(near) else None
        while job is not None:
            relatives.add(job.pk)
            shared = near[edge].sort_key[: links(near[edge].sort_key, job.sort_key) * prompts.HASH_BYTES]
            ends = (shared, family) if query is _BEFORE else (_last_key(shared), _last_key(family))
            job = connection.execute(query, scan | {"key": ends[0], "bound": ends[1], "limit": 1}).first()
    return {job.pk for job in near[taken]}, relatives


def links(a: bytes, b: bytes) -> int:
    """How many hashes two sort keys have in common."""
    length = min(len(a), len(b))
    differing_bits = (int.from_bytes(a[:length]) ^ int.from_bytes(b[:length])).bit_length()
    return (8 * length - differing_bits) // (8 * prompts.HASH_BYTES)


def _last_key(prefix: bytes) -> bytes:
    return prefix.ljust(prompts.MAX_KEY_BYTES, b"\xff")


def _subtree(keys: Sequence[bytes], seed: int, room: int) -> slice:
    """Grow a range of sorted keys from `seed`, always across the stronger link, to `room` keys or up to twice that.

    It ends only at links no stronger than the weakest inside, so the questions about one document stay together.
    Where the next group would take it far beyond `room`, it ends inside that group.
    """
    if not keys:
        return slice(0, 0)
    strengths = [-1, *(links(*pair) for pair in pairwise(keys)), -1]
    start, stop, weakest = seed, seed + 1, None
    while stop - start < room + min(room // 4 + 8, room) and (link := max(strengths[start], strengths[stop])) >= 0:
        if stop - start >= room and weakest is not None and link <= weakest:
            break
        start, stop = (start, stop + 1) if strengths[stop] == link else (start - 1, stop)
        weakest = link if weakest is None else min(link, weakest)
    return slice(start, stop)
