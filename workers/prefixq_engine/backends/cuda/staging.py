"""How a step's indices get to a GPU."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from prefixq_engine.backends.cuda.gpu import Gpu
from prefixq_engine.backends.staging import Staging


class PinnedStaging(Staging):
    """Copies from pinned memory, so that the host doesn't wait for the GPU."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu

    def __call__(self, array: NDArray[Any], room: int | None = None, padding: int | None = 0) -> Tensor:
        return self._pinned(array, len(array), padding).to(self._gpu.device, non_blocking=True)

    def _pinned(self, array: NDArray[Any], lines: int, padding: int | None) -> Tensor:
        pinned = self._gpu.pinned(lines, *array.shape[1:], dtype=_dtype(array))
        pinned.numpy()[: len(array)] = array
        pinned.numpy()[len(array) :] = padding or 0
        return pinned


class DoesNotFit(Exception):
    """A step is of another form than the one that was captured."""


class StaticStaging(PinnedStaging):
    """Gives each step the tensors that the first one got, in the same order, for a graph that has their addresses."""

    def __init__(self, gpu: Gpu, rows: int) -> None:
        super().__init__(gpu)
        self.rows = rows
        self._buffers: list[Tensor] = []
        self._next: int | None = None
        """The buffer that the next array gets. None while the first step makes them."""

    def rewind(self) -> None:
        """Call before each step but the first."""
        self._next = 0

    def __call__(self, array: NDArray[Any], room: int | None = None, padding: int | None = 0) -> Tensor:
        shape = (self.rows if room is None else room, *array.shape[1:])
        dtype = _dtype(array)
        if self._next is None:
            buffer = torch.zeros(shape, dtype=dtype, device=self._gpu.device)
            self._buffers.append(buffer)
        elif self._next < len(self._buffers):
            buffer = self._buffers[self._next]
            self._next += 1
        else:
            raise DoesNotFit
        if len(array) > len(buffer) or (buffer.shape, buffer.dtype) != (shape, dtype):
            raise DoesNotFit
        lines = len(array) if padding is None else len(buffer)
        buffer[:lines].copy_(self._pinned(array, lines, padding), non_blocking=True)
        return buffer


def _dtype(array: NDArray[Any]) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, array.dtype.name)
    return dtype
