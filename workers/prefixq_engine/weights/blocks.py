"""GGUF's quantised types, taken apart into one form that every kernel's own layout is made from.

A weight is `factor * scale * (code - zero) - offset_factor * offset`. All of it runs on the device of the raw bytes.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type
from torch import Tensor

NON_LINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
DOUBLED_E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
FLOATS = {Type.F32: torch.float32, Type.F16: torch.float16, Type.BF16: torch.bfloat16}


@dataclass(frozen=True)
class Blocks:
    """Each tensor has a line for each of the type's blocks."""

    codes: Tensor
    factors: Tensor
    """16-bit floats."""
    scales: Tensor | None = None
    """Signed bytes, one for each group. None where a block is one group."""
    offset_factors: Tensor | None = None
    offsets: Tensor | None = None


@dataclass(frozen=True)
class Format:
    low_bits: int
    high_bits: int
    """A code is stored in two planes, so that neither has a field that straddles bytes."""
    group: int
    zero: int
    split: Callable[[Tensor], Blocks]
    has_offsets: bool = False
    table: tuple[int, ...] = ()
    """If there is one, it gives `code - zero`."""


def take_apart(raw: Tensor, kind: Type) -> Blocks:
    return FORMATS[kind].split(raw.view(-1, GGML_QUANT_SIZES[kind][1]))


def _half(raw: Tensor, at: int) -> Tensor:
    return raw[:, at : at + 2].flatten().clone().view(torch.float16)[:, None]


def _fields(raw: Tensor, width: int, run: int) -> Tensor:
    """Each `run` of bytes gives its lowest fields, then its next ones, and so on."""
    runs = raw.reshape(len(raw), -1, run)
    return torch.stack([runs >> shift & (1 << width) - 1 for shift in range(0, 8, width)], 2).flatten(1)


def _signed(values: Tensor, less: int = 0) -> Tensor:
    return values.view(torch.int8) - less


def _five_bits(raw: Tensor) -> Tensor:
    return _fields(raw[:, 4:], 4, 16) | _fields(raw[:, :4], 1, 1) << 4


def _with_six_bit_scales(raw: Tensor, codes: Tensor) -> Blocks:
    first, second, rest = raw[:, 4:8], raw[:, 8:12], raw[:, 12:16]
    scales = torch.cat([first & 63, rest & 15 | first >> 6 << 4], 1)
    offsets = torch.cat([second & 63, rest >> 4 | second >> 6 << 4], 1)
    return Blocks(codes, _half(raw, 0), _signed(scales), _half(raw, 2), _signed(offsets))


def _q2_k(raw: Tensor) -> Blocks:
    both = raw[:, :16]
    return Blocks(_fields(raw[:, 16:80], 2, 32), _half(raw, 80), _signed(both & 15), _half(raw, 82), _signed(both >> 4))


def _q3_k(raw: Tensor) -> Blocks:
    scales = _fields(raw[:, 96:104], 4, 8) | _fields(raw[:, 104:108], 2, 4) << 4
    return Blocks(
        _fields(raw[:, 32:96], 2, 32) | _fields(raw[:, :32], 1, 32) << 2, _half(raw, 108), _signed(scales, 32)
    )


def _q4_k(raw: Tensor) -> Blocks:
    return _with_six_bit_scales(raw, _fields(raw[:, 16:], 4, 32))


def _q5_k(raw: Tensor) -> Blocks:
    return _with_six_bit_scales(raw, _fields(raw[:, 48:], 4, 32) | _fields(raw[:, 16:48], 1, 32) << 4)


def _q6_k(raw: Tensor) -> Blocks:
    codes = _fields(raw[:, :128], 4, 64) | _fields(raw[:, 128:192], 2, 32) << 4
    return Blocks(codes, _half(raw, 208), _signed(raw[:, 192:208]))


def _iq4_xs(raw: Tensor) -> Blocks:
    scales = _fields(raw[:, 4:8], 4, 1) | _fields(raw[:, 2:4], 2, 1) << 4
    return Blocks(_fields(raw[:, 8:], 4, 16), _half(raw, 0), _signed(scales, 32))


def _mxfp4(raw: Tensor) -> Blocks:
    return Blocks(_fields(raw[:, 1:], 4, 16), torch.exp2(raw[:, :1].float() - 128).bfloat16())


def _four_bits(raw: Tensor) -> Blocks:
    return Blocks(_fields(raw[:, 2:], 4, 16), _half(raw, 0))


FORMATS = {
    Type.Q8_0: Format(8, 0, 32, 128, lambda raw: Blocks(raw[:, 2:] ^ 128, _half(raw, 0))),
    Type.Q4_0: Format(4, 0, 32, 8, _four_bits),
    Type.Q5_0: Format(4, 1, 32, 16, lambda raw: Blocks(_five_bits(raw[:, 2:]), _half(raw, 0))),
    Type.Q4_1: Format(4, 0, 32, 0, lambda r: Blocks(_fields(r[:, 4:], 4, 16), _half(r, 0), None, -_half(r, 2)), True),
    Type.Q5_1: Format(4, 1, 32, 0, lambda r: Blocks(_five_bits(r[:, 4:]), _half(r, 0), None, -_half(r, 2)), True),
    Type.Q2_K: Format(2, 0, 16, 0, _q2_k, True),
    Type.Q3_K: Format(2, 1, 16, 4, _q3_k),
    Type.Q4_K: Format(4, 0, 32, 0, _q4_k, True),
    Type.Q5_K: Format(4, 1, 32, 0, _q5_k, True),
    Type.Q6_K: Format(4, 2, 16, 32, _q6_k),
    Type.IQ4_NL: Format(4, 0, 32, 128, _four_bits, table=NON_LINEAR),
    Type.IQ4_XS: Format(4, 0, 32, 128, _iq4_xs, table=NON_LINEAR),
    Type.MXFP4: Format(4, 0, 32, 12, _mxfp4, table=DOUBLED_E2M1),
}
