"""Why a batch's requests failed. Its row counts them by cause as they end, so that reading them takes one row."""

import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from sqlalchemy import Connection, select, update

from prefixq.store.schema import batches, jobs

MESSAGE_CHARACTERS = 500
MOST_CAUSES = 20
"""Users can make up options. Once a batch has so many causes, new ones are told apart by their code alone."""


@dataclass(frozen=True)
class Failure:
    job_pk: int
    code: str
    param: str | None
    message: str


@dataclass(frozen=True)
class Cause:
    """The failures with one code and one option. The `message` and the `custom_id` are those of the first."""

    code: str
    param: str | None
    count: int
    message: str
    custom_id: str


def count(connection: Connection, batch_pk: int, failures: Sequence[Failure]) -> None:
    """Add these to the batch's causes. The caller must have locked the batch."""
    stored = connection.scalar(select(batches.c.failure_causes).where(batches.c.pk == batch_pk))
    causes = {(cause.code, cause.param): cause for cause in commonest_first(stored)}
    for failure in failures:
        option = failure.param and re.split(r"[.\[]", failure.param)[0]  # `messages[3].content` is `messages`.
        if (failure.code, option) not in causes and len(causes) >= MOST_CAUSES:
            option = None
        cause = causes.get((failure.code, option)) or _new_cause(connection, failure, option)
        causes[failure.code, option] = replace(cause, count=cause.count + 1)
    counted = [asdict(cause) for cause in causes.values()]
    connection.execute(update(batches).where(batches.c.pk == batch_pk).values(failure_causes=counted))


def commonest_first(failure_causes: Sequence[dict[str, Any]] | None) -> list[Cause]:
    """Return the causes that a batch's column `failure_causes` holds."""
    causes = [Cause(**fields) for fields in failure_causes or ()]
    return sorted(causes, key=lambda cause: -cause.count)


def _new_cause(connection: Connection, failure: Failure, option: str | None) -> Cause:
    custom_id = connection.execute(select(jobs.c.custom_id).where(jobs.c.pk == failure.job_pk)).scalar_one()
    return Cause(failure.code, option, 0, failure.message[:MESSAGE_CHARACTERS], custom_id)
