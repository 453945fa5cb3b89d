"""How a kernel turns `Planes` into weights, a tile at a time and without leaving its registers.

Codes are put together four at a time, in the bytes of a word. Each then takes one instruction to become a float, and
one to become a weight.

Triton does this work in the layout of a matmul's left operand only if all of it comes from loads and constants. One
`tl.arange` or run-time scalar among the numbers sends every weight through shared memory, which a test would show.
So `ramp` is loaded in the place of a range. It and the table have an entry for each word, because what all threads have
in common is kept in registers from which `prmt` cannot read.
"""

import triton
import triton.language as tl
from torch import Tensor

from prefixq_engine.backends.cuda import planes
from prefixq_engine.backends.cuda.planes import Planes
from prefixq_engine.backends.cuda.tiles import INTERPRETED, rounded

DEPTH = tl.constexpr(planes.DEPTH)
STRIP = tl.constexpr(planes.STRIP)


def tensors(matrix: Planes) -> tuple[Tensor | None, ...]:
    """The arguments of `read_tile`, from `low` to `ramp`."""
    return matrix.low, matrix.high, matrix.scales, matrix.offsets, matrix.table, matrix.ramp


def constants(matrix: Planes) -> dict[str, int]:
    """Its constants for the matrix's type. With LOW at 0, the weights are plain floats."""
    form = matrix.form
    if form is None:
        return {"INPUTS": matrix.inputs, "LOW": 0, "HIGH": 0, "GROUP": 0, "ZERO": 0}
    return {
        "INPUTS": matrix.inputs,
        "LOW": form.low_bits,
        "HIGH": form.high_bits,
        "GROUP": form.group,
        "ZERO": form.zero,
    }


@triton.jit
def read_tile(
    like: tl.tensor, row: tl.tensor, tile: tl.tensor,
    low: tl.tensor, high: tl.tensor, scales: tl.tensor, offsets: tl.tensor, table: tl.tensor, ramp: tl.tensor,
    INPUTS: tl.constexpr, LOW: tl.constexpr, HIGH: tl.constexpr, GROUP: tl.constexpr, ZERO: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """The two strips of a tile of those rows of a quantised matrix, each [rows, STRIP], in the type of `like`."""
    place = (row * ((INPUTS + DEPTH - 1) // DEPTH) + tile)[:, None]  # Among all rows' tiles.
    first, second = _fields(low, place, ramp, LOW)
    if HIGH > 0:
        first_high, second_high = _fields(high, place, ramp, HIGH)
        first |= first_high << LOW
        second |= second_high << LOW

    IS_WIDE: tl.constexpr = ZERO == 128
    BASE: tl.constexpr = 32768.0 if IS_WIDE else 128.0
    group = place * (DEPTH // GROUP) + tl.arange(0, DEPTH // GROUP)[None, :]
    scale = tl.load(scales + group).to(tl.float32)
    shift = scale * -(BASE + ZERO)
    if offsets is not None:
        shift -= tl.load(offsets + group).to(tl.float32)
    first_scale, second_scale = _halves(scale)
    first_shift, second_shift = _halves(shift)
    first = _scaled(_floats(first, table, ramp, IS_WIDE), first_scale, first_shift)
    second = _scaled(_floats(second, table, ramp, IS_WIDE), second_scale, second_shift)
    return rounded(first, like), rounded(second, like)


@triton.jit
def _fields(plane: tl.tensor, place: tl.tensor, ramp: tl.tensor, BITS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """One plane's part of each strip's codes, [rows, 16], in the low bits of each byte."""
    MASK: tl.constexpr = ((1 << BITS) - 1) * 0x01010101
    if BITS == 8:
        at = plane + place * 32 + tl.arange(0, 16)[None, :]
        first = tl.load(at)
        second = tl.load(at + 16)
    elif BITS == 4:
        words = tl.load(plane + place * 16 + tl.arange(0, 16)[None, :])
        first = words & MASK
        second = words >> 4 & MASK
    else:
        words = tl.load(plane + place * 8 + tl.arange(0, 8)[None, :])
        if BITS == 1:  # Each nibble moves to a byte of its own.
            words = words.to(tl.uint16, bitcast=True).to(tl.int32)
            words |= words << 12
        neighbour = tl.load(ramp + tl.arange(0, 2))[None, None, :]
        words = tl.reshape(words[:, :, None] >> neighbour * BITS, (place.shape[0], 16))
        first = words & MASK
        second = words >> 2 * BITS & MASK
    return first, second


@triton.jit
def _floats(codes: tl.tensor, table: tl.tensor, ramp: tl.tensor, IS_WIDE: tl.constexpr) -> tl.tensor:
    """[rows, STRIP]: each code, or its entry in the table, plus 128. If it may take eight bits, plus 32768.

    In the byte of such a power of two that counts ones, a code is a float already.
    """
    byte = tl.load(ramp + tl.arange(0, 4)[None, :, None] * 16 + tl.arange(0, 16)[None, None, :]) >> 4
    if table is not None:
        codes = _look_up(codes, table)
        byte = byte >> 1 | (byte & 1) << 1
    if IS_WIDE:
        bits = _pick_bytes(codes[:, None, :], 0x47000000, byte << 4 | 0x7604)
    else:
        bits = _pick_bytes(codes[:, None, :], 0x43000000, byte << 8 | 0x7054)
    return tl.reshape(bits.to(tl.float32, bitcast=True), (codes.shape[0], STRIP))


@triton.jit
def _halves(by_group: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    by_strip = tl.reshape(by_group, (by_group.shape[0], 2, by_group.shape[1] // 2))
    first, second = tl.split(tl.permute(by_strip, 0, 2, 1))
    return first, second


@triton.jit
def _scaled(floats: tl.tensor, scale: tl.tensor, shift: tl.tensor) -> tl.tensor:
    """`scale` and `shift` are [rows, groups]."""
    groups = tl.reshape(floats, (scale.shape[0], scale.shape[1], STRIP // scale.shape[1]))
    return tl.reshape(groups * scale[:, :, None] + shift[:, :, None], floats.shape)


@triton.jit
def _look_up(codes: tl.tensor, table: tl.tensor) -> tl.tensor:
    """Replaces each byte, a code of four bits, by that byte of the table. The two middle bytes change places."""
    at = table + tl.arange(0, 16)[None, :]
    nibbles = codes | codes >> 12
    within_half = nibbles & 0x7777
    first_half = _pick_bytes(tl.load(at), tl.load(at + 16), within_half)
    second_half = _pick_bytes(tl.load(at + 32), tl.load(at + 48), within_half)
    return _pick_bytes(first_half, second_half, nibbles >> 1 & 0x4444 | 0x3210)


@triton.jit
def _pick_bytes(first: tl.tensor, second: tl.tensor, picks: tl.tensor) -> tl.tensor:
    """PTX's prmt: nibble i of `picks`, from 0 to 7, says which byte of the two words becomes byte i of the result."""
    if INTERPRETED:
        both = tl.cast(second, tl.uint64) << 32 | tl.cast(first, tl.uint64) & 0xFFFFFFFF
        word = 0
        for i in tl.static_range(4):
            word |= (both >> tl.cast(picks >> 4 * i & 7, tl.uint64) * 8 & 255).to(tl.int32) << 8 * i
    else:
        words = tl.cast(first, tl.int32), tl.cast(second, tl.int32), tl.cast(picks, tl.int32)
        word = tl.inline_asm_elementwise("prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", words, tl.int32, True, 1)
    return word
