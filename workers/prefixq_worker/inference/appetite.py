"""Whose jobs a worker lacks. The engine shares its steps fairly, as long as each tenant has some waiting in it."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from prefixq.store.claims import ClaimedJob, QueueHead

CLAIM_JOBS = 256
CONTENDED_CLAIM_JOBS = 32
"""While several tenants compete, claims are small, so that many of them can have jobs in the engine."""
LOW_WATER = 1 / 4
"""A tenant's next claim is made when less than this part of one waits in the engine, so that it never runs dry."""
MOST_SUPPLIED_TENANTS = 32
"""Further ones wait for their turn in the queue."""
MOST_TENANT_BYTES = 128 << 20
MOST_BYTES = 1 << 30
"""No claim is made for a tenant, or for any, while its jobs' tokens and options in the engine take so much."""


class Appetite(NamedTuple):
    size: int
    supplied: frozenset[str]
    """The tenants that have enough jobs in the engine."""


def appetite(
    head: QueueHead, jobs: Sequence[ClaimedJob], waiting: Sequence[ClaimedJob], least_waiting: int
) -> Appetite | None:
    """Return None if nothing is to be claimed.

    `jobs` are the engine's, and `waiting` has one for each answer that waits there. `least_waiting` is the low water of
    an engine that starts jobs so fast that the usual one is too low.
    """
    tenants = {job.tenant for job in jobs if job.priority == head.priority}.union(head.tenants)
    least_waiting //= len(tenants)
    size = CLAIM_JOBS if len(tenants) == 1 else max(CONTENDED_CLAIM_JOBS, least_waiting)
    low_water = max(size * LOW_WATER, least_waiting)

    waiting_answers = Counter(job.tenant for job in waiting if job.priority >= head.priority)
    held_bytes: Counter[str] = Counter()
    for job in jobs:
        if job.priority >= head.priority:
            held_bytes[job.tenant] += job.size
    supplied = {tenant for tenant, count in waiting_answers.items() if count >= low_water}
    supplied |= {tenant for tenant, held in held_bytes.items() if held >= MOST_TENANT_BYTES}

    more_urgent = sum(job.priority > head.priority for job in waiting)
    is_full = len(supplied) >= MOST_SUPPLIED_TENANTS or held_bytes.total() >= MOST_BYTES
    if is_full or more_urgent >= low_water or supplied.issuperset(head.tenants):
        return None
    return Appetite(size, frozenset(supplied))
