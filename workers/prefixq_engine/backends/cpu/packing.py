"""Lays a matrix out in panels of 16 rows, with about as many bits as its file has. `kernels/panels.h` reads that."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from prefixq_engine.backends.cpu.library import pointer
from prefixq_engine.state.memory import unwritten
from prefixq_engine.weights.blocks import FLOATS, FORMATS, take_apart
from prefixq_engine.weights.matrix import CODEBOOK_TYPES, Matrix

PANEL = 16
BLOCK = 32


class PackedMatrix:
    """A matrix of one type, with its bias. It owns the memory that its `fields` point to."""

    def __init__(self, matrix: Matrix, bias: Tensor | None = None) -> None:
        panels = -(-matrix.outputs // PANEL)
        for first_row, raw in matrix.raw():
            missing_rows = -len(raw) % PANEL
            padded = np.pad(raw, ((0, missing_rows), (0, 0))) if missing_rows else raw
            packed = _pack(torch.from_numpy(padded), matrix.type)
            if first_row == 0:
                self._data = unwritten(panels, packed[0].nbytes, dtype=torch.uint8)
            place = self._data[first_row // PANEL :][: len(packed)]
            place.view(packed.dtype).view(packed.shape).copy_(packed)
        self._bias = None if bias is None else F.pad(bias, (0, -len(bias) % PANEL)).contiguous()

        panel_bytes = self._data.shape[1]
        self.fields = {
            "data": pointer(self._data),
            "bias": pointer(self._bias),
            "outputs": matrix.outputs,
            "inputs": matrix.inputs,
            "panel_bytes": panel_bytes,
            "bfloat16": matrix.type in (Type.BF16, Type.MXFP4),
            **_type_fields(matrix.type, matrix.inputs, panel_bytes),
        }
        """Of the struct `Matrix` in `kernels.h`."""


def _type_fields(kind: Type, inputs: int, panel_bytes: int) -> dict[str, Any]:
    if kind in FLOATS:
        return {"low_bits": 8 * FLOATS[kind].itemsize}
    form = FORMATS[kind]
    span = GGML_QUANT_SIZES[kind][0]
    table = [value + form.zero for value in form.table]
    return {
        "low_bits": form.low_bits,
        "high_bits": form.high_bits,
        "group": form.group,
        "span": span,
        "span_bytes": panel_bytes // (inputs // span),
        "zero": form.zero,
        "has_offsets": form.has_offsets,
        "has_table": bool(table),
        "largest_code": max(table, default=2 ** (form.low_bits + form.high_bits) - 1),
        "table": table,
        "has_codebook": kind in CODEBOOK_TYPES,
        "high_run": form.high_run,
        "unit": form.unit,
    }


def _pack(raw: Tensor, kind: Type) -> Tensor:
    """From [rows, bytes] to [panels, bytes]. Floats give a view, [panels, inputs, 16], so that they are copied once."""
    panels = len(raw) // PANEL
    if kind in FLOATS:
        return raw.view(FLOATS[kind]).view(panels, PANEL, -1).mT

    def across(values: Tensor) -> Tensor:
        """[panels, spans, bytes], with the 16 rows' values side by side."""
        by_row = values.reshape(panels, PANEL, -1, values.shape[1])
        return by_row.permute(0, 2, 3, 1).flatten(2).contiguous().view(torch.uint8)

    form = FORMATS[kind]
    blocks = take_apart(raw, kind)
    quads = across(blocks.codes.contiguous().view(torch.int32))
    codes = torch.unflatten(quads, 2, (-1, BLOCK * PANEL))  # [panels, spans, blocks, codes]
    low_codes = codes & (2**form.low_bits - 1) if form.high_bits else codes
    planes = [_plane(low_codes, form.low_bits)]
    scales = blocks.scales
    if scales is not None and kind in CODEBOOK_TYPES:
        scales = _words(scales.view(torch.uint8) >> 1, 4)  # They are odd.
    shared_bits = None
    if form.high_run > 1:
        shared_bits = _words(blocks.codes[:, :: form.high_run] >> form.low_bits, form.high_bits)
    elif form.high_bits:
        planes.append(_plane(codes >> form.low_bits, form.high_bits))
    before_codes = (blocks.factors, blocks.offset_factors, scales, blocks.offsets, shared_bits)
    span_parts = [across(each) for each in before_codes if each is not None]
    joined_planes = torch.cat(planes, 3) if len(planes) > 1 else planes[0]
    span_parts.append(joined_planes.flatten(2))
    return torch.cat(span_parts, 2).flatten(1)


def _words(fields: Tensor, width: int) -> Tensor:
    """Packs each row's neighbouring fields of `width` bits into words of 32, from the lowest bit on."""
    by_byte = fields.reshape(len(fields), -1, 8 // width)
    return _plane(by_byte, width).flatten().view(torch.int32).view(len(fields), -1)


def _plane(codes: Tensor, width: int) -> Tensor:
    """Packs codes of `width` bits into bytes."""
    packed, *others = codes.chunk(8 // width, -1)
    for index, other in enumerate(others, 1):
        packed = packed | (other << index * width)
    return packed
