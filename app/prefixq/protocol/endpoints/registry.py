"""The table of endpoints. The routes, the batch reader, the dispatcher and the worker all read it."""

from collections.abc import Mapping
from typing import Any

from prefixq.protocol.endpoints.chat import Chat
from prefixq.protocol.endpoints.completions import Completions
from prefixq.protocol.endpoints.endpoint import Endpoint

_TABLE: list[Endpoint[Any]] = [
    Chat(),
    Completions(),
]

ENDPOINTS: Mapping[str, Endpoint[Any]] = {endpoint.url: endpoint for endpoint in _TABLE}
URLS = tuple(ENDPOINTS)
