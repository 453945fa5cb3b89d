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
    differs = a[:length] != b[:length]
    return int(differs.argmax()) if differs.any() else length
