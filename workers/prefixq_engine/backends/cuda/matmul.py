"""Products with a matrix in planes. A tile of weights is expanded in registers, just before its use."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from prefixq_engine.backends.cuda.gpu import Gpu
from prefixq_engine.backends.cuda.planes import Planes
from prefixq_engine.backends.cuda.tiles import TILE, cover, dot, padded, rounded
from prefixq_engine.backends.operations import Activation

ACTIVATIONS: dict[Activation | None, int] = {None: 0, "silu": 1, "gelu": 2}
TIMES, PLUS = 1, 2
LOW_TILE, HIGH_TILE = 16, 64
"""The rows of a tile."""


@dataclass(frozen=True)
class Routes:
    """Pairs of a row and one of its experts, sorted by expert and cut into tiles. The host knows none of the counts."""

    height: int
    experts: int
    pairs: Tensor
    tiles: Tensor
    """[tiles, 3]: the expert, and where the tile starts and stops in `pairs`. Spare tiles are empty."""

    @classmethod
    def of(cls, chosen: Tensor, experts: int) -> "Routes":
        """`chosen` is [rows, used]: each row's experts."""
        count = chosen.numel()
        device = chosen.device
        height = LOW_TILE if count <= LOW_TILE * experts else HIGH_TILE
        sorted_experts, pairs = chosen.flatten().sort(stable=True)

        # For each expert: where its pairs start, and which tiles it has.
        pair_starts = torch.searchsorted(sorted_experts, torch.arange(experts + 1, device=device))
        tile_counts = (pair_starts.diff() + height - 1) // height
        tile_stops = tile_counts.cumsum(0)
        tile_starts = tile_stops - tile_counts

        # For each tile, of as many as any choice could need: its expert and its first pair.
        tile = torch.arange(min(count, count // height + experts), device=device)
        expert = torch.searchsorted(tile_stops, tile, right=True).clamp_(max=experts - 1)
        first_pair = pair_starts[expert] + (tile - tile_starts[expert]) * height
        return cls(height, experts, pairs, torch.stack([expert, first_pair, pair_starts[expert + 1]], 1))


def multiply(
    gpu: Gpu,
    planes: Planes,
    x: Tensor,
    out: Tensor,
    bias: Tensor | None = None,
    activation: Activation | None = None,
    combine: int = 0,
    other: Tensor | None = None,
    routes: Routes | None = None,
) -> None:
    """out = activation(x planes + bias), then TIMES or PLUS `other`, which is laid out as `out` is.

    With `routes`, the planes are those of all experts, `out` has a row for each pair, and `x` one for each row or pair.
    """
    outputs = out.shape[1]
    if routes:
        height = routes.height
        width = 64
        row_tiles = len(routes.tiles)
        pairs_per_input = len(out) // max(1, len(x))
    else:
        height = LOW_TILE if len(x) <= LOW_TILE else HIGH_TILE
        width = 32  # A dense layer needs narrow tiles to fill the GPU.
        row_tiles = cover(len(x), height)
    gpu.launch(
        _multiply,
        (row_tiles, cover(outputs, width)),
        *(x, x.stride(0), len(x)),
        *((routes.tiles, routes.pairs, pairs_per_input) if routes else (None, None, 1)),
        *(out, out.stride(0), outputs, bias),
        *(ACTIVATIONS[activation], combine, out if other is None else other),
        *_tensors(planes),
        **_form(planes),
        DEPTH=_depth(planes, 128 if x.dtype == torch.bfloat16 else 32),
        HEIGHT=height,
        WIDTH=width,
    )


def expand(gpu: Gpu, planes: Planes, out: Tensor, rows: Tensor | None = None) -> None:
    """All of the matrix, or its `rows`."""
    depth = _depth(planes, 256)
    grid = (cover(len(out), TILE // depth), cover(planes.inputs, depth))
    given = (out, len(out), rows, len(planes))
    gpu.launch(_expand, grid, *given, *_tensors(planes), **_form(planes), DEPTH=depth, WIDTH=TILE // depth)


def _depth(planes: Planes, most: int) -> int:
    """Codes are read without a mask, so a tile must divide the inputs."""
    if planes.form is None:
        return min(most, padded(planes.inputs))
    return min(most, planes.inputs & -planes.inputs)  # The largest power of two that divides them.


def _tensors(planes: Planes) -> tuple[Tensor | None, ...]:
    return planes.low, planes.high, planes.scales, planes.offsets, planes.table


def _form(planes: Planes) -> dict[str, int]:
    """The kernels' constants for the matrix's type. With LOW at 0, the weights are plain floats."""
    form = planes.form
    if form is None:
        return {"INPUTS": planes.inputs, "LOW": 0, "HIGH": 0, "GROUP": 0, "ZERO": 0}
    return {
        "INPUTS": planes.inputs,
        "LOW": form.low_bits,
        "HIGH": form.high_bits,
        "GROUP": form.group,
        "ZERO": form.zero,
    }


@triton.jit
def _fields(
    words: tl.tensor, row: tl.tensor, tile: tl.tensor, INPUTS: tl.constexpr, BITS: tl.constexpr, DEPTH: tl.constexpr
) -> tl.tensor:
    """[rows, DEPTH]: one plane's part of the codes."""
    word = tile * (DEPTH * BITS // 32) + tl.arange(0, DEPTH * BITS // 32)
    packed = tl.load(words + row[:, None] * (INPUTS * BITS // 32) + word[None, :])
    fields = packed[:, :, None] >> (tl.arange(0, 32 // BITS) * BITS)[None, None, :] & ((1 << BITS) - 1)
    return tl.reshape(fields, (row.shape[0], DEPTH))


@triton.jit
def _by_group(
    values: tl.tensor, row: tl.tensor, tile: tl.tensor, INPUTS: tl.constexpr, GROUP: tl.constexpr, DEPTH: tl.constexpr
) -> tl.tensor:
    """[rows, groups, 1]: the scales or the offsets."""
    group = tile * (DEPTH // GROUP) + tl.arange(0, DEPTH // GROUP)
    return tl.load(values + row[:, None] * (INPUTS // GROUP) + group[None, :]).to(tl.float32)[:, :, None]


@triton.jit
def _weights(
    like: tl.tensor, row: tl.tensor, tile: tl.tensor,
    low: tl.tensor, high: tl.tensor, scales: tl.tensor, offsets: tl.tensor, table: tl.tensor,
    INPUTS: tl.constexpr, LOW: tl.constexpr, HIGH: tl.constexpr, GROUP: tl.constexpr, ZERO: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[rows, DEPTH]: the weights of those rows of the matrix for one tile of inputs, in the type of `like`."""
    if LOW == 0:
        k = (tile * DEPTH + tl.arange(0, DEPTH))[None, :]
        weights = tl.load(low + row[:, None] * INPUTS + k, k < INPUTS, 0.0)
    else:
        codes = _fields(low, row, tile, INPUTS, LOW, DEPTH)
        if HIGH > 0:
            codes |= _fields(high, row, tile, INPUTS, HIGH, DEPTH) << LOW
        if table is not None:
            values = tl.load(table + codes)
        else:  # In the low bits of 2 ** 23, a code is a float already. That is faster than converting it.
            values = (codes | 0x4B000000).to(tl.float32, bitcast=True) - (8388608.0 + ZERO)
        groups = tl.reshape(values, (row.shape[0], DEPTH // GROUP, GROUP))
        groups *= _by_group(scales, row, tile, INPUTS, GROUP, DEPTH)
        if offsets is not None:
            groups -= _by_group(offsets, row, tile, INPUTS, GROUP, DEPTH)
        weights = rounded(tl.reshape(groups, (row.shape[0], DEPTH)), like)
    return weights


@triton.jit(do_not_specialize=["rows", "repeats", "activation", "combine"])
def _multiply(
    x: tl.tensor, x_stride: tl.tensor, rows: tl.tensor, tiles: tl.tensor, pairs: tl.tensor, repeats: tl.tensor,
    out: tl.tensor, out_stride: tl.tensor, outputs: tl.tensor, bias: tl.tensor,
    activation: tl.tensor, combine: tl.tensor, other: tl.tensor,
    low: tl.tensor, high: tl.tensor, scales: tl.tensor, offsets: tl.tensor, table: tl.tensor,
    INPUTS: tl.constexpr, LOW: tl.constexpr, HIGH: tl.constexpr, GROUP: tl.constexpr, ZERO: tl.constexpr,
    DEPTH: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """A program computes HEIGHT rows by WIDTH outputs, taking DEPTH inputs at a time."""
    column = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    matrix_row = tl.minimum(column, outputs - 1).to(tl.int64)
    if tiles is not None:
        line = tiles + 3 * tl.program_id(0)
        first = tl.load(line + 1)
        stop = tl.load(line + 2)
        if first >= stop:
            return
        member = first + tl.arange(0, HEIGHT) < stop
        row = tl.load(pairs + first + tl.arange(0, HEIGHT), member, 0)
        matrix_row += tl.load(line) * outputs
    else:
        row = (tl.program_id(0) * HEIGHT + tl.arange(0, HEIGHT)).to(tl.int64)
        member = row < rows
    sources = x + (row // repeats * x_stride)[:, None]
    total = tl.zeros((HEIGHT, WIDTH), tl.float32)
    for tile in range((INPUTS + DEPTH - 1) // DEPTH):
        k = (tile * DEPTH + tl.arange(0, DEPTH))[None, :]
        weights = _weights(
            x, matrix_row, tile, low, high, scales, offsets, table, INPUTS, LOW, HIGH, GROUP, ZERO, DEPTH
        )
        total = dot(tl.load(sources + k, member[:, None] & (k < INPUTS), 0.0), tl.trans(weights), total)

    if bias is not None:
        total += tl.load(bias + matrix_row).to(tl.float32)[None, :]
    if activation != 0:  # SiLU and GELU are both x * sigmoid of something.
        total /= 1 + tl.exp(-tl.where(activation == 1, total, total * (1.5957691 + 0.07135482 * total * total)))
    at = row[:, None] * out_stride + column[None, :]
    mask = member[:, None] & (column < outputs)[None, :]
    if combine != 0:
        beside = tl.load(other + at, mask, 0.0).to(tl.float32)
        total = tl.where(combine == 1, total * beside, total + beside)
    tl.store(out + at, rounded(total, out), mask)


@triton.jit(do_not_specialize=["count", "outputs"])
def _expand(
    out: tl.tensor, count: tl.tensor, rows: tl.tensor, outputs: tl.tensor,
    low: tl.tensor, high: tl.tensor, scales: tl.tensor, offsets: tl.tensor, table: tl.tensor,
    INPUTS: tl.constexpr, LOW: tl.constexpr, HIGH: tl.constexpr, GROUP: tl.constexpr, ZERO: tl.constexpr,
    DEPTH: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """A program expands WIDTH rows by DEPTH inputs."""
    line = (tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)).to(tl.int64)
    tile = tl.program_id(1)
    row = line
    if rows is not None:
        row = tl.load(rows + line, line < count, 0).to(tl.int64)
    row = tl.minimum(row, outputs - 1)
    weights = _weights(out, row, tile, low, high, scales, offsets, table, INPUTS, LOW, HIGH, GROUP, ZERO, DEPTH)
    k = (tile * DEPTH + tl.arange(0, DEPTH))[None, :]
    tl.store(out + line[:, None] * INPUTS + k, weights, (line < count)[:, None] & (k < INPUTS))
