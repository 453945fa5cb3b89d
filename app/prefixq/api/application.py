"""The FastAPI application."""

from importlib.metadata import version

from fastapi import Depends, FastAPI
from prometheus_client import CollectorRegistry

from prefixq.api import batches, files, jobs, models, status
from prefixq.api.access import authenticate
from prefixq.api.bodies import AsciiJson
from prefixq.api.errors import handle_errors
from prefixq.api.metrics import CountRequests, QueueMetrics
from prefixq.api.service import Service


def create_app(service: Service) -> FastAPI:
    app = FastAPI(title="prefixq", version=version("prefixq"), default_response_class=AsciiJson, redoc_url=None)
    app.state.service = service
    app.state.registry = CollectorRegistry()
    app.state.registry.register(QueueMetrics(service.database))
    app.add_middleware(CountRequests, registry=app.state.registry)
    handle_errors(app)
    for module in (files, batches, jobs, models):
        # Here and not only in the routes, so that no body is read before the key is checked.
        app.include_router(module.router, dependencies=[Depends(authenticate)])
    app.include_router(status.router)
    return app
