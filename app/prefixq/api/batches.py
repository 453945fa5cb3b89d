"""OpenAI's Batches API, and a batch's results while it runs."""

from typing import Annotated, Literal

from fastapi import APIRouter, Header, Query

from prefixq.api.access import Tenant
from prefixq.api.bodies import JsonBody, answers, documented
from prefixq.api.service import TheService
from prefixq.logs import event
from prefixq.protocol import schemas
from prefixq.protocol.objects import Json, batch_object, output_line, page
from prefixq.protocol.requests import CHAT, validated
from prefixq.protocol.submissions import BatchSubmission
from prefixq.store import batches, results
from prefixq.store.idempotency import Idempotency

router = APIRouter(prefix="/v1/batches", tags=["Batches"])

EXAMPLE = {"input_file_id": "file-abc123", "endpoint": CHAT, "completion_window": "24h"}


@router.post("", openapi_extra=documented(BatchSubmission, EXAMPLE), responses=answers(schemas.Batch))
def create_batch(
    body: JsonBody, service: TheService, tenant: Tenant, idempotency_key: Annotated[str | None, Header()] = None
) -> Json:
    submission = validated(BatchSubmission, body)
    with service.database.write() as connection:
        batch = batches.submit(
            connection, tenant, submission, Idempotency.of(tenant, idempotency_key, body), service.limits.admit
        )
    service.wake()
    event("batch submitted", batch=batch.id, tenant=tenant)
    return batch_object(batch)


@router.get("", responses=answers(schemas.Page[schemas.Batch]))
def list_batches(
    service: TheService, tenant: Tenant, after: str | None = None, limit: Annotated[int, Query(ge=1, le=100)] = 20
) -> Json:
    with service.database.read() as connection:
        return page([batch_object(batch) for batch in batches.page(connection, tenant, after, limit)], limit)


@router.get("/{batch_id}", responses=answers(schemas.Batch))
def retrieve_batch(batch_id: str, service: TheService, tenant: Tenant) -> Json:
    with service.database.read() as connection:
        return batch_object(batches.get(connection, tenant, batch_id))


@router.post("/{batch_id}/cancel", responses=answers(schemas.Batch))
def cancel_batch(batch_id: str, service: TheService, tenant: Tenant) -> Json:
    """Results that are finished are kept."""
    with service.database.write() as connection:
        batch = batches.cancel(connection, tenant, batch_id)
    service.wake()
    return batch_object(batch)


@router.get("/{batch_id}/results", responses=answers(schemas.Results))
def list_results(
    batch_id: str,
    service: TheService,
    tenant: Tenant,
    after: Annotated[int, Query(ge=0, lt=2**31)] = 0,
    limit: Annotated[int, Query(ge=1, le=10_000)] = 1000,
    order: Literal["finished", "input"] = "finished",
) -> Json:
    """The results so far. Pass `next` as `after` to get the following ones.

    In the order in which they finished, none is ever skipped. In input order, those that finish behind the cursor are.
    """
    read, position = (results.since, "result_number") if order == "finished" else (results.by_line, "line")
    with service.database.read() as connection:
        rows = read(connection, batches.get(connection, tenant, batch_id).pk, after, limit + 1)
    shown = rows[:limit]
    cursor = getattr(shown[-1], position) if shown else after
    return {"object": "list", "data": list(map(output_line, shown)), "next": str(cursor), "has_more": len(rows) > limit}
