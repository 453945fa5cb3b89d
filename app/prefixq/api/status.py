"""Whether the service is well. These routes need no key."""

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from sqlalchemy.exc import DBAPIError

from prefixq.api.bodies import AsciiJson, answers
from prefixq.api.service import TheService
from prefixq.protocol import schemas
from prefixq.protocol.objects import Json
from prefixq.store import models

router = APIRouter(tags=["Status"])


@router.get("/healthz", responses=answers(schemas.Health))
async def healthz() -> Json:
    return {"status": "ok"}


@router.get("/readyz", responses=answers(schemas.Readiness) | answers(schemas.Readiness, 503))
def readyz(service: TheService) -> AsciiJson:
    """200 once the database answers and, in `prefixq serve`, the model is loaded. 503 until then."""
    checks = {"database": True} | ({"worker": service.worker.ready()} if service.worker else {})
    try:
        with service.database.read() as connection:
            models.current(connection)
    except DBAPIError:
        checks["database"] = False
    ready = all(checks.values())
    return AsciiJson({"status": "ready" if ready else "not ready", **checks}, 200 if ready else 503)


@router.get("/metrics", response_class=PlainTextResponse)
def metrics(service: TheService, request: Request) -> Response:
    text = generate_latest(request.app.state.registry) + (service.worker.metrics() if service.worker else b"")
    return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)
