"""Products with a matrix in planes. A tile of weights is expanded in registers, just before its use."""

import triton
import triton.language as tl
from torch import Tensor

from prefixq_engine.backends.cuda import unpacking
from prefixq_engine.backends.cuda.gating import FUNCTIONS, activate, clamped_swiglu
from prefixq_engine.backends.cuda.gpu import Gpu
from prefixq_engine.backends.cuda.planes import Planes
from prefixq_engine.backends.cuda.routing import Routes
from prefixq_engine.backends.cuda.tiles import TILE, cover, dot, rounded
from prefixq_engine.backends.cuda.unpacking import DEPTH, STRIP, read_tile
from prefixq_engine.backends.operations import Activation

TIMES, PLUS = 1, 2
LOW_TILE, HIGH_TILE = 16, 64
"""The rows of a program."""
WIDTH = 64
"""Its outputs: 16 for each warp, so that no two expand the same weights."""
STAGES = {LOW_TILE: 5, HIGH_TILE: 3}
"""Few rows make few programs, and each must then have more loads under way."""


def tile_height(rows: int) -> int:
    return LOW_TILE if rows <= LOW_TILE else HIGH_TILE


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
    gated: bool = False,
    clamped: bool = False,
) -> None:
    """out = activation(x planes + bias), then TIMES or PLUS `other`, which is laid out as `out` is.

    If `gated`, the planes' first half are gates and the second half ups, and out = activation(gate(x)) * up(x).
    If `clamped`, out is the clamped SwiGLU of gates and ups instead. Unless `gated`, the gates are then `other`.
    With `routes`, the planes are those of all experts, `out` has a row for each pair, and `x` one for each row or pair.
    """
    outputs = out.shape[1]
    if routes:
        height = routes.height
        row_tiles = len(routes.tiles)
        pairs_per_input = len(out) // max(1, len(x))
    else:
        height = tile_height(len(x))
        row_tiles = cover(len(x), height)
    gpu.launch(
        _multiply,
        (row_tiles, cover(2 * outputs if gated else outputs, WIDTH)),
        *(x, x.stride(0), len(x)),
        *((routes.tiles, routes.pairs, pairs_per_input) if routes else (None, None, 1)),
        *(out, out.stride(0), outputs, bias, len(planes) // 2 if gated else None),
        *(FUNCTIONS[activation], combine, out if other is None else other),
        *unpacking.tensors(planes),
        **unpacking.constants(planes),
        CLAMPED=clamped,
        HEIGHT=height,
        WIDTH=WIDTH,
        num_stages=STAGES[height],
    )


def expand(gpu: Gpu, planes: Planes, out: Tensor, rows: Tensor | None = None) -> None:
    """All of the matrix, or its `rows`."""
    width = TILE // DEPTH.value
    gpu.launch(
        _expand,
        (cover(len(out), width) * cover(planes.inputs, DEPTH.value),),
        *(out, len(out), rows, len(planes)),
        *unpacking.tensors(planes),
        **unpacking.constants(planes),
        WIDTH=width,
    )


@triton.jit(do_not_specialize=["rows", "repeats", "activation", "combine"])
def _multiply(
    x: tl.tensor, x_stride: tl.tensor, rows: tl.tensor, tiles: tl.tensor, pairs: tl.tensor, repeats: tl.tensor,
    out: tl.tensor, out_stride: tl.tensor, outputs: tl.tensor, bias: tl.tensor, first_up: tl.tensor,
    activation: tl.tensor, combine: tl.tensor, other: tl.tensor,
    low: tl.tensor, high: tl.tensor, scales: tl.tensor, offsets: tl.tensor, table: tl.tensor, ramp: tl.tensor,
    INPUTS: tl.constexpr, LOW: tl.constexpr, HIGH: tl.constexpr, GROUP: tl.constexpr, ZERO: tl.constexpr,
    CLAMPED: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """A program computes WIDTH outputs of HEIGHT rows. The weights are on the left, where registers may hold them."""
    column = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    if first_up is not None:  # Each gate is followed by its up.
        matrix_row = (tl.minimum(column // 2, outputs - 1) + column % 2 * first_up).to(tl.int64)
        column = tl.program_id(1) * (WIDTH // 2) + tl.arange(0, WIDTH // 2)
    else:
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
    sources = x + (row // repeats * x_stride)[None, :]
    total = tl.zeros((WIDTH, HEIGHT), tl.float32)
    if LOW == 0:
        STEP: tl.constexpr = 32 if x.dtype.element_ty == tl.float32 else 64
        for start in range(0, INPUTS, STEP):
            k = start + tl.arange(0, STEP)
            weights = tl.load(low + matrix_row[:, None] * INPUTS + k[None, :], (k < INPUTS)[None, :], 0.0)
            total = dot(weights, _inputs(sources, member, k, INPUTS), total)
    else:
        for tile in range((INPUTS + DEPTH - 1) // DEPTH):
            strips = read_tile(
                x, matrix_row, tile, low, high, scales, offsets, table, ramp, INPUTS, LOW, HIGH, GROUP, ZERO
            )
            for index in tl.static_range(2):
                k = tl.arange(0, STRIP) + tile * DEPTH + index * STRIP
                total = dot(strips[index], _inputs(sources, member, k, INPUTS), total)

    if bias is not None:
        total += tl.load(bias + matrix_row).to(tl.float32)[:, None]
    if first_up is not None:
        gate, up = tl.split(tl.permute(tl.reshape(total, (WIDTH // 2, 2, HEIGHT)), 0, 2, 1))
        total = clamped_swiglu(gate, up) if CLAMPED else activate(gate, activation) * up
    elif activation != 0:
        total = activate(total, activation)
    at = row[None, :] * out_stride + column[:, None]
    mask = member[None, :] & (column < outputs)[:, None]
    if CLAMPED and first_up is None:
        total = clamped_swiglu(tl.load(other + at, mask, 0.0).to(tl.float32), total)
    if combine != 0:
        beside = tl.load(other + at, mask, 0.0).to(tl.float32)
        total = tl.where(combine == 1, total * beside, total + beside)
    tl.store(out + at, rounded(total, out), mask)


@triton.jit
def _inputs(sources: tl.tensor, member: tl.tensor, k: tl.tensor, INPUTS: tl.constexpr) -> tl.tensor:
    """[inputs, rows]: the right operand. Where no step reaches beyond the inputs, the loop needs no mask of its own."""
    mask = member[None, :]
    if INPUTS // DEPTH * DEPTH != INPUTS:
        mask &= (k < INPUTS)[:, None]
    return tl.load(sources + k[:, None], mask, 0.0)


@triton.jit(do_not_specialize=["count", "outputs"])
def _expand(
    out: tl.tensor, count: tl.tensor, rows: tl.tensor, outputs: tl.tensor,
    low: tl.tensor, high: tl.tensor, scales: tl.tensor, offsets: tl.tensor, table: tl.tensor, ramp: tl.tensor,
    INPUTS: tl.constexpr, LOW: tl.constexpr, HIGH: tl.constexpr, GROUP: tl.constexpr, ZERO: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """A program expands one tile of WIDTH rows. Neighbouring programs take neighbouring tiles."""
    TILES: tl.constexpr = (INPUTS + DEPTH - 1) // DEPTH
    line = (tl.program_id(0) // TILES * WIDTH + tl.arange(0, WIDTH)).to(tl.int64)
    tile = tl.program_id(0) % TILES
    row = line
    if rows is not None:
        row = tl.load(rows + line, line < count, 0).to(tl.int64)
    row = tl.minimum(row, outputs - 1)
    if LOW > 0:
        strips = read_tile(out, row, tile, low, high, scales, offsets, table, ramp, INPUTS, LOW, HIGH, GROUP, ZERO)
    for index in tl.static_range(2):
        k = (tl.arange(0, STRIP) + tile * DEPTH + index * STRIP)[None, :]
        weights = strips[index] if LOW > 0 else tl.load(low + row[:, None] * INPUTS + k, k < INPUTS)
        tl.store(out + line[:, None] * INPUTS + k, weights, (line < count)[:, None] & (k < INPUTS))
