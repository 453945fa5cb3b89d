"""The API's metrics. Those of the queue come from the database, so all replicas report the same: take their max."""

import time
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from sqlalchemy.exc import DBAPIError
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from prefixq.store import overview, webhooks
from prefixq.store.database import Database
from prefixq.store.schema import ENDED_JOB


class QueueMetrics(Collector):
    def __init__(self, database: Database) -> None:
        self._database = database

    def collect(self) -> Iterator[Metric]:
        """Yields only `prefixq_database_up` while the database does not answer."""
        try:
            families = list(self._read())
        except DBAPIError:
            families = []
        yield GaugeMetricFamily("prefixq_database_up", "Whether the database answers.", bool(families))
        yield from families

    def _read(self) -> Iterator[Metric]:
        with self._database.read() as connection:
            models = overview.served_models(connection)
            workers = overview.workers(connection)
            jobs = overview.open_jobs(connection)
            batches = overview.open_batches(connection)
            since_sweep = overview.since_sweep(connection)
            backlog = overview.longest_unprepared(connection)
            undelivered = webhooks.undelivered(connection)

        depth = GaugeMetricFamily("prefixq_queue_jobs", "Jobs that have not ended.", labels=["model", "state"])
        oldest = GaugeMetricFamily("prefixq_queue_oldest_age_seconds", "Of the oldest of them.", labels=["model"])
        deadline = GaugeMetricFamily("prefixq_queue_deadline_seconds", "Until a batch first expires.", labels=["model"])
        live = GaugeMetricFamily("prefixq_workers", "Workers with a current lease.", labels=["model"])
        stranded = GaugeMetricFamily("prefixq_stranded_jobs", "Open jobs whose file no worker has.", labels=["model"])
        ended = CounterMetricFamily("prefixq_jobs", "Jobs that have ended.", labels=["model", "outcome"])
        lost = CounterMetricFamily("prefixq_lost_leases", "Workers that crashed or fell silent.", labels=["model"])

        with_worker = {worker.model_pk for worker in workers}
        for name in {model.name for model in models}:
            # A name has a version for each file that has served it.
            versions = [model for model in models if model.name == name]
            version_pks = {model.model_pk for model in versions}
            own_jobs = [row for row in jobs if row.model_pk in version_pks]
            own_batches = [row for row in batches if row.model_pk in version_pks]

            not_yet_queued = sum(int(row.unprepared) for row in own_batches)
            queued = sum(row.jobs for row in own_jobs if row.status != "running")
            running = sum(row.jobs for row in own_jobs if row.status == "running")
            depth.add_metric([name, "queued"], not_yet_queued + queued)
            depth.add_metric([name, "running"], running)
            oldest.add_metric([name], max((row.age for row in own_jobs), default=0))
            deadlines = [row.deadline for row in own_batches if row.deadline is not None]
            if deadlines:
                deadline.add_metric([name], min(deadlines))
            live.add_metric([name], sum(worker.model_pk in version_pks for worker in workers))
            stranded.add_metric([name], sum(row.jobs for row in own_jobs if row.model_pk not in with_worker))
            for outcome in ENDED_JOB:
                ended.add_metric([name, outcome], sum(getattr(model, outcome) for model in versions))
            lost.add_metric([name], sum(model.lost_leases for model in versions))
        yield from (depth, oldest, deadline, live, stranded, ended, lost)
        silence = float("inf") if since_sweep is None else since_sweep
        yield GaugeMetricFamily("prefixq_dispatcher_silence_seconds", "Since a dispatcher last swept.", silence)
        yield GaugeMetricFamily("prefixq_dispatcher_backlog_seconds", "The longest wait for a dispatcher.", backlog)
        yield GaugeMetricFamily("prefixq_undelivered_webhooks", "Of batches that have ended.", undelivered)


class CountRequests:
    """Middleware that counts and times requests by their route's pattern, so that no made-up path becomes a label."""

    def __init__(self, app: ASGIApp, registry: CollectorRegistry) -> None:
        self._app = app
        self._count = Counter("prefixq_http_requests", "Requests.", ["method", "route", "status"], registry=registry)
        self._seconds = Histogram(
            "prefixq_http_request_seconds", "Until the response ends.", ["route"], registry=registry
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = time.monotonic()
        status = 500

        async def send_and_note_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, send_and_note_status)
        finally:
            if scope["type"] == "http":
                route = getattr(scope.get("route"), "path", "other")
                method = scope["method"] if scope["method"] in ("GET", "POST", "DELETE") else "other"
                self._count.labels(method, route, status).inc()
                self._seconds.labels(route).observe(time.monotonic() - started)
