"""The FastAPI application."""

from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from typing import Any

from fastapi import Depends, FastAPI
from prometheus_client import CollectorRegistry

from prefixq.api import batches, files, jobs, models, status
from prefixq.api.access import authenticate
from prefixq.api.bodies import AsciiJson
from prefixq.api.errors import handle_errors
from prefixq.api.metrics import CountRequests, QueueMetrics
from prefixq.api.service import Service
from prefixq.protocol import schemas

FAILURES: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": schemas.Error, "description": "The request is refused."},
    "5XX": {"model": schemas.Error, "description": "The server has failed, or its database is away."},
}


def create_app(service: Service) -> FastAPI:
    app = FastAPI(title="prefixq", version=version("prefixq"), default_response_class=AsciiJson, redoc_url=None)
    app.state.service = service
    app.state.registry = CollectorRegistry()
    app.state.registry.register(QueueMetrics(service.database))
    app.add_middleware(CountRequests, registry=app.state.registry)
    handle_errors(app)
    for module in (files, batches, jobs, models):
        # Here and not only in the routes, so that no body is read before the key is checked.
        app.include_router(module.router, dependencies=[Depends(authenticate)], responses=FAILURES)
    app.include_router(status.router)
    app.openapi = partial(_described, app.openapi)  # type: ignore[method-assign]
    return app


def _described(generate: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """FastAPI adds the routes' return type, any object, to the schemas that they declare."""
    page = generate()
    for response in (
        r for path in page["paths"].values() for each in path.values() for r in each["responses"].values()
    ):
        for content in response.get("content", {}).values():
            if "$ref" in content.get("schema", {}):
                content["schema"] = {"$ref": content["schema"]["$ref"]}
    return page
