"""Waiting for jobs to end. However many clients wait, one query at a time asks for all of them."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Sequence

from prefixq.store import jobs
from prefixq.store.columns import Record
from prefixq.store.database import Database

log = logging.getLogger(__name__)

POLL_SECONDS = 0.05


class JobWaiter:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._futures: dict[int, set[asyncio.Future[Record]]] = defaultdict(set)
        self._polling: asyncio.Task[None] | None = None

    async def wait(self, job_pk: int, seconds: float) -> Record | None:
        """Returns the job once it has ended, or None if it is still open after so many seconds."""
        future: asyncio.Future[Record] = asyncio.get_running_loop().create_future()
        self._futures[job_pk].add(future)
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

    async def _poll(self) -> None:
        while self._futures:
            await asyncio.sleep(POLL_SECONDS)
            try:
                ended = await asyncio.to_thread(self._ended, list(self._futures))
            except Exception:
                log.exception("jobs could not be read; trying again")
                await asyncio.sleep(1)
                continue
            for job in ended:
                for future in self._futures.get(job.pk, ()):
                    if not future.done():
                        future.set_result(job)

    def _ended(self, pks: list[int]) -> Sequence[Record]:
        with self._database.read() as connection:
            return jobs.ended(connection, pks)
