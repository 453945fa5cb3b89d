"""The memory of pools, and one tensor of a pool as checkpoints copy it."""

import math
import mmap
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from prefixq_engine.cache.slots import Slots

CACHE_LINE = 64
HUGE_PAGE = 2 << 20


def unwritten(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Memory that is about to be filled. NumPy asks the system for huge pages, which are faster to write first."""
    size = dtype.itemsize * math.prod(shape)
    if not size:
        return torch.empty(shape, dtype=dtype, device="cpu")
    memory = np.empty(size + CACHE_LINE, np.uint8)
    aligned = memory[-memory.ctypes.data % CACHE_LINE :][:size]
    return torch.from_numpy(aligned).view(dtype).view(shape)


def _map_pool(size: int, runs: int) -> mmap.mmap:
    """Memory for `runs` equal runs of slots, each of which fills from its start. Raises MemoryError if there is none.

    Huge pages are faster to write first, but a model has hundreds of runs, and its first token would take a whole one
    in each. So a run gets them only once it has filled as much, and takes at most twice what it has written.
    """
    try:
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"cannot allocate {size:,} bytes for the cache") from error
    with suppress(AttributeError, OSError):  # Not every system has huge pages.
        memory.madvise(mmap.MADV_HUGEPAGE)
        for start in range(0, size, size // runs):
            first_page = start - start % mmap.PAGESIZE
            memory.madvise(mmap.MADV_NOHUGEPAGE, first_page, HUGE_PAGE)
    return memory


class Overwritten(Exception):
    """The engine needed the memory before the checkpoint was copied out of it."""


class PoolView:
    """Any thread may copy through it. It uses NumPy, which leaves torch's threads to the steps."""

    def __init__(self, tensor: Tensor, slot_axis: int, rolls: bool) -> None:
        self._tensor = tensor
        self._axis = slot_axis
        self.rolls = rolls
        self.dtype = np.dtype({torch.float32: "<f4", torch.float16: "<f2", torch.bfloat16: "<u2"}[tensor.dtype])
        """NumPy has no bfloat16, so that travels as its bits."""

    def shape(self, slots: int) -> tuple[int, ...]:
        """That of an export of so many slots."""
        return tuple(slots if axis == self._axis else size for axis, size in enumerate(self._tensor.shape))

    def export(self, slots: Slots) -> NDArray[Any]:
        """Copies these slots to the host."""
        return self._tensor.numpy().take(slots, self._axis)

    def restore(self, slots: Slots, values: NDArray[Any], skip: int) -> None:
        """Writes an export back, but for its first `skip` slots. `values` of another precision are converted."""
        before: tuple[Any, ...] = (slice(None),) * self._axis
        new = values[*before, skip:]
        if new.dtype == np.uint16:  # The bits of bfloat16.
            new = (new.astype(np.uint32) << 16).view(np.float32)
        if new.dtype != self.dtype:
            new = new.astype(np.float32).clip(np.finfo(self.dtype).min, np.finfo(self.dtype).max)
        self._tensor.numpy()[*before, slots[skip:]] = new

    def release(self) -> None:
        """The engine is done with the pool. The host's memory goes when the last checkpoint has been copied."""


class Memory:
    """Where pools live: on the host, unless a backend has its own. `key_dtype` is that of keys and values."""

    def __init__(self, key_dtype: torch.dtype = torch.float32) -> None:
        self.key_dtype = key_dtype

    def of_layer(self, layer: int) -> "Memory":
        """Where this layer's pool lives."""
        return self

    def unwritten(self, *shape: int, dtype: torch.dtype = torch.float32, slot_axis: int = 0) -> Tensor:
        """A tensor of a pool. On the host, it takes memory only as its slots are written."""
        size = dtype.itemsize * math.prod(shape)
        if not size:
            return torch.empty(shape, dtype=dtype, device="cpu")
        memory = _map_pool(size, runs=math.prod(shape[:slot_axis]))
        return torch.from_numpy(np.frombuffer(memory, np.uint8)).view(dtype).view(shape)

    def view(self, tensor: Tensor, slot_axis: int, rolls: bool) -> PoolView:
        return PoolView(tensor, slot_axis, rolls)

    def mark(self) -> Callable[[], None]:
        """Gives a way for any thread to wait for the steps that have been started so far."""
        return lambda: None

    def tidy(self) -> None:
        """Call between the release of pools and the making of others."""
