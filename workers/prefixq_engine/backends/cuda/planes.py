"""A matrix as a GPU holds it, and its expansion in plain torch. A weight is `scale * (code - zero) - offset`."""

from dataclasses import dataclass

import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from prefixq_engine.weights.blocks import FLOATS, FORMATS, Format, take_apart
from prefixq_engine.weights.matrix import Matrix

WEIGHTS_TOGETHER = 1 << 25


@dataclass(frozen=True)
class Planes:
    """Each tensor but the table has a line for each of the matrix's rows. Without a form, `low` is the weights."""

    inputs: int
    low: Tensor
    """The codes' low bits, in 32-bit words, from the lowest bit on."""
    form: Format | None = None
    high: Tensor | None = None
    scales: Tensor | None = None
    offsets: Tensor | None = None
    table: Tensor | None = None

    def __len__(self) -> int:
        return len(self.low)

    def first(self, count: int) -> "Planes":
        high, scales, offsets = (None if x is None else x[:count] for x in (self.high, self.scales, self.offsets))
        return Planes(self.inputs, self.low[:count], self.form, high, scales, offsets, self.table)

    def expand(self, rows: Tensor | slice, dtype: torch.dtype) -> Tensor:
        if self.form is None or self.scales is None:
            return self.low[rows].to(dtype)
        codes = _fields(self.low[rows], self.form.low_bits)
        if self.high is not None:
            codes |= _fields(self.high[rows], self.form.high_bits) << self.form.low_bits
        weights = codes.float() - self.form.zero if self.table is None else self.table[codes.int()]
        weights = torch.unflatten(weights, 1, (-1, self.form.group)).mul_(self.scales[rows][..., None])
        if self.offsets is not None:
            weights.sub_(self.offsets[rows][..., None])  # [rows, groups, group]
        return weights.flatten(1).to(dtype)

    def expand_into(self, out: Tensor) -> None:
        step = max(1, WEIGHTS_TOGETHER // self.inputs)
        for first in range(0, len(self), step):
            out[first : first + step] = self.expand(slice(first, first + step), out.dtype)


def bits_a_weight(kind: Type) -> float:
    form = FORMATS.get(kind)
    if form is None:
        return 16
    bits_a_group = 32 if form.has_offsets else 16
    return form.low_bits + form.high_bits + bits_a_group / form.group


def quantised(matrix: Matrix, device: torch.device) -> Planes:
    """Of a matrix that has one type. Floats become bfloat16."""
    kind = matrix.type
    whole = dict[str, Tensor]()
    for first, raw in matrix.raw(WEIGHTS_TOGETHER):
        for name, lines in _planes(torch.from_numpy(raw).to(device), kind).items():
            if not first:
                whole[name] = lines.new_empty(matrix.outputs, lines.shape[1])
            whole[name][first : first + len(lines)] = lines
    form = FORMATS.get(kind)
    if form and form.table:
        whole["table"] = torch.tensor(form.table, dtype=torch.float32, device=device)
    return Planes(matrix.inputs, form=form, **whole)


def expanded(matrix: Matrix, device: torch.device, dtype: torch.dtype) -> Planes:
    weights = torch.empty(matrix.outputs, matrix.inputs, dtype=dtype, device=device)
    first = 0
    for run in matrix.by_type():
        own = weights[first : first + run.outputs]
        first = first + run.outputs
        if dtype == torch.float32:  # The planes' scales are rounded to 16 bits.
            own.copy_(torch.from_numpy(run.dequantize()))
        else:
            quantised(run, device).expand_into(own)
    return Planes(matrix.inputs, weights)


def _planes(raw: Tensor, kind: Type) -> dict[str, Tensor]:
    if kind in FLOATS:
        return {"low": raw.view(FLOATS[kind]).bfloat16()}
    form = FORMATS[kind]
    blocks = take_apart(raw, kind)
    codes = blocks.codes.reshape(len(raw), -1)
    planes = {"low": _words(codes & ((1 << form.low_bits) - 1), form.low_bits)}
    if form.high_bits:
        planes["high"] = _words(codes >> form.low_bits, form.high_bits)
    pairs = {"scales": (blocks.factors, blocks.scales), "offsets": (blocks.offset_factors, blocks.offsets)}
    for name, (factors, steps) in pairs.items():
        if factors is not None:
            planes[name] = (factors if steps is None else factors * steps).reshape(len(raw), -1)
    return planes


def _words(codes: Tensor, width: int) -> Tensor:
    first, *others = torch.unflatten(codes, 1, (-1, 8 // width)).unbind(2)
    for index, other in enumerate(others, 1):
        first = first | (other << (index * width))
    return first.contiguous().view(torch.int32)


def _fields(words: Tensor, width: int) -> Tensor:
    packed = words.view(torch.uint8)
    return torch.stack([(packed >> shift) & ((1 << width) - 1) for shift in range(0, 8, width)], 2).flatten(1)
