"""Token sequences, as every part of the engine passes them."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

Tokens = NDArray[np.int32]


def as_tokens(ids: Iterable[int]) -> Tokens:
    return np.fromiter(ids, dtype=np.int32)


def common_length(a: Tokens, b: Tokens) -> int:
    """The length of the longest common prefix."""
    length = min(len(a), len(b))
    if a[:length].tobytes() == b[:length].tobytes():  # The usual case. NumPy would take several times as long.
        return length
    differs = a[:length] != b[:length]
    first = int(differs.argmax())
    return first if differs[first] else length
