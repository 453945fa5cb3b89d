"""A matrix as a GPU holds it, and its expansion in plain torch. A weight is `scale * (code - zero) - offset`.

A row is padded with zeros to whole tiles of 128 weights, and a tile is two strips. A plane holds some bits of each
code. For a kernel, a strip's codes are 16 words, and weight `16 * b + w` is in byte b of word w: so a thread loads only
words whose four weights a matmul needs in that thread. Narrower fields share their bytes:

    bits   words a tile   from the lowest bits of a byte on
    8      32             its one field; the second strip's words follow the first's
    4      16             the first strip's field, and the second's
    2      8              those of two neighbouring words of the first strip, and then those of the second
    1      8              the same, in words of 16 bits, whose nibbles stand for the bytes 0, 2, 1 and 3
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from prefixq_engine.weights.blocks import FLOATS, FORMATS, Format, take_apart
from prefixq_engine.weights.gguf_file import StoredTensor
from prefixq_engine.weights.matrix import Matrix, kept_type

WEIGHTS_TOGETHER = 1 << 25
DEPTH = 128
STRIP = DEPTH // 2


@dataclass(frozen=True)
class Planes:
    """Each tensor but the last two has a line for each of the matrix's rows. Without a form, `low` is the weights."""

    inputs: int
    low: Tensor
    """The codes' low bits."""
    form: Format | None = None
    high: Tensor | None = None
    scales: Tensor | None = None
    offsets: Tensor | None = None
    table: Tensor | None = None
    """[4, 16]: the form's table plus its zero, as four words of four bytes. Each line repeats its word."""
    ramp: Tensor | None = None
    """The numbers from 0 to 63, which a kernel has to load: see `unpacking.py`."""

    def __len__(self) -> int:
        return len(self.low)

    def first(self, count: int) -> "Planes":
        high, scales, offsets = (None if x is None else x[:count] for x in (self.high, self.scales, self.offsets))
        return Planes(self.inputs, self.low[:count], self.form, high, scales, offsets, self.table, self.ramp)

    def expand(self, rows: Tensor | slice, dtype: torch.dtype) -> Tensor:
        if self.form is None or self.scales is None:
            return self.low[rows].to(dtype)
        codes = _fields(self.low[rows], self.form.low_bits)
        if self.high is not None:
            codes |= _fields(self.high[rows], self.form.high_bits) << self.form.low_bits
        if self.table is not None:
            codes = self.table[:, 0].contiguous().view(torch.uint8)[codes.int()]
        weights = codes.float() - self.form.zero
        weights = torch.unflatten(weights, 1, (-1, self.form.group)).mul_(self.scales[rows][..., None])
        if self.offsets is not None:
            weights.sub_(self.offsets[rows][..., None])  # [rows, groups, group]
        return weights.flatten(1)[:, : self.inputs].to(dtype)

    def chunks(self) -> list[slice]:
        """Its rows, in runs that take little memory when they are expanded."""
        step = max(1, WEIGHTS_TOGETHER // self.inputs)
        return [slice(first, first + step) for first in range(0, len(self), step)]

    def expand_into(self, out: Tensor) -> None:
        for rows in self.chunks():
            out[rows] = self.expand(rows, out.dtype)


def quantised_bytes(tensor: StoredTensor) -> int:
    """What `quantised` makes of a tensor, with its padding."""
    form = FORMATS.get(kept_type(tensor))
    if form is None:
        return 2 * tensor.elements
    inputs = tensor.shape[-1]
    weights = tensor.rows * (inputs + -inputs % DEPTH)
    bytes_a_group = 4 if form.has_offsets else 2
    return weights * (form.low_bits + form.high_bits) // 8 + weights // form.group * bytes_a_group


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
    if form:
        whole["ramp"] = torch.arange(STRIP, dtype=torch.int32, device=device)
    if form and form.table:
        entries = torch.tensor([value + form.zero for value in form.table], dtype=torch.uint8, device=device)
        whole["table"] = entries.view(torch.int32)[:, None].repeat(1, 16)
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
    scales = None if blocks.scales is None else blocks.scales.half() * form.unit  # This rounds nothing.
    pairs = {"scales": (blocks.factors, scales), "offsets": (blocks.offset_factors, blocks.offsets)}
    for name, (factors, steps) in pairs.items():
        if factors is not None:
            by_group = (factors if steps is None else factors * steps).reshape(len(raw), -1)
            planes[name] = _padded(by_group, DEPTH // form.group)
    return planes


def _padded(lines: Tensor, multiple: int) -> Tensor:
    return F.pad(lines, (0, -lines.shape[1] % multiple))


def _words(codes: Tensor, bits: int) -> Tensor:
    """The plane of [rows, inputs] fields of so many `bits`."""
    tiles = _padded(codes, DEPTH).view(len(codes), -1, DEPTH)
    fields = tiles.index_select(2, _order(bits, codes.device)).view(len(codes), -1, 8 // bits)
    packed, *others = fields.unbind(2)
    for index, other in enumerate(others, 1):
        packed = packed | (other << (index * bits))
    return packed.contiguous().view(torch.int16 if bits == 1 else torch.int32)


def _fields(words: Tensor, bits: int) -> Tensor:
    """The reverse of `_words`, with the padding."""
    packed = words.view(torch.uint8)
    fields = torch.stack([(packed >> shift) & ((1 << bits) - 1) for shift in range(0, 8, bits)], 2)
    tiles = torch.unflatten(fields.flatten(1), 1, (-1, DEPTH))
    return tiles.index_select(2, _order(bits, words.device).argsort()).flatten(1)


def _order(bits: int, device: torch.device) -> Tensor:
    """Which of a tile's weights each field of its plane has, from the lowest bit of the first word on."""
    weights = torch.arange(DEPTH, device=device)
    if bits == 8:
        return weights.view(2, 4, 16).permute(0, 2, 1).flatten()  # [strip, word, byte]
    if bits == 4:
        return weights.view(2, 4, 16).permute(2, 1, 0).flatten()  # [word, byte, strip]
    if bits == 2:
        return weights.view(2, 4, 8, 2).permute(2, 1, 0, 3).flatten()  # [word, byte, strip, neighbour]
    return weights.view(2, 2, 2, 8, 2).permute(3, 2, 1, 0, 4).flatten()  # [word, byte % 2, byte // 2, strip, neighbour]
