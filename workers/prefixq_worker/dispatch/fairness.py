"""Whose slice runs next: the highest priority first, and then the tenant that has used least."""

import threading
from collections.abc import Collection, Iterable, Iterator

from prefixq_worker.dispatch.task import Task

PATIENCE_SECONDS = 1.0
"""A slice of a batch that takes longer goes on in the background, and another starts beside it."""
POLL_SECONDS = 0.05
MOST_RUNNING = 4
MOST_RUNNING_FOR_TENANT = 2


class Shares:
    """What each tenant has used of one dispatcher, by start-time fair queueing. Any thread may use it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._used: dict[str, float] = {}
        self._clock = 0.0
        """No tenant counts as having used less, so idle time earns no credit."""

    def in_turn(self, waiting: Iterable[tuple[int, list[str]]], tasks: Collection[Task]) -> Iterator[tuple[int, str]]:
        """Yield the priorities and tenants that may start a slice beside these tasks, in the order of their turns.

        `waiting` has the tenants at each priority, from the highest down. No slice waits for a less urgent one.
        """
        running = [task for task in tasks if task.is_running and not task.is_stalled]
        for priority, tenants in waiting:
            busy_tenants = [task.tenant for task in running if task.priority >= priority]
            if len(busy_tenants) >= MOST_RUNNING:
                return
            for tenant in sorted(tenants, key=self._used_by):
                if busy_tenants.count(tenant) < MOST_RUNNING_FOR_TENANT:
                    yield priority, tenant

    def begin(self, tenant: str) -> None:
        """Note that it is this tenant's turn."""
        with self._lock:
            self._clock = self._used_by(tenant)
            self._used[tenant] = self._clock

    def charge(self, tenant: str, slices: float) -> None:
        """Add to what a tenant has used, whose turn has begun."""
        with self._lock:
            self._used[tenant] += slices

    def _used_by(self, tenant: str) -> float:
        return max(self._used.get(tenant, 0.0), self._clock)


def wait_for_any(tasks: Collection[Task]) -> bool:
    """Wait briefly for a slice in the background. Returns False if there is none that may soon end."""
    for task in tasks:
        if task.is_running and not task.is_stalled:
            task.wait(POLL_SECONDS)
            return True
    return False
