"""The FastAPI application."""

from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from typing import Any

from fastapi import Depends, FastAPI
from fastapi_offline import FastAPIOffline
from prometheus_client import CollectorRegistry

from prefixq.api import answers, batches, files, jobs, models, status
from prefixq.api.access import authenticate
from prefixq.api.bodies import AsciiJson, JsonBodies
from prefixq.api.errors import handle_errors
from prefixq.api.metrics import CountRequests, QueueMetrics
from prefixq.api.outage_metrics import OutageMetrics
from prefixq.api.page import routes as page
from prefixq.api.page import sign_in
from prefixq.api.service import Service
from prefixq.protocol import schemas

ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": schemas.Error, "description": "The request is refused."},
    "5XX": {"model": schemas.Error, "description": "The server has failed, its database is away, or its disk is full."},
}


def create_app(service: Service) -> FastAPI:
    """Returns the application. Every route but those of `status` needs a key, once one exists."""
    app = FastAPIOffline(title="prefixq", version=version("prefixq"), default_response_class=AsciiJson, redoc_url=None)
    app.state.service = service
    app.state.bodies = JsonBodies()
    app.state.registry = CollectorRegistry()
    app.state.registry.register(QueueMetrics(service.database))
    app.state.registry.register(OutageMetrics(service.disks, service.broker))
    app.add_middleware(CountRequests, registry=app.state.registry)
    handle_errors(app)
    for module in (files, batches, jobs, models, answers):
        # Here and not only in the routes, so that no body is read before the key is checked.
        app.include_router(module.router, dependencies=[Depends(authenticate)], responses=ERROR_RESPONSES)
    for module in (status, page, sign_in):
        app.include_router(module.router)
    app.mount("/static", page.static_files)
    app.openapi = partial(_openapi_schema, app.openapi)  # type: ignore[method-assign]
    return app


def _openapi_schema(generate: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """Returns FastAPI's schema without the "any object" that a route's return type adds to each declared response."""
    schema = generate()
    operations = [operation for path in schema["paths"].values() for operation in path.values()]
    responses = [response for operation in operations for response in operation["responses"].values()]
    for response in responses:
        for content in response.get("content", {}).values():
            if "$ref" in content.get("schema", {}):
                content["schema"] = {"$ref": content["schema"]["$ref"]}
    return schema
