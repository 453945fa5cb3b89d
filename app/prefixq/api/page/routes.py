"""The routes of the status page. None reads more rows because more jobs or batches are stored."""

import re
from collections import Counter
from pathlib import Path
from urllib.parse import quote

from fastapi import APIRouter, Request, Response
from fastapi.staticfiles import StaticFiles
from sqlalchemy import Connection

from prefixq.api.files import download_file
from prefixq.api.page.batch_view import BatchView, TokenSplit
from prefixq.api.page.first_results import first_results
from prefixq.api.page.rendering import PageRoute, render
from prefixq.api.page.sign_in import Visitor
from prefixq.api.readiness import readiness
from prefixq.api.service import CurrentService
from prefixq.store import batches, files, jobs, models, overview

BATCHES_LISTED = 20
JOBS_LISTED = 5

router = APIRouter(route_class=PageRoute, include_in_schema=False)
static_files = StaticFiles(directory=Path(__file__).with_name("static"))


@router.get("/")
def home(request: Request, service: CurrentService, visitor: Visitor, after: str | None = None) -> Response:
    """With `after`, it lists the ended batches that are older than that one."""
    problems = readiness(service)["problems"]
    with service.database.read() as connection:
        running = batches.oldest_open(connection, visitor.tenant, BATCHES_LISTED)
        ended = batches.ended_page(connection, visitor.tenant, after, BATCHES_LISTED)
        single_jobs = jobs.latest(connection, visitor.tenant, JOBS_LISTED)
        workers = _workers_by_model(connection)
    ended_pks = {batch.pk for batch in ended}
    still_running = [batch for batch in running if batch.pk not in ended_pks]  # One may end between the queries.
    return render(
        request,
        "home.html",
        visitor=visitor,
        problems=problems,
        workers=workers,
        running=[BatchView.of(batch) for batch in still_running],
        more_are_running=running.has_more,
        ended=[BatchView.of(batch) for batch in ended],
        more_have_ended=ended.has_more,
        is_first_page=after is None,
        tokens=TokenSplit.of([*still_running, *ended]),
        single_jobs=single_jobs,
    )


@router.get("/batches/{batch_id}")
def batch_page(batch_id: str, request: Request, service: CurrentService, visitor: Visitor) -> Response:
    with service.database.read() as connection:
        batch = batches.get(connection, visitor.tenant, batch_id)
        file_ids = {"Results": batch.output_file_id, "Errors": batch.error_file_id, "Input": batch.input_file_id}
        kept = {file.id: file for file in files.among(connection, visitor.tenant, list(file_ids.values()))}
    view = BatchView.of(batch)
    return render(
        request,
        "batch.html",
        visitor=visitor,
        problems=readiness(service)["problems"] if view.is_open else [],
        batch=view,
        results=first_results(service, batch),
        files={role: kept[file_id] for role, file_id in file_ids.items() if file_id in kept},
    )


@router.get("/files/{file_id}")
def download(file_id: str, service: CurrentService, visitor: Visitor) -> Response:
    """The file's content, which a browser saves under its name."""
    with service.database.read() as connection:
        file = files.get(connection, visitor.tenant, file_id)
    response = download_file(file_id, service, visitor.tenant)
    name = re.split(r"[/\\]", file.filename)[-1]
    response.headers["content-disposition"] = f"attachment; filename*=UTF-8''{quote(name, errors='replace')}"
    response.headers["cache-control"] = "no-store"
    return response


def _workers_by_model(connection: Connection) -> dict[str, int]:
    """Returns the number of live workers for each model that takes jobs."""
    live = Counter(overview.models_of_workers(connection))
    return {model.name: live[model.pk] for model in models.current(connection)}
