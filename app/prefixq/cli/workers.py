"""`prefixq workers`"""

import json
from typing import TYPE_CHECKING, Annotated, Any

import typer

from prefixq.cli import options
from prefixq.cli.failure import fail, reporting_failures
from prefixq.cli.groups import with_groups
from prefixq.cli.terminal import print_columns
from prefixq.times import ago

if TYPE_CHECKING:
    from sqlalchemy import Connection

HEADINGS = ("model", "fingerprint", "new jobs", "open jobs", "worker", "its jobs")


@with_groups
def workers(
    storage: options.Storage,
    retire: Annotated[
        str | None, typer.Option("--retire", metavar="NAME", help="Take no new jobs for a model.")
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """List the models, their live workers and their open jobs."""
    from prefixq.store import models, overview

    with reporting_failures(), storage.open_database().write() as connection:
        if retire is not None and not models.retire(connection, retire):
            fail(f"no model called {retire!r} takes jobs; `prefixq workers` lists them")
        active = _active_models(connection)
        since_sweep = overview.since_sweep(connection)
    if as_json:
        typer.echo(json.dumps({"models": active, "seconds_since_sweep": since_sweep}))
        return
    rows = []
    for model in active:
        about = (model["model"], model["fingerprint"], "yes" if model["takes_new_jobs"] else "no", model["open_jobs"])
        for worker in model["workers"] or [{"name": "none", "jobs": 0}]:
            rows.append((*about, worker["name"], worker["jobs"]))
    print_columns(HEADINGS, rows)
    typer.echo("No dispatcher has ever run." if since_sweep is None else f"A dispatcher last swept {ago(since_sweep)}.")


def _active_models(connection: "Connection") -> list[dict[str, Any]]:
    """Returns the models that take new jobs, have open jobs or have a worker, as --json prints them."""
    from prefixq.protocol.objects import system_fingerprint
    from prefixq.store import overview

    live_workers = overview.workers(connection)
    open_jobs = overview.open_jobs(connection)
    open_batches = overview.open_batches(connection)
    active = []
    for model in overview.served_models(connection):
        queued = sum(row.jobs for row in open_jobs if row.model_pk == model.model_pk)
        not_yet_queued = sum(int(row.unprepared) for row in open_batches if row.model_pk == model.model_pk)
        own_workers = [{"name": row.worker, "jobs": row.jobs} for row in live_workers if row.model_pk == model.model_pk]
        if model.current or queued or not_yet_queued or own_workers:
            active.append(
                {
                    "model": model.name,
                    "fingerprint": system_fingerprint(model.fingerprint),
                    "takes_new_jobs": model.current,
                    "open_jobs": queued + not_yet_queued,
                    "workers": own_workers,
                }
            )
    return active
