"""Turns templates, and failures, into pages. Every value is escaped, and the browser may load only from this server."""

from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any

import jinja2
from fastapi import Request, Response
from fastapi.responses import HTMLResponse
from fastapi.routing import APIRoute

from prefixq.api.errors import EXPECTED, HEADERS, as_request_error
from prefixq.times import ago, duration

PAGE_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; style-src 'self'; script-src 'self'; img-src 'self'; connect-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "x-content-type-options": "nosniff",
    "cache-control": "no-store",
}

_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters.update(ago=ago, duration=duration, number="{:,}".format, percent="{:.1%}".format)


def render(request: Request, template: str, *, status: int = 200, **values: Any) -> HTMLResponse:
    """Returns the page. Its links are relative, so it works under any prefix that a proxy gives it."""
    root = "../" * (request.url.path.count("/") - 1) or "./"
    html = _TEMPLATES.get_template(template).render(root=root, address=str(request.base_url).rstrip("/"), **values)
    content = html.encode(errors="replace")  # JSON can hold a lone surrogate, and UTF-8 cannot.
    return HTMLResponse(content, status, PAGE_HEADERS | HEADERS.get(status, {}))


class PageRoute(APIRoute):
    """A route whose failures are pages too. A missing key gives the form that asks for one."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_or_explain(request: Request) -> Response:
            try:
                return await handle(request)
            except EXPECTED as exception:
                error = as_request_error(request, exception)
            if error.status == 401:
                batch_id = request.path_params.get("batch_id", "")
                return render(request, "sign_in.html", status=401, was_refused=False, batch_id=batch_id)
            may_retry = error.status >= 500 and request.method == "GET"  # A refresh cannot send a form again.
            return render(request, "error.html", status=error.status, error=error, may_retry=may_retry)

        return handle_or_explain
