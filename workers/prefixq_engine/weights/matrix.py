"""A weight matrix that is still in its file. Rows are quantised one by one, so they can be picked and joined there."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import quants
from numpy.typing import NDArray

from prefixq_engine.weights.gguf_file import StoredTensor

Indices = NDArray[np.int64]

KEPT_TYPES = frozenset(
    Type[name] for name in "F32 F16 BF16 Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4".split()
)
"""The kernels read these. Others are converted as they are loaded."""
ROWS_READ_TOGETHER = 16
WEIGHTS_READ_TOGETHER = 1 << 21


def kept_type(tensor: StoredTensor) -> Type:
    if tensor.type in KEPT_TYPES:
        return tensor.type
    return Type.F32 if tensor.shape[-1] % 32 or not tensor.type.name.startswith(("Q", "IQ", "TQ", "NV")) else Type.Q8_0


@dataclass(frozen=True)
class Rows:
    tensor: StoredTensor
    indices: Indices
    """Into the tensor with all but its last dimension flattened."""


@dataclass(frozen=True)
class Matrix:
    parts: tuple[Rows, ...]

    @classmethod
    def of(cls, tensor: StoredTensor) -> "Matrix":
        return cls((Rows(tensor, np.arange(tensor.elements // tensor.shape[-1])),))

    @classmethod
    def joined(cls, matrices: Sequence["Matrix"]) -> "Matrix":
        return cls(tuple(part for matrix in matrices for part in matrix.parts))

    @property
    def outputs(self) -> int:
        return sum(len(part.indices) for part in self.parts)

    @property
    def inputs(self) -> int:
        return self.parts[0].tensor.shape[-1]

    @property
    def type(self) -> Type:
        """Of a matrix that has only one."""
        (kind,) = {kept_type(part.tensor) for part in self.parts}
        return kind

    def __getitem__(self, rows: Indices | slice) -> "Matrix":
        """Of a matrix that was not joined."""
        (part,) = self.parts
        return Matrix((Rows(part.tensor, part.indices[rows].ravel()),))

    def by_type(self) -> list["Matrix"]:
        """Cut where the type changes."""
        runs: list[list[Rows]] = []
        for part in self.parts:
            if not runs or kept_type(runs[-1][0].tensor) != kept_type(part.tensor):
                runs.append([])
            runs[-1].append(part)
        return [Matrix(tuple(run)) for run in runs]

    def dequantize(self) -> NDArray[np.float32]:
        parts = [part.tensor.decode(_read(part.tensor, part.indices)) for part in self.parts]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def raw(self, weights_together: int = WEIGHTS_READ_TOGETHER) -> Iterator[tuple[int, NDArray[np.uint8]]]:
        """Its bytes in its `type`, a multiple of 16 rows at a time, each with the number of the first."""
        count = max(1, weights_together // self.inputs // ROWS_READ_TOGETHER) * ROWS_READ_TOGETHER
        for first in range(0, self.outputs, count):
            pieces, start = [], first
            for part in self.parts:
                if len(indices := part.indices[max(0, start) : max(0, start + count)]):
                    pieces.append(_kept(part.tensor, _read(part.tensor, indices)))
                start -= len(part.indices)
            yield first, pieces[0] if len(pieces) == 1 else np.concatenate(pieces)


def _read(tensor: StoredTensor, indices: Indices) -> NDArray[np.uint8]:
    low, high = int(indices.min()), int(indices.max())
    raw = tensor.read_rows(low, high + 1)
    return raw if (np.diff(indices) == 1).all() else raw[indices - low]


def _kept(tensor: StoredTensor, raw: NDArray[np.uint8]) -> NDArray[np.uint8]:
    kind = kept_type(tensor)
    return raw if kind == tensor.type else quants.quantize(tensor.decode(raw), kind).view(np.uint8)
