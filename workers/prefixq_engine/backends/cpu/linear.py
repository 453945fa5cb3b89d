"""Matrix products on packed weights."""

from copy import copy
from itertools import accumulate, pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from prefixq_engine.backends.cpu.library import Library, check_memory, dense_rows, ffi, pointer
from prefixq_engine.backends.cpu.packing import PANEL, PackedMatrix
from prefixq_engine.backends.operations import Activation
from prefixq_engine.sampling.logit_rules import RowMasks
from prefixq_engine.weights.matrix import Matrix

FEW_PANELS = 1 / 8
"""A row that needs more than this share of a matrix's panels gets the whole product."""


class CpuLinear:
    """A `Linear` whose rows may be of several types, as when a file has queries in 4 bits and values in 6."""

    def __init__(self, library: Library, matrix: Matrix, bias: Tensor | None = None) -> None:
        self._library = library
        self._outputs = matrix.outputs
        self._inputs = matrix.inputs
        runs = matrix.by_type()
        edges = pairwise([0, *accumulate(run.outputs for run in runs)])
        self._packed = [
            PackedMatrix(run, None if bias is None else bias[start:stop])
            for run, (start, stop) in zip(runs, edges, strict=True)
        ]
        self._parts = ffi.new("Matrix[]", [each.fields for each in self._packed])

    def __call__(self, x: Tensor) -> Tensor:
        return self._matmul(x)

    def activated(self, x: Tensor, activation: Activation) -> Tensor:
        return self._matmul(x, function=self._library.function(activation))

    def times(self, x: Tensor, other: Tensor) -> Tensor:
        return self._matmul(x, combine=self._library.kernels.TIMES, other=other.contiguous())

    def plus(self, x: Tensor, other: Tensor) -> Tensor:
        return self._matmul(x, combine=self._library.kernels.PLUS, other=other.contiguous())

    def gating(self, x: Tensor, activation: Activation, up: "CpuLinear") -> Tensor:
        """`up.times(x, self.activated(x))`, in one pass. Each of the two must have one type."""
        return self._matmul(x, function=self._library.function(activation), up=up)

    def masked(self, x: Tensor, masks: RowMasks) -> Tensor:
        """The product, with zeros for some outputs that a row's mask does not allow. The matrix must have one type."""
        panels = -(-self._outputs // PANEL)
        needed = np.stack(list(masks.values())).view(f"u{PANEL // 8}")[:, :panels] != 0  # [masks, panels]
        needs_few = np.count_nonzero(needed, axis=1) <= FEW_PANELS * panels
        if not needs_few.any():
            return self(x)

        out = torch.zeros(len(x), self._outputs)
        sparse_rows = np.array(list(masks))[needs_few]
        wanted = needed[needs_few].any(0)
        if wanted.any():
            columns = np.flatnonzero(wanted.repeat(PANEL)[: self._outputs])
            out.numpy()[np.ix_(sparse_rows, columns)] = self._cut_to(wanted)(x[sparse_rows]).numpy()
        if len(sparse_rows) < len(x):
            other_rows = np.delete(np.arange(len(x)), sparse_rows)
            out.numpy()[other_rows] = self(x[other_rows]).numpy()
        return out

    def rows(self, indices: Tensor) -> Tensor:
        """Uses the matrix as a table of embeddings. Raises IndexError for a row that it lacks."""
        indices = indices.long().contiguous()
        if len(indices) and not 0 <= int(indices.min()) <= int(indices.max()) < self._outputs:
            raise IndexError("a token has no embedding")
        library = self._library
        out = torch.empty(len(indices), self._inputs)
        library.kernels.read_rows(self._parts, pointer(indices), len(indices), pointer(out), library.threads)
        return out

    def _cut_to(self, panels: NDArray[np.bool_]) -> "CpuLinear":
        """A view that has only the outputs of these panels. Each run of them is one of its parts."""
        (whole,) = self._parts
        runs = np.flatnonzero(np.diff(panels, prepend=False, append=False)).reshape(-1, 2).tolist()
        cut = copy(self)
        cut._parts = ffi.new("Matrix[]", [whole] * len(runs))
        for part, (start, stop) in zip(cut._parts, runs, strict=True):
            part.data += start * whole.panel_bytes
            part.outputs = min(stop * PANEL, self._outputs) - start * PANEL
            if whole.bias:
                part.bias += start * PANEL
        cut._outputs = sum(part.outputs for part in cut._parts)
        return cut

    def _matmul(
        self, x: Tensor, function: int = 0, up: "CpuLinear | None" = None, combine: int = 0, other: Tensor | None = None
    ) -> Tensor:
        x = dense_rows(x)
        rows, inputs = x.shape
        out = torch.empty(rows, self._outputs)
        assert inputs == self._inputs
        assert other is None or other.shape == out.shape
        status = self._library.kernels.matmul(
            *(self._parts, up._parts if up else ffi.NULL, len(self._parts)),
            *(pointer(x), rows, x.stride(0)),
            *(function, combine, pointer(other)),
            *(pointer(out), self._library.threads),
        )
        check_memory(status)
        return out
