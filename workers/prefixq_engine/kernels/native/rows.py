"""The native forms of `kernels.rows`."""

import torch
from torch import Tensor

from prefixq_engine.kernels.native.library import Library, rows_of


def rms_norm(library: Library, weight: Tensor, epsilon: float, x: Tensor) -> Tensor:
    """`weight` is [1, size] or [heads, size]."""
    x, out, (lines, size) = rows_of(x), torch.empty(x.shape), weight.shape
    assert x.shape[-1] == size
    given = (x.data_ptr(), x.shape[0], x.stride(0), x.shape[1] if x.dim() == 3 else 1, size)
    library.call("rms_norm", *given, weight.data_ptr(), lines, epsilon, out.data_ptr(), library.threads)
    return out


def rotate_(library: Library, heads: Tensor, turns: Tensor) -> None:
    rows, count, size = heads.shape
    assert rows_of(heads) is heads
    assert turns.is_contiguous()
    assert 2 * turns.shape[1] <= size
    given = (heads.data_ptr(), rows, heads.stride(0), count, size)
    library.call("rotate", *given, turns.data_ptr(), turns.shape[1], library.threads)
