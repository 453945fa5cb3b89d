"""What the kernels have in common."""

import triton
import triton.language as tl
from torch import Tensor

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
EXACT = tl.constexpr("ieee")  # Triton 3.6 takes no plain string as a default.
TILE = 4096
"""The numbers that one program takes, where any shape would do."""


def cover(count: int, size: int) -> int:
    """How many tiles of `size` it takes to cover `count`."""
    return -(-count // size)


def padded(size: int, least: int = 16) -> int:
    """A tile's sides are powers of two, and those of a product at least 16."""
    return max(least, 1 << (size - 1).bit_length())


def rows_of(x: Tensor) -> Tensor:
    """The same numbers, with those of each row next to each other."""
    dense = x.stride(-1) == 1 and (x.dim() == 2 or x.stride(1) == x.shape[2])
    return x if dense else x.contiguous()


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor = None, PRECISION: tl.constexpr = EXACT) -> tl.tensor:
    if INTERPRETED:  # NumPy has no bfloat16.
        a = a.to(tl.float32)
        b = b.to(tl.float32)
    return tl.dot(a, b, total, input_precision=PRECISION)


@triton.jit
def rounded(x: tl.tensor, like: tl.tensor) -> tl.tensor:
    """To the type that a pointer points to."""
    if INTERPRETED and like.dtype.element_ty == tl.bfloat16:  # The interpreter cuts off where a GPU rounds.
        bits = x.to(tl.uint32, bitcast=True)
        return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:  # noqa: RET505 - Triton would compile what follows a return.
        return x.to(like.dtype.element_ty)
