"""What is served."""

from fastapi import APIRouter

from prefixq.api.service import TheService
from prefixq.protocol.objects import Json, model_object
from prefixq.store import models

router = APIRouter(prefix="/v1/models", tags=["Models"])


@router.get("")
def list_models(service: TheService) -> Json:
    with service.database.read() as connection:
        return {"object": "list", "data": [model_object(model) for model in models.current(connection)]}


@router.get("/{name:path}")
def retrieve_model(name: str, service: TheService) -> Json:
    with service.database.read() as connection:
        return model_object(models.choose(models.current(connection), name))
