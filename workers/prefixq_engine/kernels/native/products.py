"""Layers' products on packed matrices."""

import ctypes
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from prefixq_engine.kernels.feed_forward import FeedForward
from prefixq_engine.kernels.linear import Activation
from prefixq_engine.kernels.native.library import Library, rows_of
from prefixq_engine.kernels.native.packing import Header, Packed
from prefixq_engine.weights.matrix import Matrix

ACTIVATIONS = {"silu": 1, "gelu": 2}
TIMES, PLUS = 1, 2


class NativeLinear:
    """Its rows may be of several types, as when a file has queries in 4 bits and values in 6."""

    def __init__(self, library: Library, matrix: Matrix, bias: Tensor | None = None) -> None:
        self._library, self._outputs, self._inputs = library, matrix.outputs, matrix.inputs
        runs = matrix.by_type()
        edges = pairwise([0, *accumulate(run.outputs for run in runs)])
        self._parts = [
            Packed(run, None if bias is None else bias[start:stop])
            for run, (start, stop) in zip(runs, edges, strict=True)
        ]
        self._headers = (Header * len(runs))(*(part.header for part in self._parts))
        self._address = ctypes.addressof(self._headers)

    def __call__(self, x: Tensor) -> Tensor:
        return self._multiply(x)

    def activated(self, x: Tensor, activation: Activation) -> Tensor:
        return self._multiply(x, ACTIVATIONS[activation])

    def times(self, x: Tensor, other: Tensor) -> Tensor:
        return self._multiply(x, joining=TIMES, other=other.contiguous())

    def plus(self, x: Tensor, other: Tensor) -> Tensor:
        return self._multiply(x, joining=PLUS, other=other.contiguous())

    def gating(self, x: Tensor, activation: Activation, up: "NativeLinear") -> Tensor:
        """`up.times(x, self.activated(x))`, in one pass. Each has one type."""
        return self._multiply(x, ACTIVATIONS[activation], gated=up._address)

    def rows(self, indices: Tensor) -> Tensor:
        """The matrix as a table of embeddings."""
        indices = indices.long().contiguous()
        if len(indices) and not 0 <= int(indices.min()) <= int(indices.max()) < self._outputs:
            raise IndexError("a token has no embedding")
        out, library = torch.empty(len(indices), self._inputs), self._library
        library.call("read_rows", self._address, indices.data_ptr(), len(indices), out.data_ptr(), library.threads)
        return out

    def _multiply(
        self, x: Tensor, activation: int = 0, joining: int = 0, other: Tensor | None = None, gated: int | None = None
    ) -> Tensor:
        x, (rows, inputs), library = rows_of(x), x.shape, self._library
        out = torch.empty(rows, self._outputs)
        assert inputs == self._inputs
        assert other is None or other.shape == out.shape
        operands = (self._address, gated, len(self._parts), x.data_ptr(), rows, x.stride(0), out.data_ptr())
        beside = None if other is None else other.data_ptr()
        library.call("multiply", *operands, activation, joining, beside, library.threads)
        return out


class NativeFeedForward(FeedForward):
    gate: NativeLinear
    up: NativeLinear

    def _inner(self, x: Tensor) -> Tensor:
        return self.gate.gating(x, self.activation, self.up)
