"""Lays a matrix out in panels of 16 rows, with as many bits as its file has. `panels.h` reads that layout."""

import ctypes

import numpy as np
import torch
import torch.nn.functional as F
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from prefixq_engine.state.view import unwritten
from prefixq_engine.weights.blocks import FLOATS, FORMATS, take_apart
from prefixq_engine.weights.matrix import Matrix

PANEL = 16
BLOCK = 32
_NUMBERS = """outputs inputs panel_bytes low_bits high_bits group span span_bytes
zero has_offsets bfloat16 has_table largest_code"""


class Header(ctypes.Structure):
    _fields_ = [
        ("data", ctypes.c_void_p),
        ("bias", ctypes.c_void_p),
        *((name, ctypes.c_int64) for name in _NUMBERS.split()),
        ("table", ctypes.c_uint8 * 16),
    ]


class Packed:
    """A matrix of one type."""

    def __init__(self, matrix: Matrix, bias: Tensor | None = None) -> None:
        kind, panels = matrix.type, -(-matrix.outputs // PANEL)
        for first, raw in matrix.raw():
            padded = np.pad(raw, ((0, -len(raw) % PANEL), (0, 0))) if len(raw) % PANEL else raw
            packed = _pack(torch.from_numpy(padded), kind)
            if not first:
                self._data = unwritten(panels, packed.shape[1], dtype=torch.uint8)
            self._data[first // PANEL :][: len(packed)] = packed
        self._bias = None if bias is None else F.pad(bias, (0, -len(bias) % PANEL)).contiguous()

        header = self.header = Header(self._data.data_ptr(), None if self._bias is None else self._bias.data_ptr())
        header.outputs, header.inputs, header.panel_bytes = matrix.outputs, matrix.inputs, self._data.shape[1]
        header.bfloat16 = kind in (Type.BF16, Type.MXFP4)
        if kind in FLOATS:
            header.low_bits = 8 * FLOATS[kind].itemsize
            return
        form, header.span = FORMATS[kind], GGML_QUANT_SIZES[kind][0]
        header.low_bits, header.high_bits, header.group = form.low_bits, form.high_bits, form.group
        header.span_bytes = header.panel_bytes // (matrix.inputs // header.span)
        header.zero, header.has_offsets, header.has_table = form.zero, form.has_offsets, bool(form.table)
        header.table[: len(form.table)] = [value + form.zero for value in form.table]
        header.largest_code = max(header.table) or (1 << form.low_bits + form.high_bits) - 1


def _pack(raw: Tensor, kind: Type) -> Tensor:
    """From [rows, bytes] to [panels, bytes]."""
    panels = len(raw) // PANEL
    if kind in FLOATS:
        return raw.view(FLOATS[kind]).view(panels, PANEL, -1).mT.flatten(1).contiguous().view(torch.uint8)

    def across(values: Tensor) -> Tensor:
        """[panels, spans, bytes], with the 16 rows' values side by side."""
        by_row = values.reshape(panels, PANEL, -1, values.shape[1])
        return by_row.permute(0, 2, 3, 1).flatten(2).contiguous().view(torch.uint8)

    form, blocks = FORMATS[kind], take_apart(raw, kind)
    codes = torch.unflatten(across(blocks.codes.contiguous().view(torch.int32)), 2, (-1, BLOCK * PANEL))
    planes = [_plane(codes & (1 << form.low_bits) - 1, form.low_bits)]
    if form.high_bits:
        planes.append(_plane(codes >> form.low_bits, form.high_bits))
    heads = (blocks.factors, blocks.offset_factors, blocks.scales, blocks.offsets)
    return torch.cat(
        [*(across(each) for each in heads if each is not None), torch.cat(planes, 3).flatten(2)], 2
    ).flatten(1)


def _plane(codes: Tensor, width: int) -> Tensor:
    first, *others = codes.chunk(8 // width, -1)
    for index, other in enumerate(others, 1):
        first = first | other << index * width
    return first
