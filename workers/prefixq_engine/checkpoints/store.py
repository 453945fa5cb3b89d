"""All that the engine knows of where checkpoints are kept. Its methods are called from background threads."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Protocol

Content = Sequence[bytes | memoryview]


@dataclass(frozen=True)
class Part:
    """A stored object. A checkpoint is a chain of blocks, which others may share, and a resume object at its end."""

    key: str
    parent: str
    """The key of the block before it. Before the first block, that of the empty prefix."""
    start: int
    stop: int
    resumes: bool


class StoreFull(Exception):
    """The store's budget has no room, and nothing in it may go yet."""


class Store(Protocol):
    def find(self, keys: Collection[str]) -> list[Part]:
        """The stored blocks with these keys, and the stored resume objects with these parents."""

    def touch(self, keys: Collection[str]) -> None:
        """These are of use now, so they and the blocks before them should stay."""

    def read(self, part: Part) -> bytes:
        """Raises FileNotFoundError if it is gone. The engine checks whatever comes."""

    def reject(self, parts: Sequence[Part]) -> None:
        """Find these no more, and let the next write replace them."""

    def write(self, sizes: dict[Part, int], content: Callable[[Part], Content]) -> None:
        """Store those of a checkpoint's parts that are not there yet."""
