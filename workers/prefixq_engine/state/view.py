"""One tensor of a pool, as checkpoints copy it. NumPy does that in the calling thread, with none of torch's."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from prefixq_engine.planning.slots import Slots

CACHE_LINE = 64


def unwritten(*shape: int) -> Tensor:
    """Memory for a pool. NumPy asks the system for huge pages, which are several times faster to write first."""
    size = 4 * math.prod(shape)
    memory = np.empty(size + CACHE_LINE, np.uint8)
    return torch.from_numpy(memory[-memory.ctypes.data % CACHE_LINE :][:size].view(np.float32).reshape(shape))


class PoolView:
    def __init__(self, tensor: Tensor, slot_axis: int, rolls: bool) -> None:
        self._array: NDArray[np.float32] = tensor.numpy()
        self._axis = slot_axis
        self.rolls = rolls

    def shape(self, slots: int) -> tuple[int, ...]:
        return tuple(slots if axis == self._axis else size for axis, size in enumerate(self._array.shape))

    def export(self, slots: Slots) -> NDArray[np.float32]:
        return self._array.take(slots, self._axis)

    def restore(self, slots: Slots, values: NDArray[np.float32], skip: int) -> None:
        before: tuple[Any, ...] = (slice(None),) * self._axis
        self._array[*before, slots[skip:]] = values[*before, skip:]
