"""Waiting for jobs to end. However many clients wait, one query at a time asks for all of them."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

from prefixq.store import jobs, results
from prefixq.store.columns import Record
from prefixq.store.database import Database

log = logging.getLogger(__name__)

POLL_SECONDS = 0.05
HINT_SECONDS = 0.2
"""Once hints come, a query waits so long for one. Each query takes a core from the worker for a moment."""


class JobWaiter:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._futures: dict[int, set[asyncio.Future[Record | None]]] = defaultdict(set)
        self._polling: asyncio.Task[None] | None = None
        self._gets_hints = False
        self._query_is_due = asyncio.Event()
        self._to_cancel: set[int] = set()
        self._cancelling: asyncio.Task[dict[int, Record]] | None = None
        """The task that will cancel those jobs."""
        self.stopped = False

    async def wait(self, job_pk: int, seconds: float) -> Record | None:
        """Returns the job once it has ended, or None if it is still open after so many seconds, or at `stop`."""
        if self.stopped:
            return None
        future: asyncio.Future[Record | None] = asyncio.get_running_loop().create_future()
        self._futures[job_pk].add(future)
        self._query_is_due.set()  # The job's hint may have come already.
        if self._polling is None or self._polling.done():
            self._polling = asyncio.create_task(self._poll())
        try:
            return await asyncio.wait_for(future, seconds)
        except TimeoutError:
            return None
        finally:
            self._futures[job_pk].discard(future)
            if not self._futures[job_pk]:
                del self._futures[job_pk]

    def hint(self) -> None:
        """Say that a job may have ended. Any thread may. If a hint is lost, the wait only ends a little later."""
        self._gets_hints = True
        if self._polling is not None:
            with suppress(RuntimeError):  # The loop has been closed.
                self._polling.get_loop().call_soon_threadsafe(self._query_is_due.set)

    async def cancel(self, job_pk: int) -> Record:
        """Cancels the job unless it has ended, and returns it. Calls that come together share one transaction."""
        self._to_cancel.add(job_pk)
        if self._cancelling is None:
            self._cancelling = asyncio.create_task(self._cancel_soon())
        ended = await asyncio.shield(self._cancelling)
        return ended[job_pk]

    def stop(self) -> None:
        """Ends every wait, now and from now on. Call it on the event loop."""
        self.stopped = True
        for job_pk in self._futures:
            self._end_waits(job_pk, None)

    async def _poll(self) -> None:
        while self._futures:
            await self._until_query_is_due()
            try:
                ended = await asyncio.to_thread(self._ended, list(self._futures))
            except Exception:
                log.exception("jobs could not be read; trying again")
                await asyncio.sleep(1)
                continue
            for job in ended:
                self._end_waits(job.pk, job)

    async def _until_query_is_due(self) -> None:
        await asyncio.sleep(POLL_SECONDS)
        if self._gets_hints:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._query_is_due.wait(), HINT_SECONDS)
        self._query_is_due.clear()

    def _end_waits(self, job_pk: int, job: Record | None) -> None:
        for future in self._futures.get(job_pk, ()):
            if not future.done():
                future.set_result(job)

    async def _cancel_soon(self) -> dict[int, Record]:
        await asyncio.sleep(POLL_SECONDS)
        pks = self._to_cancel
        self._to_cancel = set()
        self._cancelling = None
        return await asyncio.to_thread(self._cancel, pks)

    def _cancel(self, pks: set[int]) -> dict[int, Record]:
        with self._database.write() as connection:
            results.commit(connection, dict.fromkeys(pks, results.CANCELLED))
            ended: dict[int, Record] = {}
            while page := jobs.ended(connection, pks - ended.keys()):
                ended |= {job.pk: job for job in page}
            return ended

    def _ended(self, pks: list[int]) -> Sequence[Record]:
        with self._database.read() as connection:
            return jobs.ended(connection, pks)
