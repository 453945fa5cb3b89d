"""A tenant's stored answers."""

from fastapi import APIRouter

from prefixq.api.access import Tenant
from prefixq.api.bodies import response_docs
from prefixq.api.service import CurrentService
from prefixq.logs import event
from prefixq.protocol import schemas
from prefixq.protocol.objects import Json
from prefixq.store import answers

router = APIRouter(prefix="/v1/answers", tags=["Stored answers"])


@router.get("", responses=response_docs(schemas.StoredAnswers))
def count_answers(service: CurrentService, tenant: Tenant) -> Json:
    """How much is stored for this tenant's requests with `reuse_answers`."""
    with service.database.read() as connection:
        return {"object": "stored_answers", **answers.amount(connection, tenant)._asdict()}


@router.delete("", responses=response_docs(schemas.DeletedAnswers))
def clear_answers(service: CurrentService, tenant: Tenant) -> Json:
    """Deletes all of this tenant's stored answers, and says how much that was. Its jobs keep their results."""
    cleared = answers.clear(service.database, tenant)._asdict()
    event("answers cleared", tenant=tenant, **cleared)
    return {"object": "stored_answers", **cleared, "deleted": True}
