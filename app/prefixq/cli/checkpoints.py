"""`prefixq checkpoints`"""

import json
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

import typer

from prefixq.cli import options
from prefixq.cli.failure import reporting_failures
from prefixq.cli.groups import with_groups
from prefixq.cli.terminal import print_columns
from prefixq.times import ago

if TYPE_CHECKING:
    from prefixq_worker.inference.checkpoint_store import CheckpointStore

KEY_DIGITS = 12


class Action(StrEnum):
    list = "list"
    verify = "verify"
    clear = "clear"


@with_groups
def checkpoints(
    storage: options.Storage,
    store: options.CheckpointPlace,
    action: Annotated[Action, typer.Argument()] = Action.list,
    model: Annotated[str | None, typer.Option("--model", help="Only those of the model with this name.")] = None,
    as_json: options.AsJson = False,
) -> None:
    """List the persisted prefixes, verify them, or clear them.

    verify reads every part. A damaged one is replaced by the next write, and makes the exit status 1.
    """
    from prefixq_worker.inference.checkpoint_store import CheckpointSettings, CheckpointStore

    with reporting_failures():
        # Sweeping after `clear` must not apply limits other than the workers'.
        settings = CheckpointSettings(store.url(storage), budget=1 << 62, max_age=1e12)
        opened = CheckpointStore(storage.open_database(), settings)
        actions = {Action.list: _list, Action.verify: _verify, Action.clear: _clear}
        actions[action](opened, model, as_json)


def _list(store: "CheckpointStore", model: str | None, as_json: bool) -> None:
    from prefixq_engine.machine import format_bytes
    from prefixq_worker.inference.checkpoint_store import whole_checkpoints

    rows = store.rows()
    chains = [chain for chain in whole_checkpoints(rows) if model in (None, chain[0].model)]
    chains.sort(key=lambda chain: chain[0].used_at, reverse=True)
    listed: list[dict[str, Any]] = [
        {
            "key": last.key,
            "model": last.model,
            "tokens": last.stop,
            "bytes": last.bytes + sum(block.bytes for block in blocks),
            "created_at": int(last.created_at),
            "used_at": int(last.used_at),
        }
        for last, *blocks in chains
    ]
    total = sum(row.bytes for row in rows)
    if as_json:
        typer.echo(json.dumps({"checkpoints": listed, "bytes": total}))
        return
    cells = []
    for each in listed:
        last_used = ago(rows[0].now - each["used_at"])
        cells.append((each["key"][:KEY_DIGITS], each["model"], each["tokens"], format_bytes(each["bytes"]), last_used))
    print_columns(("key", "model", "tokens", "size", "last used"), cells)
    typer.echo(f"{len(listed):,} checkpoints. The store holds {format_bytes(total)}, with shared blocks counted once.")


def _verify(store: "CheckpointStore", model: str | None, as_json: bool) -> None:
    from prefixq_engine.checkpoints.format import Damaged, verify
    from prefixq_worker.inference.checkpoint_store import as_part

    parts = [as_part(row) for row in store.rows() if row.ready and model in (None, row.model)]
    damaged = {}
    for part in parts:
        try:
            verify(store.read(part), part)
        except Damaged as error:
            damaged[part] = str(error)
        except OSError as error:
            damaged[part] = f"it cannot be read ({error.strerror or error})"
    store.reject(list(damaged))
    if as_json:
        typer.echo(json.dumps({"parts": len(parts), "damaged": {part.key: why for part, why in damaged.items()}}))
    else:
        for part, why in damaged.items():
            typer.echo(f"{part.key[:KEY_DIGITS]}, tokens {part.start:,} to {part.stop:,}: {why}")
        typer.echo(f"{len(parts):,} parts read, {len(damaged):,} damaged.")
    raise typer.Exit(1 if damaged else 0)


def _clear(store: "CheckpointStore", model: str | None, as_json: bool) -> None:
    from prefixq_engine.machine import format_bytes

    rows = [row for row in store.rows() if model in (None, row.model)]
    store.remove([row.key for row in rows])
    count = sum(row.resumes for row in rows)
    size = sum(row.bytes for row in rows)
    summary = f"Removed {count:,} checkpoints, {format_bytes(size)}."
    typer.echo(json.dumps({"checkpoints": count, "bytes": size}) if as_json else summary)
