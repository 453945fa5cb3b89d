"""OpenAI's Files API."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Annotated, Literal

from fastapi import APIRouter, Query, Request
from fastapi.responses import StreamingResponse
from sqlalchemy.exc import OperationalError
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import FormData, UploadFile

from prefixq.api.access import Tenant
from prefixq.api.bodies import response_docs, with_size_limit
from prefixq.api.errors import disk_full
from prefixq.api.service import CurrentService, Service
from prefixq.protocol import schemas
from prefixq.protocol.batch_file import MAX_LINES
from prefixq.protocol.errors import RequestError, not_found, quoted
from prefixq.protocol.file_text import BLOCK_BYTES, BROKEN_GZIP, UTF_8, marked_encoding, open_text
from prefixq.protocol.objects import Json, file_object, page
from prefixq.protocol.shape import validated
from prefixq.protocol.submissions import Expiry
from prefixq.store import files
from prefixq.store.columns import new_id
from prefixq.store.disk import is_disk_full
from prefixq.store.folder import read_parts
from prefixq.store.models import SERVICE

router = APIRouter(prefix="/v1/files", tags=["Files"])

CONTENT = {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}
UPLOAD_FORM = {
    "type": "object",
    "required": ["file", "purpose"],
    "properties": {"file": {"type": "string", "format": "binary"}, "purpose": {"type": "string", "enum": ["batch"]}},
}


@router.post(
    "",
    openapi_extra={"requestBody": {"content": {"multipart/form-data": {"schema": UPLOAD_FORM}}}},
    responses=response_docs(schemas.File),
)
async def upload_file(request: Request, service: CurrentService, tenant: Tenant) -> Json:
    """Takes JSON Lines with a request on each line, plain or compressed with gzip."""
    request = with_size_limit(request, service.limits.file_bytes, "Split the file.")
    with service.spool.writing():
        form = await request.form(max_files=1, max_fields=8)
    try:
        return await run_in_threadpool(_store, service, tenant, form)
    finally:
        await form.close()


@router.get("", responses=response_docs(schemas.Page[schemas.File]))
def list_files(
    service: CurrentService,
    tenant: Tenant,
    purpose: str | None = None,
    after: str | None = None,
    limit: Annotated[int, Query(ge=1, le=10_000)] = 10_000,
    order: Literal["asc", "desc"] = "desc",
) -> Json:
    with service.database.read() as connection:
        rows = files.page(connection, tenant, purpose, after, limit, order == "desc")
    return page([file_object(row) for row in rows], has_more=rows.has_more)


@router.get("/{file_id}", responses=response_docs(schemas.File))
def retrieve_file(file_id: str, service: CurrentService, tenant: Tenant) -> Json:
    with service.database.read() as connection:
        return file_object(files.get(connection, tenant, file_id))


@router.get("/{file_id}/content", response_class=StreamingResponse, responses={200: {"content": CONTENT}})
def download_file(file_id: str, service: CurrentService, tenant: Tenant) -> StreamingResponse:
    with service.database.read() as connection:
        file = files.get(connection, tenant, file_id)
    try:
        content = service.contents.open(file.id)
    except FileNotFoundError:
        raise not_found("content for the file", file_id) from None
    headers = {"content-length": str(file.bytes), "x-content-type-options": "nosniff"}
    return StreamingResponse(_read_and_close(content), headers=headers, media_type="application/octet-stream")


@router.delete("/{file_id}", responses=response_docs(schemas.DeletedFile))
def delete_file(file_id: str, service: CurrentService, tenant: Tenant) -> Json:
    """A batch that still reads the file is not affected."""
    try:
        with service.database.write() as connection:
            files.delete(connection, tenant, file_id)
    except OperationalError as error:
        if not is_disk_full(error):
            raise
        _delete_on_full_disk(service, tenant, file_id)
    return {"id": file_id, "object": "file", "deleted": True}


def _delete_on_full_disk(service: Service, tenant: str, file_id: str) -> None:
    """Removes the content first, since that may make the room in which the deletion is recorded."""
    with service.database.read() as connection:
        file = files.get(connection, tenant, file_id)
        is_needed = files.is_needed(connection, file.id)
    if not is_needed:
        service.contents.delete(file.id)
    try:
        with service.database.write(use_reserve=True) as connection:
            files.delete(connection, tenant, file_id)
    except OperationalError as error:
        if is_needed or not is_disk_full(error):
            raise
        message = (
            "The file's content is removed, but the disk of the server's database is still too full to record that. "
            "Free some space there, and delete the file again."
        )
        raise RequestError(message, code="disk_full", status=507) from error


def _store(service: Service, tenant: str, form: FormData) -> Json:
    """Checks an upload, stores its content and then its row, and returns the file object."""
    upload = form.get("file")
    purpose = form.get("purpose")
    if not isinstance(upload, UploadFile):
        message = "Send the file as multipart/form-data, in a field called 'file'."
        raise RequestError(message, code="missing_required_parameter", param="file")
    if purpose != "batch":
        message = f"The purpose is {quoted(purpose)}. Only 'batch' is supported."
        raise RequestError(message, code="invalid_value", param="purpose")
    lifetime = _lifetime(form)
    lines = _count_lines(upload.file, service.limits.file_bytes)
    file_id = new_id("file-")
    try:
        size = service.contents.write(file_id, read_parts(upload.file))
    except OSError as error:
        if is_disk_full(error):
            raise disk_full("files") from error
        raise
    with _deleted_on_failure(service, file_id), service.database.write() as connection:
        row = files.add(
            connection,
            file_id,
            lifetime,
            scope=SERVICE,
            tenant=tenant,
            filename=(upload.filename or "upload")[:255],
            purpose="batch",
            bytes=size,
            lines=lines,
        )
    return file_object(row)


@contextmanager
def _deleted_on_failure(service: Service, file_id: str) -> Iterator[None]:
    """Content that gets no row could never be deleted."""
    try:
        yield
    except Exception:
        service.contents.delete(file_id)
        raise


def _lifetime(form: FormData) -> int | None:
    """Returns the seconds after which the upload is to be deleted, if it says so."""
    text = form.get("expires_after[seconds]")
    if not isinstance(text, str):
        return None
    seconds = int(text) if text.isdecimal() and len(text) < 20 else text  # Validation explains any other text.
    return validated(Expiry, {"anchor": form.get("expires_after[anchor]"), "seconds": seconds}).seconds


def _count_lines(file: IO[bytes], max_bytes: int) -> int:
    """Returns the number of lines, and leaves the file at its start. Raises RequestError if it is over a limit.

    The limits hold for a compressed file as it unpacks. A damaged file passes, and is explained when a batch reads it.
    """
    ended_lines = 0
    lines = 0
    with suppress(*BROKEN_GZIP), open_text(file, marked_encoding(file) or UTF_8, errors="replace") as text:
        while block := text.read(BLOCK_BYTES):
            ended_lines += block.count("\n")
            lines = ended_lines if block.endswith("\n") else ended_lines + 1
            if lines > MAX_LINES:
                message = f"The file has more lines than the limit of {MAX_LINES:,}. Split it."
                raise RequestError(message, code="too_many_lines", param="file", status=413)
            if text.buffer.tell() > max_bytes:
                message = f"Unpacked, the file is over the limit of {max_bytes:,} bytes. Split it."
                raise RequestError(message, code="too_large", param="file", status=413)
    file.seek(0)
    return lines


def _read_and_close(content: IO[bytes]) -> Iterator[bytes]:
    with content:
        yield from read_parts(content)
