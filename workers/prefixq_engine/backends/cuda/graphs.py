"""Steps as CUDA graphs: launching a step's kernels one by one takes the host longer than the GPU needs for them."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from prefixq_engine.backends.cuda.gpu import Gpu
from prefixq_engine.backends.cuda.staging import DoesNotFit, StaticStaging
from prefixq_engine.backends.interface import Backend, Model
from prefixq_engine.backends.step import LastTokens, Step
from prefixq_engine.scheduling.layout import Layout
from prefixq_engine.settings import StepLimits
from prefixq_engine.state.pools import ModelState

SMALL_SIZES = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 160, 192, 224, 256, 320, 384, 448, 512, 640, 768, 896)
LARGE_SIZES_APART = 256


def graph_sizes(limits: StepLimits) -> list[int]:
    """The rows to which steps are padded, up to those of the largest step."""
    most = limits.prefill_tokens + limits.sequences
    return [*(rows for rows in (*SMALL_SIZES, *range(1024, most, LARGE_SIZES_APART)) if rows < most), most]


class StepGraphs:
    """A `Graphs`. They hold the addresses of one state.

    Each is captured on a step that is all padding, and so writes nothing. It serves any mix of prompts and answers.
    """

    @torch.inference_mode()
    def __init__(
        self, gpu: Gpu, backend: Backend, model: Model, state: ModelState, sizes: Sequence[int], sequences: int
    ) -> None:
        """`sizes` ascend. No step may sample more than `sequences` rows."""
        self.sizes = sizes
        self._backend = backend
        self._model = model
        self._state = state
        self._sequences = sequences
        self._staging = StaticStaging(gpu)
        self._replays: dict[int, Callable[[], Tensor]] = {}
        gpu.forget_graphs()
        for rows in reversed(sizes):  # The smaller ones then fit into the largest one's memory.
            padding = self._stage(Layout([]), rows, None)
            self._replays[rows] = gpu.capture(partial(self._hidden, padding))

    def run(self, layout: Layout, last: LastTokens | None) -> Tensor | None:
        if layout.scored or layout.rows > self.sizes[-1]:
            return None
        rows = self.sizes[bisect_left(self.sizes, layout.rows)]
        try:
            self._stage(layout, rows, last)
        except DoesNotFit:
            return None
        return self._replays[rows]()[: len(layout.sampled_keys)]

    def _stage(self, layout: Layout, rows: int, last: LastTokens | None) -> list[Step]:
        """Copies a step's tables to where the graphs read them. Returns the step, and its narrowed one if needed."""
        self._staging.begin(rows, sampled_rows=min(rows, self._sequences))
        step = Step(self._backend, self._state, layout, last, staging=self._staging)
        return [step, step.narrowed] if self._model.narrows else [step]

    def _hidden(self, steps: list[Step]) -> Tensor:
        for step in steps:  # The pass before the capture has computed RoPE's rotations, which the graph must do too.
            step.start_over()
        return self._model.hidden(steps[0])
