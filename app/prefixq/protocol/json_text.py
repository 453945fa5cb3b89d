"""JSON as it crosses the service's edges."""

import json
from typing import Any

MAX_REQUEST_BYTES = 32 << 20
"""For one request: an HTTP body, or a line of a batch file."""
MAX_DEPTH = 64


def parse_json(text: str | bytes) -> Any:
    """Raises ValueError with a message fit for the user."""
    too_deep = ValueError(f"it is nested more than {MAX_DEPTH} levels deep")
    try:
        value = json.loads(text)
    except RecursionError:
        raise too_deep from None
    except json.JSONDecodeError as error:
        raise ValueError(f"{error.msg.removesuffix(' at')} at character {error.pos + 1}") from None
    level = [value]
    for _ in range(MAX_DEPTH):
        children = (
            item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)
        )
        if not (level := [child for items in children for child in items if isinstance(child, dict | list)]):
            return value
    raise too_deep


def to_json(value: Any) -> str:
    """Plain ASCII, so that NUL, line separators and lone surrogates survive any database and any line splitter."""
    return json.dumps(value, separators=(",", ":"))
