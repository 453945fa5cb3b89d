"""Pools in a GPU's memory. Checkpoints copy them on a stream of their own, through pinned memory."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from prefixq_engine.backends.cuda.gpu import Gpu
from prefixq_engine.backends.cuda.staging import PinnedStaging
from prefixq_engine.cache.slots import Slots
from prefixq_engine.state.memory import Memory, Overwritten, PoolView


class GpuView(PoolView):
    def __init__(self, gpu: Gpu, lock: "threading.Lock", tensor: Tensor, slot_axis: int, rolls: bool) -> None:
        super().__init__(tensor, slot_axis, rolls)
        self._gpu = gpu
        self._lock = lock
        self._staging = PinnedStaging(gpu)
        self._released = False

    def export(self, slots: Slots) -> NDArray[Any]:
        with self._copying():
            pinned = self._gpu.pinned(*self.shape(len(slots)), dtype=self._tensor.dtype)
            pinned.copy_(self._tensor.index_select(self._axis, self._staging(slots)), non_blocking=True)
        return pinned.view(torch.uint8).numpy().view(self.dtype)

    def restore(self, slots: Slots, values: NDArray[Any], skip: int) -> None:
        before: tuple[Any, ...] = (slice(None),) * self._axis
        new = values[*before, skip:]
        with self._copying():
            if new.dtype == np.uint16:  # The bits of bfloat16.
                arrived = self._staging(new.view(np.int16)).view(torch.bfloat16)
            else:
                arrived = self._staging(new)
            self._tensor.index_copy_(self._axis, self._staging(slots[skip:]), arrived.to(self._tensor.dtype))

    def release(self) -> None:
        """A GPU has no room for two caches, so this one goes now, even if a checkpoint's thread still holds it."""
        with self._lock:
            self._released = True
            self._tensor.untyped_storage().resize_(0)

    @contextmanager
    def _copying(self) -> Iterator[None]:
        with self._lock:
            if self._released:
                raise Overwritten
            with torch.inference_mode(), self._gpu.aside():
                yield


class GpuMemory(Memory):
    def __init__(self, gpu: Gpu, key_dtype: torch.dtype) -> None:
        super().__init__(key_dtype)
        self._gpu = gpu
        self._lock = threading.Lock()

    def unwritten(self, *shape: int, dtype: torch.dtype = torch.float32, slot_axis: int = 0) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self._gpu.device)

    def view(self, tensor: Tensor, slot_axis: int, rolls: bool) -> PoolView:
        return GpuView(self._gpu, self._lock, tensor, slot_axis, rolls)

    def mark(self) -> Callable[[], None]:
        return self._gpu.mark()

    def tidy(self) -> None:
        self._gpu.free_bytes()  # Or pools of other sizes would split the old blocks, and pin them.
