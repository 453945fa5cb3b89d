"""GGUF's quantised types, taken apart into one form that every kernel's own layout is made from.

A weight is `unit * factor * scale * (code - zero) - offset_factor * offset`. All of it runs on the device of the raw
bytes.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from prefixq_engine.weights.codebooks import EIGHTHS, code_table, look_up, with_eighth_sign

NON_LINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
"""What the codes of IQ4_NL and IQ4_XS stand for."""
DOUBLED_E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
"""What the codes of MXFP4 stand for, doubled so that all are integers."""
FLOATS = {Type.F32: torch.float32, Type.F16: torch.float16, Type.BF16: torch.bfloat16}


@dataclass(frozen=True)
class Blocks:
    """The terms of the formula above. Each tensor has one row for each block of the GGUF type."""

    codes: Tensor
    """Unsigned bytes, [blocks, weights]."""
    factors: Tensor
    """16-bit floats, [blocks, 1]."""
    scales: Tensor | None = None
    """Signed bytes, [blocks, groups]. None where a block is one group."""
    offset_factors: Tensor | None = None
    offsets: Tensor | None = None
    """These two are laid out as `factors` and `scales` are."""


@dataclass(frozen=True)
class Format:
    split: Callable[[Tensor], Blocks]
    """Takes raw bytes, [blocks, bytes]."""
    low_bits: int
    high_bits: int = 0
    """Kernels store a code's low and high bits in two planes, so that neither has a field that straddles bytes."""
    group: int = 32
    """So many weights share a scale."""
    zero: int = 0
    has_offsets: bool = False
    table: tuple[int, ...] = ()
    """If there is one, it gives `code - zero` for each stored code."""
    unit: float = 1
    """A power of two. It is not part of the factors, whose 16 bits would underflow."""
    high_run: int = 1
    """So many neighbouring weights have the same high bits."""


def take_apart(raw: Tensor, kind: Type) -> Blocks:
    """Takes the bytes of whole blocks of a type in `FORMATS`."""
    _, block_bytes = GGML_QUANT_SIZES[kind]
    return FORMATS[kind].split(raw.view(-1, block_bytes))


def _half(raw: Tensor, at: int) -> Tensor:
    """The 16-bit float at a byte offset in each block, [blocks, 1]."""
    return raw[:, at : at + 2].flatten().clone().view(torch.float16)[:, None]


def _unpack(raw: Tensor, *, bits: int, run: int) -> Tensor:
    """One byte for each field of so many `bits`. Each `run` of bytes gives its lowest fields first, and so on up."""
    runs = raw.reshape(len(raw), -1, run)  # [blocks, runs, run]
    mask = (1 << bits) - 1
    fields = [(runs >> shift) & mask for shift in range(0, 8, bits)]
    return torch.stack(fields, 2).flatten(1)


def _signed(values: Tensor, minus: int = 0) -> Tensor:
    return values.view(torch.int8) - minus


def _five_bit_codes(raw: Tensor) -> Tensor:
    high = _unpack(raw[:, :4], bits=1, run=1)
    low = _unpack(raw[:, 4:], bits=4, run=16)
    return low | (high << 4)


def _with_six_bit_scales(raw: Tensor, codes: Tensor) -> Blocks:
    """Q4_K and Q5_K pack eight scales and eight offsets into twelve bytes.

    The first four of each fill the low six bits of a byte. The last four have their low bits in `rest`, and their
    top two in the spare bits of the first four.
    """
    scale_bytes = raw[:, 4:8]
    offset_bytes = raw[:, 8:12]
    rest = raw[:, 12:16]
    scales = torch.cat([scale_bytes & 63, (rest & 15) | ((scale_bytes >> 6) << 4)], 1)
    offsets = torch.cat([offset_bytes & 63, (rest >> 4) | ((offset_bytes >> 6) << 4)], 1)
    return Blocks(codes, _half(raw, 0), _signed(scales), offset_factors=_half(raw, 2), offsets=_signed(offsets))


def _q8_0(raw: Tensor) -> Blocks:
    return Blocks(raw[:, 2:] ^ 128, _half(raw, 0))  # Flipping the sign bit adds 128.


def _q4_0(raw: Tensor) -> Blocks:
    return Blocks(_unpack(raw[:, 2:], bits=4, run=16), _half(raw, 0))


def _q4_1(raw: Tensor) -> Blocks:
    return Blocks(_unpack(raw[:, 4:], bits=4, run=16), _half(raw, 0), offset_factors=-_half(raw, 2))


def _q5_0(raw: Tensor) -> Blocks:
    return Blocks(_five_bit_codes(raw[:, 2:]), _half(raw, 0))


def _q5_1(raw: Tensor) -> Blocks:
    return Blocks(_five_bit_codes(raw[:, 4:]), _half(raw, 0), offset_factors=-_half(raw, 2))


def _q2_k(raw: Tensor) -> Blocks:
    codes = _unpack(raw[:, 16:80], bits=2, run=32)
    scales = _signed(raw[:, :16] & 15)
    offsets = _signed(raw[:, :16] >> 4)
    return Blocks(codes, _half(raw, 80), scales, offset_factors=_half(raw, 82), offsets=offsets)


def _q3_k(raw: Tensor) -> Blocks:
    high = _unpack(raw[:, :32], bits=1, run=32)
    low = _unpack(raw[:, 32:96], bits=2, run=32)
    low_scales = _unpack(raw[:, 96:104], bits=4, run=8)
    high_scales = _unpack(raw[:, 104:108], bits=2, run=4)
    scales = _signed(low_scales | (high_scales << 4), minus=32)
    return Blocks(low | (high << 2), _half(raw, 108), scales)


def _q4_k(raw: Tensor) -> Blocks:
    return _with_six_bit_scales(raw, _unpack(raw[:, 16:], bits=4, run=32))


def _q5_k(raw: Tensor) -> Blocks:
    high = _unpack(raw[:, 16:48], bits=1, run=32)
    low = _unpack(raw[:, 48:], bits=4, run=32)
    return _with_six_bit_scales(raw, low | (high << 4))


def _q6_k(raw: Tensor) -> Blocks:
    low = _unpack(raw[:, :128], bits=4, run=64)
    high = _unpack(raw[:, 128:192], bits=2, run=32)
    return Blocks(low | (high << 4), _half(raw, 208), _signed(raw[:, 192:208]))


def _iq4_xs(raw: Tensor) -> Blocks:
    high_scales = _unpack(raw[:, 2:4], bits=2, run=1)
    low_scales = _unpack(raw[:, 4:8], bits=4, run=1)
    scales = _signed(low_scales | (high_scales << 4), minus=32)
    return Blocks(_unpack(raw[:, 8:], bits=4, run=16), _half(raw, 0), scales)


def _mxfp4(raw: Tensor) -> Blocks:
    factors = torch.exp2(raw[:, :1].float() - 128).bfloat16()  # The bias is 127, and the table is doubled.
    return Blocks(_unpack(raw[:, 1:], bits=4, run=16), factors)


def _integers(raw: Tensor, dtype: torch.dtype) -> Tensor:
    """Each block's bytes as wider, signed integers, wherever they begin."""
    return raw.flatten().clone().view(dtype).view(len(raw), -1)


def _fields(integers: Tensor, *, bits: int, count: int) -> Tensor:
    """The lowest fields of each integer, one integer after the other."""
    mask = (1 << bits) - 1
    fields = [(integers >> (index * bits)) & mask for index in range(count)]
    return torch.stack(fields, 2).flatten(1)


def _odd(nibbles: Tensor) -> Tensor:
    """The scales of the types with a codebook are the odd numbers up to 31."""
    return (2 * nibbles + 1).to(torch.int8)


def _iq1_s(raw: Tensor) -> Blocks:
    words = _integers(raw[:, 34:], torch.int16)  # For each group: its indices' high bits, its scale and its sign.
    indices = raw[:, 2:34] | (_fields(words, bits=3, count=4) << 8)
    signs = ((words >> 15) & 255).repeat_interleave(4, 1)
    return Blocks(look_up(Type.IQ1_S, indices, signs), _half(raw, 0), _odd((words >> 12) & 7))


def _iq1_m(raw: Tensor) -> Blocks:
    nibbles = _unpack(raw[:, 32:48], bits=4, run=1)  # For each entry: its index's high bits and its sign.
    indices = raw[:, :32] | ((nibbles & 7).int() << 8)
    signs = (nibbles >> 3) * 255
    scales = _fields(_integers(raw[:, 48:], torch.int16), bits=3, count=4)
    factor_nibbles = raw[:, 49::2] >> 4  # They lie above each four scales.
    factor_bytes = factor_nibbles[:, ::2] | (factor_nibbles[:, 1::2] << 4)
    return Blocks(look_up(Type.IQ1_M, indices, signs), _half(factor_bytes, 0), _odd(scales))


def _with_signs_and_scale(raw: Tensor, kind: Type, indices: Tensor, word_bytes: Tensor) -> Blocks:
    """IQ2_XXS and IQ3_XXS have a 32-bit word for each group, with four times seven signs and then its scale."""
    words = _integers(word_bytes, torch.int32)
    signs = with_eighth_sign(_fields(words, bits=7, count=4))
    return Blocks(look_up(kind, indices, signs), _half(raw, 0), _odd((words >> 28) & 15))


def _iq2_xxs(raw: Tensor) -> Blocks:
    groups = raw[:, 2:].reshape(len(raw), -1, 8)
    return _with_signs_and_scale(raw, Type.IQ2_XXS, groups[..., :4], groups[..., 4:])


def _iq2_xs(raw: Tensor) -> Blocks:
    words = _integers(raw[:, 2:66], torch.int16)
    signs = with_eighth_sign((words >> 9) & 127)
    scales = _unpack(raw[:, 66:], bits=4, run=1)
    return Blocks(look_up(Type.IQ2_XS, words & 511, signs), _half(raw, 0), _odd(scales))


def _iq2_s(raw: Tensor) -> Blocks:
    indices = raw[:, 2:34] | (_unpack(raw[:, 66:74], bits=2, run=1).int() << 8)
    scales = _unpack(raw[:, 74:], bits=4, run=1)
    return Blocks(look_up(Type.IQ2_S, indices, raw[:, 34:66]), _half(raw, 0), _odd(scales))


def _iq3_xxs(raw: Tensor) -> Blocks:
    return _with_signs_and_scale(raw, Type.IQ3_XXS, raw[:, 2:66], raw[:, 66:])


def _iq3_s(raw: Tensor) -> Blocks:
    indices = raw[:, 2:66] | (_unpack(raw[:, 66:74], bits=1, run=1).int() << 8)
    scales = _unpack(raw[:, 106:], bits=4, run=1)
    return Blocks(look_up(Type.IQ3_S, indices, raw[:, 74:106]), _half(raw, 0), _odd(scales))


def _with_codebook(
    kind: Type, split: Callable[[Tensor], Blocks], *, bits: int, group: int, unit: float, high_run: int = 1
) -> Format:
    """`bits` are those of a code: 3 or 4."""
    table = code_table(kind)
    low_bits, high_bits = (2, 1) if bits == 3 else (4, 0)
    return Format(split, low_bits, high_bits, group, zero=max(table), table=table, unit=unit, high_run=high_run)


FORMATS = {
    Type.Q8_0: Format(_q8_0, low_bits=8, zero=128),
    Type.Q4_0: Format(_q4_0, low_bits=4, zero=8),
    Type.Q5_0: Format(_q5_0, low_bits=4, high_bits=1, zero=16),
    Type.Q4_1: Format(_q4_1, low_bits=4, has_offsets=True),
    Type.Q5_1: Format(_q5_1, low_bits=4, high_bits=1, has_offsets=True),
    Type.Q2_K: Format(_q2_k, low_bits=2, group=16, has_offsets=True),
    Type.Q3_K: Format(_q3_k, low_bits=2, high_bits=1, group=16, zero=4),
    Type.Q4_K: Format(_q4_k, low_bits=4, has_offsets=True),
    Type.Q5_K: Format(_q5_k, low_bits=4, high_bits=1, has_offsets=True),
    Type.Q6_K: Format(_q6_k, low_bits=4, high_bits=2, group=16, zero=32),
    Type.IQ4_NL: Format(_q4_0, low_bits=4, zero=128, table=NON_LINEAR),  # Laid out as Q4_0 is.
    Type.IQ4_XS: Format(_iq4_xs, low_bits=4, zero=128, table=NON_LINEAR),
    Type.MXFP4: Format(_mxfp4, low_bits=4, zero=12, table=DOUBLED_E2M1),
    Type.IQ1_S: _with_codebook(Type.IQ1_S, _iq1_s, bits=3, group=32, unit=1 / EIGHTHS, high_run=8),
    Type.IQ1_M: _with_codebook(Type.IQ1_M, _iq1_m, bits=3, group=16, unit=1 / EIGHTHS, high_run=8),
    Type.IQ2_XXS: _with_codebook(Type.IQ2_XXS, _iq2_xxs, bits=3, group=32, unit=1 / 8),
    Type.IQ2_XS: _with_codebook(Type.IQ2_XS, _iq2_xs, bits=3, group=16, unit=1 / 8),
    Type.IQ2_S: _with_codebook(Type.IQ2_S, _iq2_s, bits=3, group=16, unit=1 / 8),
    Type.IQ3_XXS: _with_codebook(Type.IQ3_XXS, _iq3_xxs, bits=4, group=32, unit=1 / 4),
    Type.IQ3_S: _with_codebook(Type.IQ3_S, _iq3_s, bits=4, group=32, unit=1),
}
