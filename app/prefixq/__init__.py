"""Batch inference for GGUF models that computes each shared prompt prefix once.

`run` answers questions about the rows of a table, and `load` keeps a model loaded between such calls.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from prefixq.library.service import BatchError, Service, load, run

__all__ = ["BatchError", "Service", "load", "run"]


def __getattr__(name: str) -> Any:
    """Imports the library when it is first used, so that the commands and the servers start without it."""
    if name not in __all__:
        raise AttributeError(f"module 'prefixq' has no attribute {name!r}")
    from prefixq.library import service

    return getattr(service, name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
