"""The bodies of POST /v1/batches and POST /v1/jobs."""

import re
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator

from prefixq.protocol.batch_file import MAX_CUSTOM_ID
from prefixq.protocol.endpoints.registry import URLS, with_version
from prefixq.protocol.metadata import Metadata
from prefixq.protocol.shape import Shape

MAX_PRIORITY = 100
URGENT = MAX_PRIORITY + 1
"""The priority of a request whose client is waiting on the connection."""
UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}

if TYPE_CHECKING:
    EndpointUrl = str
else:
    EndpointUrl = Annotated[Literal[URLS], BeforeValidator(with_version)]


class Expiry(Shape):
    anchor: Literal["created_at"]
    seconds: int = Field(ge=1, le=365 * 86400)


class BatchSubmission(Shape):
    input_file_id: str = Field(max_length=64)
    endpoint: EndpointUrl
    completion_window: str = "24h"
    metadata: Metadata | None = None
    output_expires_after: Expiry | None = None

    @field_validator("completion_window")
    @classmethod
    def _is_a_duration(cls, window: str) -> str:
        if not re.fullmatch(r"[0-9]{1,4}[smhd]", window) or int(window[:-1]) == 0:
            raise ValueError("write up to four digits and s, m, h or d, such as '24h'")
        return window

    @property
    def window_seconds(self) -> int:
        return int(self.completion_window[:-1]) * UNIT_SECONDS[self.completion_window[-1]]


class JobSubmission(Shape):
    url: EndpointUrl
    body: dict[str, Any]
    method: Literal["POST", "post"] = "POST"
    """Accepted so that a batch file's line can be posted as it is."""
    custom_id: str | None = Field(None, max_length=MAX_CUSTOM_ID)
    priority: int = Field(0, ge=-MAX_PRIORITY, le=MAX_PRIORITY)
    """Higher runs first."""

    @field_validator("custom_id", mode="before")
    @classmethod
    def _number_as_text(cls, value: Any) -> Any:
        return str(value) if type(value) is int else value
