"""Health, readiness and metrics. These routes need no key."""

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from prefixq.api.bodies import AsciiJson, response_docs
from prefixq.api.readiness import readiness
from prefixq.api.service import CurrentService
from prefixq.protocol import schemas
from prefixq.protocol.objects import Json

router = APIRouter(tags=["Status"])


@router.get("/healthz", responses=response_docs(schemas.Health))
async def healthz() -> Json:
    return {"status": "ok"}


@router.get("/readyz", responses=response_docs(schemas.Readiness) | response_docs(schemas.Readiness, 503))
def readyz(service: CurrentService) -> AsciiJson:
    """200 while jobs can be accepted and kept and, in `prefixq serve`, the model is loaded. Otherwise 503.

    `problems` also names what only makes jobs wait, such as a missing broker or worker.
    """
    body = readiness(service)
    return AsciiJson(body, status_code=200 if body["status"] == "ready" else 503)


@router.get("/metrics", response_class=PlainTextResponse)
def metrics(service: CurrentService, request: Request) -> Response:
    text = generate_latest(request.app.state.registry)
    if service.worker:
        text += service.worker.metrics()
    return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)
