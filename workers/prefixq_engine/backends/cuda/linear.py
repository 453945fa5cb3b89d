"""Layers' products on a GPU. Those with a kernel have a `twin`, and use it once the kernel is among the `failed`."""

from collections.abc import Container, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from prefixq_engine.backends.cuda import matmul
from prefixq_engine.backends.cuda.gpu import Gpu
from prefixq_engine.backends.cuda.planes import Planes
from prefixq_engine.backends.cuda.tiles import rows_of
from prefixq_engine.backends.operations import Activation, Gating
from prefixq_engine.backends.reference.linear import PlainLinear

FEW_ROWS = 256
"""With more, it pays to expand the matrix for the moment, and leave the product to cuBLAS."""


class ExpandedLinear(PlainLinear):
    def plus(self, x: Tensor, other: Tensor) -> Tensor:
        return torch.addmm(other, x, self._weight.T) if self._bias is None else super().plus(x, other)

    def rows(self, indices: Tensor) -> Tensor:
        return self._weight.index_select(0, indices)


class QuantisedLinear:
    """Its rows may be of several types, each in planes of its own."""

    def __init__(self, gpu: Gpu, failed: Container[str], parts: Sequence[Planes], bias: Tensor | None) -> None:
        self._gpu = gpu
        self._failed = failed
        self.parts = parts
        self._bias = bias
        self._widths = [len(part) for part in parts]
        self.shape = (sum(self._widths), parts[0].inputs)
        self._biases = [None] * len(parts) if bias is None else [own.clone() for own in torch.split(bias, self._widths)]
        self.variant = (*((len(part), part.inputs, part.form) for part in parts), bias is None)
        """Those that are alike in this run the same compiled code."""

    def __call__(self, x: Tensor) -> Tensor:
        return self._multiply(x) if self._fuses(x) else self._expanded()(x)

    def activated(self, x: Tensor, activation: Activation) -> Tensor:
        return self._multiply(x, activation) if self._fuses(x) else self._expanded().activated(x, activation)

    def times(self, x: Tensor, other: Tensor) -> Tensor:
        return self._multiply(x, None, matmul.TIMES, other) if self._fuses(x) else self._expanded().times(x, other)

    def plus(self, x: Tensor, other: Tensor) -> Tensor:
        return self._multiply(x, None, matmul.PLUS, other) if self._fuses(x) else self._expanded().plus(x, other)

    def can_gate(self, x: Tensor) -> bool:
        return len(self.parts) == 1 and self._fuses(x)

    def gated(self, x: Tensor, activation: Activation) -> Tensor:
        """The activated first half of the outputs times the second, in one launch. Only where it `can_gate`."""
        out = self._empty(len(x), self.shape[0] // 2)
        matmul.multiply(self._gpu, self.parts[0], rows_of(x), out, self._bias, activation, gated=True)
        return out

    def rows(self, indices: Tensor) -> Tensor:
        """A matrix of one type as a table of embeddings."""
        if "embeddings" in self._failed:
            return self.parts[0].expand(indices, torch.bfloat16)
        out = self._empty(len(indices), self.shape[1])
        matmul.expand(self._gpu, self.parts[0], out, indices)
        return out

    def twin(self) -> ExpandedLinear:
        """The same product, with the weights expanded by plain torch."""
        weight = self._empty(*self.shape)
        for part, own in zip(self.parts, torch.split(weight, self._widths), strict=True):
            part.expand_into(own)
        return ExpandedLinear(weight, self._bias)

    def shortened(self, most: int) -> "QuantisedLinear":
        """Its first outputs alone, if there are more than `most`, by the same compiled code."""
        if len(self.parts) > 1 or self.shape[0] <= most:
            return self
        count = most + self.shape[0] % 32  # Triton specialises on multiples of 16, of the outputs or of their half.
        bias = None if self._bias is None else self._bias[:count]
        return QuantisedLinear(self._gpu, self._failed, [self.parts[0].first(count)], bias)

    def _fuses(self, x: Tensor) -> bool:
        return len(x) <= FEW_ROWS and "products" not in self._failed

    def _expanded(self) -> ExpandedLinear:
        """A copy with expanded weights, which lives for one product."""
        if "products" in self._failed:
            return self.twin()
        weight = self._empty(*self.shape)
        for part, own in zip(self.parts, torch.split(weight, self._widths), strict=True):
            matmul.expand(self._gpu, part, own)
        return ExpandedLinear(weight, self._bias)

    def _multiply(
        self, x: Tensor, activation: Activation | None = None, combine: int = 0, other: Tensor | None = None
    ) -> Tensor:
        x = rows_of(x)
        out = self._empty(len(x), self.shape[0])
        outs = torch.split(out, self._widths, 1)
        others = outs if other is None else torch.split(other.contiguous(), self._widths, 1)
        for part, bias, own, beside in zip(self.parts, self._biases, outs, others, strict=True):
            matmul.multiply(self._gpu, part, x, own, bias, activation, combine, beside)
        return out

    def _empty(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.bfloat16, device=self._gpu.device)


def gate_and_up(both: ExpandedLinear | QuantisedLinear, activation: Activation, gating: Gating, x: Tensor) -> Tensor:
    """activation(gate(x)) * up(x), where the first half of `both` is the gate. `gating` applies that activation."""
    if isinstance(both, QuantisedLinear) and both.can_gate(x):
        return both.gated(x, activation)
    gates, ups = both(x).chunk(2, 1)
    return gating(ups, gates)


class Float32Output:
    """An `OutputLayer`. torch would round the product of bfloat16 matrices, so the kernel takes any number of rows."""

    def __init__(self, gpu: Gpu, failed: Container[str], planes: Planes, bias: Tensor | None) -> None:
        self._gpu = gpu
        self._failed = failed
        self.planes = planes
        self._bias = bias

    def __call__(self, x: Tensor) -> Tensor:
        if "logits" in self._failed:
            return self.twin(x)
        out = x.new_empty(len(x), len(self.planes), dtype=torch.float32)
        matmul.multiply(self._gpu, self.planes, rows_of(x), out, self._bias)
        return out

    def twin(self, x: Tensor) -> Tensor:
        """Expands a part of the matrix at a time, since all of it may not fit in float32."""
        out = x.new_empty(len(x), len(self.planes), dtype=torch.float32)
        for rows in self.planes.chunks():
            out[:, rows] = F.linear(x.float(), self.planes.expand(rows, x.dtype).float())
        return out if self._bias is None else out.add_(self._bias)
