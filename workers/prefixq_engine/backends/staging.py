"""How a step's indices get to where the model runs."""

from typing import TYPE_CHECKING, Any

import torch
from numpy.typing import NDArray
from torch import Tensor

if TYPE_CHECKING:
    from prefixq_engine.backends.cuda.gpu import Gpu


class Staging:
    rows = 0
    """Of a step that is padded."""

    def __call__(self, array: NDArray[Any], room: int | None = None, padding: int | None = 0) -> Tensor:
        """A padded step has `room` lines, by default one for each row, and fills the spare ones with any `padding`."""
        return torch.from_numpy(array)


class PinnedStaging(Staging):
    """Copies from pinned memory, so that the host doesn't wait for the GPU."""

    def __init__(self, gpu: "Gpu") -> None:
        self._gpu = gpu

    def __call__(self, array: NDArray[Any], room: int | None = None, padding: int | None = 0) -> Tensor:
        return self._pinned(array, len(array), padding).to(self._gpu.device, non_blocking=True)

    def _pinned(self, array: NDArray[Any], lines: int, padding: int | None) -> Tensor:
        pinned = self._gpu.pinned(lines, *array.shape[1:], dtype=_dtype(array))
        pinned.numpy()[: len(array)], pinned.numpy()[len(array) :] = array, padding or 0
        return pinned


class DoesNotFit(Exception):
    """A step is of another form than the one that was captured."""


class StaticStaging(PinnedStaging):
    """Gives each step the tensors that the first one got, in the same order, for a graph that has their addresses."""

    def __init__(self, gpu: "Gpu", rows: int) -> None:
        super().__init__(gpu)
        self.rows = rows
        self._buffers: list[Tensor] = []
        self._next: int | None = None

    def rewind(self) -> None:
        self._next = 0

    def __call__(self, array: NDArray[Any], room: int | None = None, padding: int | None = 0) -> Tensor:
        shape, dtype = (self.rows if room is None else room, *array.shape[1:]), _dtype(array)
        if self._next is None:
            self._buffers.append(buffer := torch.zeros(shape, dtype=dtype, device=self._gpu.device))
        elif self._next < len(self._buffers):
            buffer, self._next = self._buffers[self._next], self._next + 1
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
