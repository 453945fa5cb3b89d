"""A GPU that computes nothing, and takes its time on a clock of its own.

The host does all that it does for a real one: it plans, stages the tables, computes masks and issues the sampling.
Tensors are on torch's meta device, so they hold no numbers, and the tokens that come back are drawn at random.
"""

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from prefixq_engine.backends.cuda.backend import CudaBackend
from prefixq_engine.backends.cuda.gpu import Gpu, ResultT
from prefixq_engine.backends.cuda.memory import GpuMemory, GpuView
from prefixq_engine.backends.interface import Graphs, Model
from prefixq_engine.backends.step import LastTokens
from prefixq_engine.cache.slots import Slots
from prefixq_engine.sampling.sampler import Sampler
from prefixq_engine.scheduling.layout import Layout
from prefixq_engine.settings import StepLimits
from prefixq_engine.state.memory import PoolView
from prefixq_engine.state.pools import ModelState

LAUNCH_SECONDS = 20e-6
"""What launching a Triton kernel is taken to cost the host."""


def h100_seconds(rows: int) -> float:
    """A step of an 8B model: reading the weights and each row's keys, or the arithmetic if that takes longer."""
    return max(0.0065 + 17.6e-6 * rows, rows / 35_000)


class Clock:
    """A step starts when it is launched or when the last one ends, whichever is later."""

    def __init__(self, step_seconds: Callable[[int], float]) -> None:
        self._step_seconds = step_seconds
        self._first_start: float | None = None
        self._free_at = 0.0
        self._useful = 0.0
        self._padding = 0.0

    def run(self, rows: int, padded_rows: int) -> None:
        start = max(time.monotonic(), self._free_at)
        self._first_start = self._first_start or start
        self._free_at = start + self._step_seconds(padded_rows)
        self._useful += self._step_seconds(rows)
        self._padding += self._step_seconds(padded_rows) - self._step_seconds(rows)

    def mark(self) -> Callable[[], None]:
        done_at = self._free_at
        return lambda: time.sleep(max(0, done_at - time.monotonic()))

    @property
    def seconds(self) -> float:
        """From the first step's start to the last one's end."""
        return self._free_at - (self._first_start or self._free_at)

    @property
    def busy(self) -> float:
        """The share of that time which the steps' own rows take. Their padding does not count."""
        return self._useful / self.seconds

    @property
    def padding(self) -> float:
        return self._padding / self.seconds


class SimulatedGpu(Gpu):
    """It has an H100's processors and memory."""

    def __init__(self) -> None:
        self.name = "a simulated GPU"
        self.device = torch.device("meta")
        self.processors = 132
        self.total_bytes = 80 << 30
        self.capability = (9, 0)
        self.clock = Clock(h100_seconds)

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: object, **constants: object) -> None:
        done_at = time.monotonic() + LAUNCH_SECONDS
        while time.monotonic() < done_at:
            pass

    def free_bytes(self) -> int:
        return self.total_bytes

    def pinned(self, *shape: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device="cpu")

    def mark(self) -> Callable[[], None]:
        return self.clock.mark()

    def aside(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()

    def forget_graphs(self) -> None:
        pass

    def capture(self, run: Callable[[], ResultT]) -> Callable[[], ResultT]:
        result = run()
        return lambda: result

    def working_bytes(self, run: Callable[[], object]) -> int:
        return 0


class SimulatedBackend(CudaBackend):
    def __init__(self, gpu: SimulatedGpu, ordinary_tokens: Sequence[int]) -> None:
        """A row without a mask gets one of `ordinary_tokens`. In a step, all rows have a mask or none has."""
        super().__init__(gpu, torch.bfloat16, expands=True)
        self.memory = _SimulatedMemory(gpu, self.dtype)
        self._card = gpu
        self._ordinary_tokens = np.array(ordinary_tokens)
        self._random = np.random.default_rng(0)
        self._masks: NDArray[np.uint8] | None = None
        self._tokens = torch.empty(0)

    def verify(self, model: Model) -> None:
        """There are no numbers to check."""

    def capture_steps(self, model: Model, state: ModelState, limits: StepLimits) -> Graphs:
        graphs = super().capture_steps(model, state, limits)
        assert graphs is not None, self.fallbacks
        return _TimedGraphs(graphs, self._card)

    def upload(self, array: NDArray[Any]) -> Tensor:
        if array.dtype == np.uint8:
            self._masks = array
        return super().upload(array)

    def choose(self, logits: Tensor, samplers: Sequence[Sampler]) -> Tensor:
        masks, self._masks = self._masks, None
        tokens = self._random.choice(self._ordinary_tokens, len(logits)) if masks is None else self._allowed(masks)
        self._tokens = torch.from_numpy(tokens)
        return super().choose(logits, samplers)

    def download(self, tensor: Tensor) -> Tensor:
        """Only tokens come back, since no request asks for logprobs."""
        assert tensor.shape == self._tokens.shape
        return self._tokens

    def _allowed(self, masks: NDArray[np.uint8]) -> NDArray[np.int64]:
        """For each mask, the first token that it allows from a random one on, or else the first at all."""
        start = int(self._random.integers(masks.shape[1]))
        rows = np.arange(len(masks))
        later = start + masks[:, start:].view(bool).argmax(1)
        places = np.where(masks[rows, later], later, masks.view(bool).argmax(1))
        bits = np.unpackbits(masks[rows, places][:, None], axis=1, bitorder="little")
        tokens: NDArray[np.int64] = 8 * places + bits.argmax(1)
        return tokens


class _TimedGraphs:
    """A `Graphs` that puts each step on the clock. One without a graph starts before the host has launched it all."""

    def __init__(self, graphs: Graphs, card: SimulatedGpu) -> None:
        self.sizes = graphs.sizes
        self._graphs = graphs
        self._card = card

    def run(self, layout: Layout, last: LastTokens | None) -> Tensor | None:
        hidden = self._graphs.run(layout, last)
        padded_rows = layout.rows if hidden is None else min(size for size in self.sizes if size >= layout.rows)
        self._card.clock.run(layout.rows, padded_rows)
        return hidden


class _SimulatedMemory(GpuMemory):
    def view(self, tensor: Tensor, slot_axis: int, rolls: bool) -> PoolView:
        return _SimulatedView(self._gpu, self._lock, tensor, slot_axis, rolls)


class _SimulatedView(GpuView):
    """Checkpoints have their real sizes, and hold zeros."""

    def export(self, slots: Slots) -> NDArray[Any]:
        return np.zeros(self.shape(len(slots)), self.dtype)
