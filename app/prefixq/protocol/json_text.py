"""JSON as it crosses the service's edges."""

import json
from typing import Any

MAX_REQUEST_BYTES = 32 << 20
"""For one request: an HTTP body, or a line of a batch file."""
MAX_DEPTH = 64


def parse_json(text: str | bytes) -> Any:
    """Parse JSON of bounded depth. Raises ValueError with a message that is fit for the user."""
    too_deep = ValueError(f"it is nested more than {MAX_DEPTH} levels deep")
    try:
        value = json.loads(text)
    except RecursionError:
        raise too_deep from None
    except json.JSONDecodeError as error:
        raise ValueError(f"{error.msg.removesuffix(' at')} at character {error.pos + 1}") from None
    level = [value]
    for _ in range(MAX_DEPTH):
        containers = [item for item in level if isinstance(item, dict | list)]
        level = [child for container in containers for child in _nested_in(container)]
        if not level:
            return value
    raise too_deep


def _nested_in(container: dict[str, Any] | list[Any]) -> list[Any]:
    items = container.values() if isinstance(container, dict) else container
    return [item for item in items if isinstance(item, dict | list)]


def to_json(value: Any) -> str:
    """Write plain ASCII, so that NUL, line separators and lone surrogates survive any database and line splitter."""
    return json.dumps(value, separators=(",", ":"))
