"""`prefixq workers`"""

import json
from typing import Annotated, Any

import typer

from prefixq.cli import options
from prefixq.cli.failure import fail, reporting_failures
from prefixq.cli.groups import with_groups
from prefixq.cli.terminal import ago, print_columns


@with_groups
def workers(
    storage: options.Storage,
    retire: Annotated[
        str | None, typer.Option("--retire", metavar="NAME", help="Take no new jobs for a model.")
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """List the models, their live workers and their open jobs."""
    from prefixq.protocol.objects import system_fingerprint
    from prefixq.store import models, overview

    with reporting_failures(), storage.open_database().write() as connection:
        if retire is not None and not models.retire(connection, retire):
            fail(f"no model called {retire!r} takes jobs; `prefixq workers` lists them")
        served, live = overview.served_models(connection), overview.workers(connection)
        open_jobs, batches = overview.open_jobs(connection), overview.open_batches(connection)
        since_sweep = overview.since_sweep(connection)
    listed: list[dict[str, Any]] = [
        {
            "model": model.name,
            "fingerprint": system_fingerprint(model.fingerprint),
            "takes_new_jobs": model.current,
            "open_jobs": sum(row.jobs for row in open_jobs if row.model_pk == model.model_pk)
            + sum(int(row.unprepared) for row in batches if row.model_pk == model.model_pk),
            "workers": [{"name": row.worker, "jobs": row.jobs} for row in live if row.model_pk == model.model_pk],
        }
        for model in served
    ]
    listed = [each for each in listed if each["takes_new_jobs"] or each["open_jobs"] or each["workers"]]
    if as_json:
        typer.echo(json.dumps({"models": listed, "seconds_since_sweep": since_sweep}))
        return
    rows = [
        (
            each["model"],
            each["fingerprint"],
            "yes" if each["takes_new_jobs"] else "no",
            each["open_jobs"],
            *one.values(),
        )
        for each in listed
        for one in each["workers"] or [{"name": "none", "jobs": 0}]
    ]
    print_columns(("model", "fingerprint", "new jobs", "open jobs", "worker", "its jobs"), rows)
    typer.echo("No dispatcher has ever run." if since_sweep is None else f"A dispatcher last swept {ago(since_sweep)}.")
