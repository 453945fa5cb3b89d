"""Health, readiness and metrics. These routes need no key."""

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from sqlalchemy.exc import DBAPIError

from prefixq.api.bodies import AsciiJson, response_docs
from prefixq.api.service import CurrentService
from prefixq.protocol import schemas
from prefixq.protocol.objects import Json
from prefixq.store import models

router = APIRouter(tags=["Status"])


@router.get("/healthz", responses=response_docs(schemas.Health))
async def healthz() -> Json:
    return {"status": "ok"}


@router.get("/readyz", responses=response_docs(schemas.Readiness) | response_docs(schemas.Readiness, 503))
def readyz(service: CurrentService) -> AsciiJson:
    """200 once the database answers and, in `prefixq serve`, the model is loaded. 503 until then."""
    checks = {"database": True}
    if service.worker:
        checks["worker"] = service.worker.ready()
    try:
        with service.database.read() as connection:
            models.current(connection)
    except DBAPIError:
        checks["database"] = False
    if all(checks.values()):
        return AsciiJson({"status": "ready", **checks})
    return AsciiJson({"status": "not ready", **checks}, status_code=503)


@router.get("/metrics", response_class=PlainTextResponse)
def metrics(service: CurrentService, request: Request) -> Response:
    text = generate_latest(request.app.state.registry)
    if service.worker:
        text += service.worker.metrics()
    return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)
