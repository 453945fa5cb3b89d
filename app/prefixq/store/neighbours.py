"""Queued jobs whose prompts begin alike, found by range scans over their sort keys. See `prompts.pack`."""

from collections.abc import Sequence

from sqlalchemy import Connection, bindparam, select

from prefixq.store import leases, prompts
from prefixq.store.columns import Record
from prefixq.store.schema import QUEUED, jobs

_CANDIDATES = (
    select(jobs.c.pk, jobs.c.sort_key)
    .where(QUEUED, jobs.c.model_pk == bindparam("model"), jobs.c.priority == bindparam("level"))
    .where(jobs.c.crashes < leases.SUSPECT_CRASHES)
    .limit(bindparam("limit"))
)
_KEY = bindparam("key", type_=jobs.c.sort_key.type)
_BOUND = bindparam("bound", type_=jobs.c.sort_key.type)
_BEFORE = _CANDIDATES.where(jobs.c.sort_key < _KEY, jobs.c.sort_key >= _BOUND).order_by(jobs.c.sort_key.desc())
_FROM = _CANDIDATES.where(jobs.c.sort_key >= _KEY, jobs.c.sort_key <= _BOUND).order_by(jobs.c.sort_key, jobs.c.pk)
_AFTER = _CANDIDATES.where(jobs.c.sort_key > _KEY, jobs.c.sort_key <= _BOUND).order_by(jobs.c.sort_key, jobs.c.pk)


def around(connection: Connection, model_pk: int, seed: Record, room: int) -> tuple[set[int], set[int]]:
    """Return about `room` queued jobs that share most with the seed, and the relatives that this leaves behind.

    There is one relative for each position at which other queued prompts branch off from those jobs.
    """
    first_hash = seed.sort_key[: prompts.HASH_BYTES]
    if not first_hash:
        return set(), set()
    lowest_key = first_hash
    highest_key = _last_key_under(first_hash)
    queue = {"model": model_pk, "level": seed.priority}
    scan = queue | {"key": seed.sort_key, "limit": 2 * room + 1}
    before = connection.execute(_BEFORE, scan | {"bound": lowest_key}).all()
    after = connection.execute(_FROM, scan | {"bound": highest_key}).all()
    near = [*reversed(before), *after]
    seed_index = min(len(before), len(near) - 1)
    taken = _subtree([sort_key for _, sort_key in near], seed_index, room)

    # From each edge outwards, skip all jobs that branch off at the same position as the last relative.
    relatives = set()
    job = near[taken.start - 1] if taken.start > 0 else None
    while job is not None:
        relatives.add(job.pk)
        shared = _common_prefix(near[taken.start].sort_key, job.sort_key)
        job = connection.execute(_BEFORE, queue | {"key": shared, "bound": lowest_key, "limit": 1}).first()
    job = near[taken.stop] if taken.stop < len(near) else None
    while job is not None:
        relatives.add(job.pk)
        last_sharing = _last_key_under(_common_prefix(near[taken.stop - 1].sort_key, job.sort_key))
        job = connection.execute(_AFTER, queue | {"key": last_sharing, "bound": highest_key, "limit": 1}).first()
    return {pk for pk, _ in near[taken]}, relatives


def common_hashes(a: bytes, b: bytes) -> int:
    """Return the number of leading hashes that two sort keys have in common."""
    length = min(len(a), len(b))
    difference = int.from_bytes(a[:length]) ^ int.from_bytes(b[:length])
    equal_leading_bits = 8 * length - difference.bit_length()
    return equal_leading_bits // (8 * prompts.HASH_BYTES)


def _common_prefix(a: bytes, b: bytes) -> bytes:
    return a[: common_hashes(a, b) * prompts.HASH_BYTES]


def _last_key_under(prefix: bytes) -> bytes:
    return prefix.ljust(prompts.MAX_KEY_BYTES, b"\xff")


def _subtree(keys: Sequence[bytes], seed_index: int, room: int) -> slice:
    """Grow a range of sorted keys from the seed, always towards the neighbour that shares more, to `room` keys.

    It grows on while the next neighbour shares more than some pair inside does, so that the questions about one
    document stay together. It stops inside such a group only if that would take it far beyond `room`.
    """
    if not keys:
        return slice(0, 0)

    def shared_across(edge: int) -> int:
        """Return what the keys on both sides of this index have in common, and -1 where there is no such pair."""
        return common_hashes(keys[edge - 1], keys[edge]) if 0 < edge < len(keys) else -1

    most_keys = room + min(room // 4 + 8, room)
    start = seed_index
    stop = seed_index + 1
    shared_before = shared_across(start)
    shared_after = shared_across(stop)
    least_inside = prompts.MAX_KEY_BYTES  # More than any pair can share.
    while stop - start < most_keys:
        next_shared = max(shared_before, shared_after)
        is_full = stop - start >= room and stop - start > 1
        if next_shared < 0 or (is_full and next_shared <= least_inside):
            break
        if shared_after == next_shared:
            stop += 1
            shared_after = shared_across(stop)
        else:
            start -= 1
            shared_before = shared_across(start)
        least_inside = min(least_inside, next_shared)
    return slice(start, stop)
