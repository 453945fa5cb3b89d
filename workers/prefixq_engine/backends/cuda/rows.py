"""RMS norm and RoPE on a GPU. A line is one head of one row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from prefixq_engine.backends.cuda.gating import sigmoid
from prefixq_engine.backends.cuda.gpu import Gpu
from prefixq_engine.backends.cuda.tiles import TILE, cover, padded, rounded, rows_of


def rms_norm(gpu: Gpu, weight: Tensor, epsilon: float, x: Tensor, gates: Tensor | None = None) -> Tensor:
    """`weight` is [1, size] or [heads, size]. The result is multiplied by the SiLU of `gates`, if there are any."""
    x = rows_of(x)
    gates = None if gates is None else gates.contiguous()
    out = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    size = x.shape[-1]
    heads = x.shape[1] if x.dim() == 3 else 1
    lines = max(1, TILE // padded(size))  # For each program.
    weight_stride = size if len(weight) > 1 else 0
    given = (x, x.stride(0), len(x) * heads, heads, weight, weight_stride, epsilon, gates, out)
    gpu.launch(_norm, (cover(len(x) * heads, lines),), *given, SIZE=size, PADDED=padded(size), LINES=lines)
    return out


def rotate_(gpu: Gpu, heads: Tensor, rotations: Tensor) -> None:
    """Rotates `heads`, [rows, heads, size], in place by cosines and sines, [rows, pairs, 2]."""
    rows, count, size = heads.shape
    pairs = rotations.shape[1]
    assert rows_of(heads) is heads
    lines = max(1, TILE // 2 // padded(pairs))
    given = (heads, heads.stride(0), rows * count, count, rotations.contiguous())
    gpu.launch(
        _rotate, (cover(rows * count, lines),), *given, SIZE=size, PAIRS=pairs, PADDED=padded(pairs), LINES=lines
    )


@triton.jit(do_not_specialize=["lines", "heads"])
def _norm(
    x: tl.tensor, stride: tl.tensor, lines: tl.tensor, heads: tl.tensor, weight: tl.tensor, weight_stride: tl.tensor,
    epsilon: tl.tensor, gates: tl.tensor, out: tl.tensor, SIZE: tl.constexpr, PADDED: tl.constexpr, LINES: tl.constexpr,
) -> None:  # fmt: skip
    line = (tl.program_id(0) * LINES + tl.arange(0, LINES)).to(tl.int64)[:, None]
    d = tl.arange(0, PADDED)[None, :]
    mask = (line < lines) & (d < SIZE)
    head = line % heads
    values = tl.load(x + line // heads * stride + head * SIZE + d, mask, 0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(values * values, 1) / SIZE + epsilon)[:, None]
    gain = tl.load(weight + head * weight_stride + d, mask, 0.0)
    if gates is not None:
        gate = tl.load(gates + line * SIZE + d, mask, 0.0).to(tl.float32)
        gain *= gate * sigmoid(gate)
    tl.store(out + line * SIZE + d, rounded(values * scale * gain, out), mask)


@triton.jit(do_not_specialize=["lines", "heads"])
def _rotate(
    x: tl.tensor, stride: tl.tensor, lines: tl.tensor, heads: tl.tensor, rotations: tl.tensor,
    SIZE: tl.constexpr, PAIRS: tl.constexpr, PADDED: tl.constexpr, LINES: tl.constexpr,
) -> None:  # fmt: skip
    line = (tl.program_id(0) * LINES + tl.arange(0, LINES)).to(tl.int64)[:, None]
    d = tl.arange(0, 2 * PADDED)[None, :]
    mask = (line < lines) & (d < 2 * PAIRS)
    row = line // heads
    at = x + row * stride + line % heads * SIZE + d
    real, imaginary = tl.split(tl.reshape(tl.load(at, mask, 0.0).to(tl.float32), (LINES, PADDED, 2)))
    cosine, sine = tl.split(tl.reshape(tl.load(rotations + row * 2 * PAIRS + d, mask, 0.0), (LINES, PADDED, 2)))
    rotated = tl.interleave(real * cosine - imaginary * sine, real * sine + imaginary * cosine)
    tl.debug_barrier()  # It works in place, and another thread may have yet to read.
    tl.store(at, rounded(rotated, x), mask)
