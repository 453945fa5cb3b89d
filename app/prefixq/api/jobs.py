"""Jobs sent one by one: queued and polled, or awaited on the connection."""

from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Header, Query, Request
from starlette.concurrency import run_in_threadpool

from prefixq.api.access import Caller, Rights, Tenant
from prefixq.api.bodies import StoredJson, handle_body, request_docs, response_docs
from prefixq.api.service import CurrentService, Service
from prefixq.api.stopping import server_stopping
from prefixq.logs import event
from prefixq.protocol import schemas
from prefixq.protocol.endpoints.chat import Chat
from prefixq.protocol.endpoints.endpoint import Endpoint
from prefixq.protocol.endpoints.registry import ENDPOINTS
from prefixq.protocol.errors import RequestError
from prefixq.protocol.json_text import from_json
from prefixq.protocol.objects import job_object, page
from prefixq.protocol.shape import validated
from prefixq.protocol.submissions import URGENT, JobSubmission
from prefixq.store import jobs, models
from prefixq.store.columns import Record
from prefixq.store.idempotency import Idempotency

router = APIRouter(tags=["Jobs"])

MAX_WAIT_SECONDS = 3600
DISCONNECT_CHECK_SECONDS = 0.5


@router.post(
    "/v1/jobs",
    status_code=202,
    openapi_extra=request_docs(JobSubmission, {"url": Chat.url, "body": Chat.example}),
    responses=response_docs(schemas.Job, 202),
)
async def create_job(
    request: Request, service: CurrentService, caller: Caller, idempotency_key: Annotated[str | None, Header()] = None
) -> StoredJson:
    return await handle_body(request, caller.tenant, partial(_create, service, caller, idempotency_key))


def _create(service: Service, caller: Rights, idempotency_key: str | None, body: Any) -> StoredJson:
    job = validated(JobSubmission, body)
    if "priority" in job.model_fields_set:
        caller.check(job.priority)
    priority = caller.capped(job.priority)
    idempotency = Idempotency.of(caller.tenant, idempotency_key, body)
    row = _submit(service, caller.tenant, job.url, job.body, idempotency, priority=priority, custom_id=job.custom_id)
    return StoredJson(job_object(row), 202)


@router.get("/v1/jobs", responses=response_docs(schemas.Page[schemas.Job]))
def list_jobs(
    service: CurrentService, tenant: Tenant, after: str | None = None, limit: Annotated[int, Query(ge=1, le=1000)] = 100
) -> StoredJson:
    """Newest first. A batch's lines are under its own results."""
    with service.database.read() as connection:
        rows = jobs.page(connection, tenant, after, limit)
    return StoredJson(page([job_object(job) for job in rows], has_more=rows.has_more))


@router.get("/v1/jobs/{job_id}", responses=response_docs(schemas.Job))
async def retrieve_job(
    job_id: str, service: CurrentService, tenant: Tenant, wait: Annotated[float, Query(ge=0, le=MAX_WAIT_SECONDS)] = 0
) -> StoredJson:
    """With `wait`, answers as soon as the job has ended, after so many seconds, or when the server stops."""
    job = await run_in_threadpool(_read, service, tenant, job_id)
    if wait and job.finished_at is None:
        ended = await service.waiter.wait(job.pk, wait)
        job = ended or await run_in_threadpool(_read, service, tenant, job_id)
    return StoredJson(job_object(job))


@router.post("/v1/jobs/{job_id}/cancel", responses=response_docs(schemas.Job))
def cancel_job(job_id: str, service: CurrentService, tenant: Tenant) -> StoredJson:
    with service.database.write() as connection:
        return StoredJson(job_object(jobs.cancel(connection, tenant, job_id)))


def _add_blocking_route(endpoint: Endpoint[Any]) -> None:
    @router.post(
        endpoint.url,
        name=endpoint.name,
        openapi_extra=request_docs(endpoint.request_shape, endpoint.example),
        responses=response_docs(endpoint.response_shape),
    )
    async def answer(service: CurrentService, caller: Caller, request: Request) -> StoredJson:
        """Queues one urgent job and waits for it."""
        return await _answer(service, caller, request, endpoint.url)


for _endpoint in ENDPOINTS.values():
    _add_blocking_route(_endpoint)


async def _answer(service: Service, caller: Rights, request: Request, url: str) -> StoredJson:
    """Queues an urgent job and returns its response. It is cancelled if the client leaves or the server stops."""
    tenant = caller.tenant
    submit = partial(_submit, service, tenant, url, idempotency=Idempotency(), priority=caller.capped(URGENT))
    job = await handle_body(request, tenant, submit)
    while (ended := await service.waiter.wait(job.pk, DISCONNECT_CHECK_SECONDS)) is None:
        if service.waiter.stopped or await request.is_disconnected():
            ended = await service.waiter.cancel(job.pk)
            break
    if ended.status_code is None:  # It was cancelled or has expired, so there is no response.
        if service.waiter.stopped:
            raise server_stopping()
        error = from_json(bytes(ended.error).decode())
        raise RequestError(error["message"], code=error["code"], status=409)
    return StoredJson(ended.response, ended.status_code, {"x-request-id": ended.id})


def _submit(
    service: Service,
    tenant: str,
    url: str,
    body: Any,
    idempotency: Idempotency,
    *,
    priority: int,
    custom_id: str | None = None,
) -> Record:
    """Checks the request, commits its job and wakes the dispatcher. Raises RequestError."""
    name = ENDPOINTS[url].parse(body).model
    with service.database.write() as connection:
        model = models.choose(models.current(connection), name)
        job = jobs.receive(
            connection,
            tenant,
            idempotency,
            service.limits.admit,
            model_pk=model.pk,
            url=url,
            body=body,
            priority=priority,
            custom_id=custom_id,
        )
    service.wake()
    event("job submitted", job=job.id, tenant=tenant)
    return job


def _read(service: Service, tenant: str, job_id: str) -> Record:
    with service.database.read() as connection:
        return jobs.get(connection, tenant, job_id)
