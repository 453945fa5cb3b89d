"""A cache that is bounded in bytes. A bare GPU host has no library for that."""

import sys
import threading
from collections import deque
from collections.abc import Callable
from typing import TypeVar

Value = TypeVar("Value")

ENTRY_BYTES = 256
"""What an entry takes besides its key and its value's contents."""


class BoundedCache(dict[str, Value]):
    """`cache[text]` is `compute(text)`. A hit costs what it does in any dict, and several threads may use it.

    The oldest entries go when all exceed `max_bytes`, but the newest always stays. `size_of` gives a value's bytes.
    """

    def __init__(self, compute: Callable[[str], Value], size_of: Callable[[str, Value], int], max_bytes: int) -> None:
        self._compute = compute
        self._size_of = size_of
        self._max_bytes = max_bytes
        self._bytes = 0
        self._oldest_first: deque[tuple[str, int]] = deque()
        self._lock = threading.Lock()

    def __missing__(self, text: str) -> Value:
        value = self._compute(text)
        size = ENTRY_BYTES + sys.getsizeof(text) + self._size_of(text, value)
        with self._lock:
            if text not in self:
                self._make_room(size)
                self[text] = value
                self._oldest_first.append((text, size))
                self._bytes += size
        return value

    def _make_room(self, size: int) -> None:
        while self._oldest_first and self._bytes + size > self._max_bytes:
            text, freed = self._oldest_first.popleft()
            del self[text]
            self._bytes -= freed
