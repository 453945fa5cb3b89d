"""What is served."""

from fastapi import APIRouter

from prefixq.api.bodies import answers
from prefixq.api.service import TheService
from prefixq.protocol import schemas
from prefixq.protocol.objects import Json, model_object
from prefixq.store import models

router = APIRouter(prefix="/v1/models", tags=["Models"])


@router.get("", responses=answers(schemas.Models))
def list_models(service: TheService) -> Json:
    with service.database.read() as connection:
        return {"object": "list", "data": [model_object(model) for model in models.current(connection)]}


@router.get("/{name:path}", responses=answers(schemas.Model))
def retrieve_model(name: str, service: TheService) -> Json:
    with service.database.read() as connection:
        return model_object(models.choose(models.current(connection), name))
