"""The FastAPI application."""

from importlib.metadata import version

from fastapi import FastAPI

from prefixq.api import batches, files, jobs, status
from prefixq.api.bodies import AsciiJson
from prefixq.api.errors import handle_errors
from prefixq.api.service import Service


def create_app(service: Service) -> FastAPI:
    app = FastAPI(title="prefixq", version=version("prefixq"), default_response_class=AsciiJson, redoc_url=None)
    app.state.service = service
    handle_errors(app)
    for module in (files, batches, jobs, status):
        app.include_router(module.router)
    return app
