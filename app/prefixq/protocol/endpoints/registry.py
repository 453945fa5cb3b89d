"""The table of endpoints. The routes, the batch reader, the dispatcher and the worker all read it."""

from collections.abc import Mapping
from typing import Any

from prefixq.protocol.endpoints.chat import Chat
from prefixq.protocol.endpoints.completions import Completions
from prefixq.protocol.endpoints.decisions import Decisions
from prefixq.protocol.endpoints.embeddings import Embeddings
from prefixq.protocol.endpoints.endpoint import Endpoint
from prefixq.protocol.endpoints.responses import Responses

_TABLE: list[Endpoint[Any]] = [
    Chat(),
    Completions(),
    Responses(),
    Decisions(),
    Embeddings(),
]

ENDPOINTS: Mapping[str, Endpoint[Any]] = {endpoint.url: endpoint for endpoint in _TABLE}
URLS = tuple(ENDPOINTS)


def with_version(url: Any) -> Any:
    """Return an endpoint's URL for Azure's spelling of it, which lacks `/v1`. Any other value stays as it is."""
    return f"/v1{url}" if isinstance(url, str) and f"/v1{url}" in ENDPOINTS else url
