"""How a step's indices get to a GPU."""

from functools import cache, cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from prefixq_engine.backends.cuda.gpu import Gpu
from prefixq_engine.backends.staging import Staging


class PinnedStaging(Staging):
    """Copies from pinned memory, so that the host doesn't wait for the GPU."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._last_empty: NDArray[Any] | None = None

    def __call__(self, array: NDArray[Any], room: int | None = None, padding: int | None = 0) -> Tensor:
        pinned = array.base if array is self._last_empty else self._pinned(array, len(array), padding)
        assert isinstance(pinned, Tensor)
        return pinned.to(self._gpu.device, non_blocking=True)

    def empty(self, shape: tuple[int, ...], dtype: type[np.generic]) -> NDArray[Any]:
        self._last_empty = self._gpu.pinned(*shape, dtype=_in_torch(np.dtype(dtype))).numpy()
        return self._last_empty

    def _pinned(self, array: NDArray[Any], lines: int, padding: int | None) -> Tensor:
        pinned = self._gpu.pinned(lines, *array.shape[1:], dtype=_in_torch(array.dtype))
        filled = pinned.numpy()
        filled[: len(array)] = array
        filled[len(array) :] = padding or 0
        return pinned


class DoesNotFit(Exception):
    """A step's table is longer than a graph has room for."""


class StaticStaging(PinnedStaging):
    """Gives each step the memory that the first one got, in the same order, for graphs that have its addresses.

    The first step must be the largest. Steps of all sizes then share that memory.
    """

    def __init__(self, gpu: Gpu) -> None:
        super().__init__(gpu)
        self._buffers: list[Tensor] = []
        self._next = 0

    def begin(self, rows: int, sampled_rows: int) -> None:
        """Call before each step, with the sizes to which it is padded."""
        self.rows = rows
        self.sampled_rows = sampled_rows
        self._next = 0

    def __call__(self, array: NDArray[Any], room: int | None = None, padding: int | None = 0) -> Tensor:
        room = self.rows if room is None else room
        if self._next == len(self._buffers):
            shape = (room, *array.shape[1:])
            self._buffers.append(torch.zeros(shape, dtype=_in_torch(array.dtype), device=self._gpu.device))
        buffer = self._buffers[self._next]
        self._next += 1
        assert room <= len(buffer)
        if len(array) > room:
            raise DoesNotFit
        lines = len(array) if padding is None else room
        buffer[:lines].copy_(self._pinned(array, lines, padding), non_blocking=True)
        return buffer[:room]

    @property
    def narrowed(self) -> "StaticStaging":
        self._narrowed.begin(self.sampled_rows, self.sampled_rows)
        return self._narrowed

    @cached_property
    def _narrowed(self) -> "StaticStaging":
        return StaticStaging(self._gpu)


@cache
def _in_torch(dtype: np.dtype[Any]) -> torch.dtype:
    return torch.from_numpy(np.empty(0, dtype)).dtype
