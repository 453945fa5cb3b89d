"""One model over several GPUs, split by layers. That gives their memory together, at the speed of one."""

from collections.abc import Callable, Sequence

import torch

from prefixq_engine.backends.cuda.backend import CudaBackend
from prefixq_engine.backends.cuda.gpu import Gpu
from prefixq_engine.backends.cuda.memory import GpuMemory
from prefixq_engine.backends.interface import Backend, Model
from prefixq_engine.settings import StepLimits
from prefixq_engine.state.memory import Memory

Placement = Callable[[int | None], list[range]]
"""Gives each GPU's layers, or raises ModelError. It takes the first of the last layers that must stay together."""


class SplitBackend(CudaBackend):
    """It is the last GPU, which has the logits and samples. `of_layer` leads to the others."""

    def __init__(
        self,
        gpus: Sequence[Gpu],
        place: Placement,
        dtype: torch.dtype,
        *,
        expands: bool,
        weight_bytes: int,
        limits: StepLimits,
    ) -> None:
        super().__init__(gpus[-1], dtype, expands=expands, weight_bytes=weight_bytes, limits=limits)
        self.gpus = gpus
        self._earlier = [CudaBackend(gpu, dtype, expands=expands, fallbacks=self.fallbacks) for gpu in gpus[:-1]]
        self.memory = _SplitMemory(self, [each.memory for each in self._earlier])
        self._place = place
        self._assign(place(None))

    def of_layer(self, layer: int) -> Backend:
        return self._by_layer[layer]

    def keep_together(self, first_layer: int) -> None:
        self._assign(self._place(first_layer))

    def verify(self, model: Model) -> None:
        for backend in self._earlier:
            backend.check_kernels(model)
        super().verify(model)

    def _assign(self, runs: list[range]) -> None:
        self._by_layer = [backend for backend, run in zip([*self._earlier, self], runs, strict=True) for _ in run]
        places = [f"{gpu.name} (layers {run[0]} to {run[-1]})" for gpu, run in zip(self.gpus, runs, strict=True)]
        self.name = f"{', '.join(places)}, {self.form}"


class _SplitMemory(GpuMemory):
    """Each layer's pool is on that layer's GPU."""

    def __init__(self, backend: SplitBackend, earlier: list[Memory]) -> None:
        super().__init__(backend.gpu, backend.dtype)
        self._backend = backend
        self._earlier = earlier

    def of_layer(self, layer: int) -> Memory:
        return self._backend.of_layer(layer).memory

    def mark(self) -> Callable[[], None]:
        waits = [super().mark(), *(memory.mark() for memory in self._earlier)]

        def wait_for_all() -> None:
            for wait in waits:
                wait()

        return wait_for_all

    def tidy(self) -> None:
        super().tidy()
        for memory in self._earlier:
            memory.tidy()
