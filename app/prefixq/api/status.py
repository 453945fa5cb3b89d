"""What is served, and whether it is well."""

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from sqlalchemy.exc import DBAPIError

from prefixq.api.bodies import AsciiJson
from prefixq.api.service import TheService
from prefixq.protocol.objects import Json, model_object
from prefixq.store import models

router = APIRouter(tags=["Status"])


@router.get("/v1/models")
def list_models(service: TheService) -> Json:
    with service.database.read() as connection:
        return {"object": "list", "data": [model_object(model) for model in models.current(connection)]}


@router.get("/v1/models/{name:path}")
def retrieve_model(name: str, service: TheService) -> Json:
    with service.database.read() as connection:
        return model_object(models.choose(models.current(connection), name))


@router.get("/healthz")
async def healthz() -> Json:
    return {"status": "ok"}


@router.get("/readyz")
def readyz(service: TheService) -> AsciiJson:
    """200 once the database answers and the model is loaded, 503 until then."""
    checks = {"database": True, "worker": service.worker_ready()}
    try:
        with service.database.read() as connection:
            models.current(connection)
    except DBAPIError:
        checks["database"] = False
    ready = all(checks.values())
    return AsciiJson({"status": "ready" if ready else "not ready", **checks}, 200 if ready else 503)


@router.get("/metrics")
def metrics(service: TheService) -> Response:
    return Response(service.metrics(), media_type=CONTENT_TYPE_PLAIN_0_0_4)
