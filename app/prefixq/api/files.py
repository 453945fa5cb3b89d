"""OpenAI's Files API."""

from collections.abc import Iterator
from typing import IO, Annotated, Literal

from fastapi import APIRouter, Query, Request
from fastapi.responses import StreamingResponse
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import FormData, UploadFile

from prefixq.api.bodies import limited
from prefixq.api.service import Service, TheService
from prefixq.protocol.batch_file import MAX_FILE_BYTES
from prefixq.protocol.errors import RequestError, not_found, quoted
from prefixq.protocol.objects import Json, file_object, page
from prefixq.protocol.requests import validated
from prefixq.protocol.submissions import Expiry
from prefixq.store import files
from prefixq.store.columns import new_id
from prefixq.store.folder import read_parts
from prefixq.store.models import SERVICE

router = APIRouter(prefix="/v1/files", tags=["Files"])

UPLOAD_FORM = {
    "type": "object",
    "required": ["file", "purpose"],
    "properties": {"file": {"type": "string", "format": "binary"}, "purpose": {"type": "string", "enum": ["batch"]}},
}


@router.post("", openapi_extra={"requestBody": {"content": {"multipart/form-data": {"schema": UPLOAD_FORM}}}})
async def upload_file(request: Request, service: TheService) -> Json:
    async with limited(request, MAX_FILE_BYTES, "Split the file.").form(max_files=1, max_fields=8) as form:
        return await run_in_threadpool(_store, service, form)


@router.get("")
def list_files(
    service: TheService,
    purpose: str | None = None,
    after: str | None = None,
    limit: Annotated[int, Query(ge=1, le=10_000)] = 10_000,
    order: Literal["asc", "desc"] = "desc",
) -> Json:
    with service.database.read() as connection:
        return page([file_object(row) for row in files.page(connection, purpose, after, limit, order == "desc")], limit)


@router.get("/{file_id}")
def retrieve_file(file_id: str, service: TheService) -> Json:
    with service.database.read() as connection:
        return file_object(files.get(connection, file_id))


@router.get("/{file_id}/content")
def download_file(file_id: str, service: TheService) -> StreamingResponse:
    with service.database.read() as connection:
        file = files.get(connection, file_id)
    try:
        content = service.contents.open(file.id)
    except FileNotFoundError:
        raise not_found("content for the file", file_id) from None
    headers = {"content-length": str(file.bytes), "x-content-type-options": "nosniff"}
    return StreamingResponse(_closing(content), headers=headers, media_type="application/octet-stream")


@router.delete("/{file_id}")
def delete_file(file_id: str, service: TheService) -> Json:
    """A batch that still reads the file is not affected."""
    with service.database.write() as connection:
        files.delete(connection, file_id)
    return {"id": file_id, "object": "file", "deleted": True}


def _store(service: Service, form: FormData) -> Json:
    upload, purpose, seconds = form.get("file"), form.get("purpose"), form.get("expires_after[seconds]")
    if not isinstance(upload, UploadFile):
        message = "Send the file as multipart/form-data, in a field called 'file'."
        raise RequestError(message, code="missing_required_parameter", param="file")
    if purpose != "batch":
        message = f"The purpose is {quoted(purpose)}. Only 'batch' is supported."
        raise RequestError(message, code="invalid_value", param="purpose")
    lifetime = None
    if isinstance(seconds, str):
        number = int(seconds) if seconds.isdecimal() and len(seconds) < 20 else seconds
        lifetime = validated(Expiry, {"anchor": form.get("expires_after[anchor]"), "seconds": number}).seconds
    file_id = new_id("file-")
    size = service.contents.write(file_id, read_parts(upload.file))
    with service.database.write() as connection:
        name = (upload.filename or "upload")[:255]
        return file_object(files.add(connection, SERVICE, file_id, name, "batch", size, lifetime))


def _closing(content: IO[bytes]) -> Iterator[bytes]:
    with content:
        yield from read_parts(content)
