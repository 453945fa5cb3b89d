"""An object is written under a temporary name, and gets its own once it is whole."""

import secrets
from collections.abc import Iterable

Parts = Iterable[bytes | memoryview]
PARTIAL = ".partial"


def partial_name(name: str) -> str:
    """Return a temporary name. It is unique, since two processes may write the same object at once."""
    return f".{name[:200]}.{secrets.token_hex(4)}{PARTIAL}"
