"""The models that workers have published, with all that is needed to tokenise for them."""

import json
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, func, insert, select, update

from prefixq.protocol.errors import RequestError, quoted
from prefixq.protocol.json_text import to_json
from prefixq.store.columns import Now, Record
from prefixq.store.database import advisory_lock
from prefixq.store.schema import jobs, leases, models, totals

SERVICE = ""
"""The scope of everything that the REST routes see."""
POOLING = "prefixq.pooling"
"""In a model's metadata: "last" or "mean", if its file names a pooling."""
EMBEDS_ONLY = "prefixq.embeds_only"
"""In a model's metadata: true if it has no output layer."""

_SUMMARY = select(*(column for column in models.c if column is not models.c.tokenizer))


@dataclass(frozen=True)
class ModelInfo:
    """What a worker publishes of its model, which is all that the dispatcher needs to tokenise for it."""

    name: str
    fingerprint: str
    context_length: int
    default_max_tokens: int
    tokenizer: dict[str, Any]
    """The GGUF's `tokenizer.*` metadata, template and architecture, with `POOLING` and `EMBEDS_ONLY` if they apply."""


def publish(connection: Connection, scope: str, model: ModelInfo, *, alone: bool = True) -> int:
    """Make this the model that new jobs for its name go to, and if `alone`, the scope's only one. Returns its key.

    A replaced model whose worker merely restarts doesn't take over again from a successor that has live workers.
    """
    advisory_lock(connection, "publish")
    identity = {"name": model.name, "fingerprint": model.fingerprint, "scope": scope}
    limits = {"context_length": model.context_length, "default_max_tokens": model.default_max_tokens}
    rivals = [models.c.scope == scope, models.c.current]
    if not alone:
        rivals.append(models.c.name == model.name)
    live_rival = select(leases.c.pk).join(models).where(*rivals, leases.c.expires_at > Now())

    pk = connection.scalar(update(models).filter_by(**identity).values(limits).returning(models.c.pk))
    if pk is None:
        tokenizer = zlib.compress(to_json(model.tokenizer).encode(), 1)
        row = identity | limits | {"tokenizer": tokenizer, "created_at": Now(), "current": False}
        pk = connection.execute(insert(models).values(row).returning(models.c.pk)).scalar_one()
        connection.execute(insert(totals).values(model_pk=pk))
    elif not alone and connection.scalar(live_rival) is not None:
        return int(pk)
    connection.execute(update(models).where(*rivals).values(current=False))
    connection.execute(update(models).where(models.c.pk == pk).values(current=True))
    return int(pk)


def retire(connection: Connection, name: str) -> bool:
    """Refuse new jobs for this name. Returns whether it was served."""
    query = update(models).where(models.c.scope == SERVICE, models.c.name == name, models.c.current)
    return bool(connection.execute(query.values(current=False)).rowcount)


def get(connection: Connection, pk: int) -> Record:
    """Return a model's row, without its tokenizer."""
    return connection.execute(_SUMMARY.where(models.c.pk == pk)).one()


def tokenizer_metadata(connection: Connection, pk: int) -> dict[str, Any]:
    packed = connection.execute(select(models.c.tokenizer).where(models.c.pk == pk)).scalar_one()
    return dict(json.loads(zlib.decompress(packed)))


def current(connection: Connection, scope: str = SERVICE) -> Sequence[Record]:
    """Return the models that new jobs go to."""
    return connection.execute(_SUMMARY.where(models.c.scope == scope, models.c.current).order_by(models.c.name)).all()


def choose(served: Sequence[Record], name: str | None) -> Record:
    """Return the named model, or the only one if there is no name. Raises RequestError if it is not served."""
    for model in served:
        if model.name == name or (name is None and len(served) == 1):
            return model
    known = ", ".join(quoted(model.name) for model in served) or "none yet"
    message = f"The model {quoted(name)} is not served here. Known models: {known}."
    raise RequestError(message, code="model_not_found", param="model", status=404)


def ages_of_runs(connection: Connection) -> dict[str, float]:
    """Return the seconds since each scope but the service's was first served."""
    query = select(models.c.scope, Now() - func.max(models.c.created_at)).where(models.c.scope != SERVICE)
    return {scope: float(age) for scope, age in connection.execute(query.group_by(models.c.scope))}


def stranded(connection: Connection, scope: str) -> Sequence[Record]:
    """Return the name, fingerprint and number of open jobs of each model that was replaced while jobs waited."""
    query = (
        select(models.c.name, models.c.fingerprint, func.count())
        .join_from(jobs, models)
        .where(jobs.c.finished_at.is_(None), models.c.scope == scope, ~models.c.current)
        .group_by(models.c.name, models.c.fingerprint)
    )
    return connection.execute(query).all()
