"""Numbers times a function of their gates, in one pass."""

import triton
import triton.language as tl
from torch import Tensor

from prefixq_engine.backends import operations
from prefixq_engine.backends.cuda.gpu import Gpu
from prefixq_engine.backends.cuda.tiles import TILE, cover, padded, rounded, rows_of
from prefixq_engine.backends.operations import GateFunction

FUNCTIONS: dict[GateFunction | None, int] = {None: 0, "silu": 1, "gelu": 2, "sigmoid": 3}
"""As kernels number them."""
CLAMP_LIMIT = tl.constexpr(operations.CLAMP_LIMIT)
CLAMPED_SLOPE = tl.constexpr(operations.CLAMPED_SLOPE)


def gate(gpu: Gpu, function: GateFunction, x: Tensor, gates: Tensor) -> Tensor:
    """A `Gating`."""
    x = rows_of(x)
    gates = rows_of(gates)
    out = x.new_empty(x.shape)
    size = x.shape[1:].numel()
    width = min(padded(size), TILE // 4)
    height = TILE // width
    gpu.launch(
        _gate,
        (cover(len(x), height), cover(size, width)),
        *(x, x.stride(0), gates, gates.stride(0), len(x), FUNCTIONS[function], out),
        SIZE=size,
        HEIGHT=height,
        WIDTH=width,
    )
    return out


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(-x))


@triton.jit
def activate(x: tl.tensor, function: tl.tensor) -> tl.tensor:
    """By one of `FUNCTIONS`, other than None. SiLU and GELU are both x * sigmoid of something."""
    inner = tl.where(function == 2, x * (1.5957691 + 0.07135482 * x * x), x)
    return tl.where(function == 3, 1.0, x) * sigmoid(inner)


@triton.jit
def clamped_swiglu(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    """As `composed.clamped_swiglu`. These comparisons keep a NaN, which a minimum would hide."""
    gate = tl.where(gate > CLAMP_LIMIT, CLAMP_LIMIT, gate)
    up = tl.where(up > CLAMP_LIMIT, CLAMP_LIMIT, up)
    up = tl.where(up < -CLAMP_LIMIT, -CLAMP_LIMIT, up)
    return gate * sigmoid(gate * CLAMPED_SLOPE) * (up + 1)


@triton.jit(do_not_specialize=["rows", "function"])
def _gate(
    x: tl.tensor, x_stride: tl.tensor, gates: tl.tensor, gate_stride: tl.tensor, rows: tl.tensor, function: tl.tensor,
    out: tl.tensor, SIZE: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    row = (tl.program_id(0) * HEIGHT + tl.arange(0, HEIGHT)).to(tl.int64)[:, None]
    column = (tl.program_id(1) * WIDTH + tl.arange(0, WIDTH))[None, :]
    mask = (row < rows) & (column < SIZE)
    values = tl.load(x + row * x_stride + column, mask, 0.0).to(tl.float32)
    opening = activate(tl.load(gates + row * gate_stride + column, mask, 0.0).to(tl.float32), function)
    tl.store(out + row * SIZE + column, rounded(values * opening, out), mask)
