"""What the service lacks, as one API sees it."""

from sqlalchemy.exc import DBAPIError

from prefixq.api.errors import FULL_DISKS
from prefixq.api.service import Service
from prefixq.protocol.objects import Json
from prefixq.store import overview
from prefixq.store.disk import is_disk_full

DISPATCHER_SILENCE_SECONDS = 60
MISSING = {
    "database": "The database does not answer. Start it, or check --database-url.",
    "broker": "The broker takes no messages, so jobs are kept and wait. Start Redis, or check --broker-url.",
    "dispatcher": "No dispatcher is running, so jobs are kept and wait. Start `prefixq dispatcher`.",
    "worker": "A model has no live worker, so its jobs are kept and wait. `prefixq workers` shows which.",
}
LOADING = "The worker is loading its model. Jobs are kept, and run when it has."


def readiness(service: Service) -> Json:
    """Returns the body of /readyz. An API is ready while it can accept and keep a job, whatever else is missing."""
    full_disks = {name for name, disk in service.disks.items() if name != "database" and disk.is_full()}
    try:
        checks = {"database": True} | _processes(service)
        database_is_full = service.database.disk.is_full()
    except DBAPIError as error:
        checks = {"database": False}
        database_is_full = is_disk_full(error)
    if database_is_full:
        full_disks.add("database")
        # No process can record that it lives, so none is known to be missing.
        checks = {"database": checks["database"]}
    if service.broker:
        checks["broker"] = service.broker.is_up()
    if service.worker:
        checks["worker"] = service.worker.ready()

    problems = [FULL_DISKS[name] for name in sorted(full_disks)]
    is_loading = service.worker is not None and not checks["worker"]
    explanations = MISSING | {"worker": LOADING} if is_loading else MISSING
    problems += [explanations[name] for name, passed in checks.items() if not passed]
    is_ready = checks["database"] and not database_is_full and not is_loading
    return {"status": "ready" if is_ready else "not ready", **checks, "disk": not full_disks, "problems": problems}


def _processes(service: Service) -> dict[str, bool]:
    """Returns whether a dispatcher runs, and whether a model is served and each that takes jobs has a worker."""
    with service.database.read() as connection:
        since_sweep = overview.since_sweep(connection)
        served = {model.model_pk for model in overview.served_models(connection) if model.current}
        with_worker = set(overview.models_of_workers(connection))
    return {
        "dispatcher": since_sweep is not None and since_sweep < DISPATCHER_SILENCE_SECONDS,
        "worker": bool(served) and served <= with_worker,
    }
