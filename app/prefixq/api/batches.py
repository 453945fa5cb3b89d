"""OpenAI's Batches API, and a batch's results while it runs."""

from functools import partial
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Header, Query, Request

from prefixq.api.access import Caller, Rights, Tenant
from prefixq.api.bodies import StoredJson, handle_body, request_docs, response_docs
from prefixq.api.service import CurrentService, Service
from prefixq.logs import event
from prefixq.protocol import schemas
from prefixq.protocol.endpoints.chat import Chat
from prefixq.protocol.objects import Json, batch_object, output_line, page
from prefixq.protocol.shape import validated
from prefixq.protocol.submissions import BatchSubmission
from prefixq.store import batches, results
from prefixq.store.idempotency import Idempotency

router = APIRouter(prefix="/v1/batches", tags=["Batches"])

EXAMPLE = {"input_file_id": "file-abc123", "endpoint": Chat.url, "completion_window": "24h"}


@router.post("", openapi_extra=request_docs(BatchSubmission, EXAMPLE), responses=response_docs(schemas.Batch))
async def create_batch(
    request: Request, service: CurrentService, caller: Caller, idempotency_key: Annotated[str | None, Header()] = None
) -> Json:
    return await handle_body(request, caller.tenant, partial(_create, service, caller, idempotency_key))


@router.get("", responses=response_docs(schemas.Page[schemas.Batch]))
def list_batches(
    service: CurrentService, tenant: Tenant, after: str | None = None, limit: Annotated[int, Query(ge=1, le=100)] = 20
) -> Json:
    with service.database.read() as connection:
        rows = batches.page(connection, tenant, after, limit)
    return page([batch_object(batch) for batch in rows], has_more=rows.has_more)


@router.get("/{batch_id}", responses=response_docs(schemas.Batch))
def retrieve_batch(batch_id: str, service: CurrentService, tenant: Tenant) -> Json:
    with service.database.read() as connection:
        return batch_object(batches.get(connection, tenant, batch_id))


@router.post("/{batch_id}/cancel", responses=response_docs(schemas.Batch))
def cancel_batch(batch_id: str, service: CurrentService, tenant: Tenant) -> Json:
    """Cancels the requests that have not ended. Finished results are kept."""
    with service.database.write() as connection:
        batch = batches.cancel(connection, tenant, batch_id)
    service.wake()
    return batch_object(batch)


@router.get("/{batch_id}/results", responses=response_docs(schemas.Results))
def list_results(
    batch_id: str,
    service: CurrentService,
    tenant: Tenant,
    after: Annotated[int, Query(ge=0, lt=2**31)] = 0,
    limit: Annotated[int, Query(ge=1, le=10_000)] = 1000,
    order: Literal["finished", "input"] = "finished",
) -> StoredJson:
    """The results so far. Pass `next` as `after` to get the following ones.

    In the order in which they finished, none is ever skipped. In input order, those that finish behind the cursor are.
    """
    with service.database.read() as connection:
        batch = batches.get(connection, tenant, batch_id)
        read = results.since if order == "finished" else results.by_line
        rows = read(connection, batch.pk, after, limit)
    cursor = after
    if rows:
        cursor = rows[-1].result_number if order == "finished" else rows[-1].line
    data = [output_line(row) for row in rows]
    return StoredJson({"object": "list", "data": data, "next": str(cursor), "has_more": rows.has_more})


def _create(service: Service, caller: Rights, idempotency_key: str | None, body: Any) -> Json:
    tenant = caller.tenant
    submission = validated(BatchSubmission, body)
    idempotency = Idempotency.of(tenant, idempotency_key, body)
    admit = service.limits.admit_batch
    with service.database.write() as connection:
        batch = batches.submit(connection, tenant, submission, idempotency, admit, caller.capped(0))
    service.wake()
    event("batch submitted", batch=batch.id, tenant=tenant)
    return batch_object(batch)
