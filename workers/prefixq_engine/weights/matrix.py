"""A weight matrix that is still in its file. Rows are quantised one by one, so they can be picked and joined there."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import quants
from numpy.typing import NDArray

from prefixq_engine.weights.gguf_file import StoredTensor

Indices = NDArray[np.int64]

CODEBOOK_TYPES = frozenset(Type[name] for name in "IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S".split())
"""A file has their weights as indices into a codebook. The kernels get a code for each weight: see `codebooks.py`."""
KEPT_TYPES = CODEBOOK_TYPES | frozenset(
    Type[name] for name in "F32 F16 BF16 Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4".split()
)
"""The kernels read these. Others are converted as they are loaded."""
ROWS_READ_TOGETHER = 16
WEIGHTS_READ_TOGETHER = 1 << 21


def kept_type(tensor: StoredTensor) -> Type:
    """The type in which the kernels get a tensor."""
    if tensor.type in KEPT_TYPES:
        return tensor.type
    is_quantised = tensor.type.name.startswith(("Q", "IQ", "TQ", "NV"))
    fits_q8_0 = tensor.shape[-1] % 32 == 0
    return Type.Q8_0 if is_quantised and fits_q8_0 else Type.F32


@dataclass(frozen=True)
class Rows:
    """Some rows of a stored tensor, in the order of `indices`."""

    tensor: StoredTensor
    indices: Indices


@dataclass(frozen=True)
class Matrix:
    """[outputs, inputs]: the rows of its parts, one part after the other."""

    parts: tuple[Rows, ...]

    @classmethod
    def of(cls, tensor: StoredTensor) -> "Matrix":
        return cls((Rows(tensor, np.arange(tensor.rows)),))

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
        """The `kept_type`, which all parts must have in common."""
        (kind,) = {kept_type(part.tensor) for part in self.parts}
        return kind

    def __getitem__(self, rows: Indices | slice) -> "Matrix":
        """Picks rows, in the order given. The matrix must not be a joined one."""
        (part,) = self.parts
        return Matrix((Rows(part.tensor, part.indices[rows].ravel()),))

    def by_type(self) -> list["Matrix"]:
        """The matrix cut wherever its rows' type changes."""
        runs = groupby(self.parts, key=lambda part: kept_type(part.tensor))
        return [Matrix(tuple(parts)) for _, parts in runs]

    def dequantize(self) -> NDArray[np.float32]:
        parts = [part.tensor.decode(_read(part.tensor, part.indices)) for part in self.parts]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def raw(self, weights_together: int = WEIGHTS_READ_TOGETHER) -> Iterator[tuple[int, NDArray[np.uint8]]]:
        """Its bytes in its `type`, in chunks of about so many weights: the first row's number, and [rows, bytes].

        Every chunk but the last has a multiple of `ROWS_READ_TOGETHER` rows.
        """
        groups = max(1, weights_together // self.inputs // ROWS_READ_TOGETHER)
        count = groups * ROWS_READ_TOGETHER
        for first in range(0, self.outputs, count):
            yield first, self._raw_rows(first, first + count)

    def _raw_rows(self, start: int, stop: int) -> NDArray[np.uint8]:
        pieces = []
        part_start = 0
        for part in self.parts:
            indices = part.indices[max(0, start - part_start) : max(0, stop - part_start)]
            if len(indices):
                pieces.append(_in_kept_type(part.tensor, _read(part.tensor, indices)))
            part_start += len(part.indices)
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)


def _read(tensor: StoredTensor, indices: Indices) -> NDArray[np.uint8]:
    first = int(indices.min())
    raw = tensor.read_rows(first, int(indices.max()) + 1)
    are_consecutive = (np.diff(indices) == 1).all()
    return raw if are_consecutive else raw[indices - first]


def _in_kept_type(tensor: StoredTensor, raw: NDArray[np.uint8]) -> NDArray[np.uint8]:
    kind = kept_type(tensor)
    if kind == tensor.type:
        return raw
    return quants.quantize(tensor.decode(raw), kind).view(np.uint8)
