"""OpenAI's Models API: the models that take new jobs."""

from fastapi import APIRouter

from prefixq.api.bodies import response_docs
from prefixq.api.service import CurrentService
from prefixq.protocol import schemas
from prefixq.protocol.objects import Json, model_object
from prefixq.store import models

router = APIRouter(prefix="/v1/models", tags=["Models"])


@router.get("", responses=response_docs(schemas.Models))
def list_models(service: CurrentService) -> Json:
    with service.database.read() as connection:
        return {"object": "list", "data": [model_object(model) for model in models.current(connection)]}


@router.get("/{name:path}", responses=response_docs(schemas.Model))
def retrieve_model(name: str, service: CurrentService) -> Json:
    with service.database.read() as connection:
        return model_object(models.choose(models.current(connection), name))
