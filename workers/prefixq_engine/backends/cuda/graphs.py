"""Steps as CUDA graphs: launching a step's kernels one by one takes the host longer than the GPU needs for them."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from prefixq_engine.backends.cuda.gpu import Gpu
from prefixq_engine.backends.cuda.staging import DoesNotFit, StaticStaging
from prefixq_engine.backends.interface import Model, Shard
from prefixq_engine.backends.step import LastTokens, Step
from prefixq_engine.scheduling.layout import Layout
from prefixq_engine.settings import StepLimits
from prefixq_engine.state.pools import ModelState

SMALL_SIZES = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 160, 192, 224, 256, 320, 384, 448, 512, 640, 768, 896)
LARGE_SIZES_APART = 128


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
        self, gpus: Sequence[Gpu], model: Model, state: ModelState, sizes: Sequence[int], sequences: int
    ) -> None:
        """Takes the GPU of each of the model's shards. `sizes` ascend. No step samples more than `sequences` rows."""
        self.sizes = sizes
        self._shards: list[_ShardGraphs] = []
        for gpu, shard in zip(gpus, model.shards, strict=True):
            inputs = self._shards[-1].largest_outputs() if self._shards else ()
            self._shards.append(_ShardGraphs(gpu, model, shard, state, inputs, sizes, sequences))

    def run(self, layout: Layout, last: LastTokens | None) -> Tensor | None:
        if layout.all_rows or layout.rows > self.sizes[-1]:
            return None
        rows = self.sizes[bisect_left(self.sizes, layout.rows)]
        try:
            for shard in self._shards:
                shard.stage(layout, rows, last)
        except DoesNotFit:
            return None
        carried: Sequence[Tensor] = ()
        for shard in self._shards:
            carried = shard.replay(rows, carried)
        return carried[0][: len(layout.sampled_keys)]


class _ShardGraphs:
    """Those of one GPU."""

    def __init__(
        self,
        gpu: Gpu,
        model: Model,
        shard: Shard,
        state: ModelState,
        largest_inputs: Sequence[Tensor],
        sizes: Sequence[int],
        sequences: int,
    ) -> None:
        self._model = model
        self._shard = shard
        self._state = state
        self._sequences = sequences
        self._staging = StaticStaging(gpu)
        self._inputs = [torch.zeros_like(tensor, device=gpu.device) for tensor in largest_inputs]
        self._outputs: list[Tensor] = []
        """All graphs copy their results here. Otherwise each would keep memory of its own for them."""
        self._most_rows = sizes[-1]
        self._replays: dict[int, Callable[[], Sequence[Tensor]]] = {}
        gpu.forget_graphs()
        for rows in reversed(sizes):  # The smaller ones then fit into the largest one's memory.
            padding = self.stage(Layout([]), rows, None)
            self._replays[rows] = gpu.capture(partial(self._run, padding, rows))

    def largest_outputs(self) -> Sequence[Tensor]:
        """Runs the largest graph on padding."""
        self.stage(Layout([]), self._most_rows, None)
        return self._replays[self._most_rows]()

    def stage(self, layout: Layout, rows: int, last: LastTokens | None) -> list[Step]:
        """Copies a step's tables to where the graphs read them. Returns the step, and its narrowed one if needed."""
        self._staging.begin(rows, sampled_rows=min(rows, self._sequences))
        step = Step(self._shard.backend, self._state, layout, last, staging=self._staging)
        narrows = self._model.narrows and self._shard is self._model.shards[-1]
        return [step, step.narrowed] if narrows else [step]

    def replay(self, rows: int, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """Runs the step that was staged last. `inputs` are the results of the GPU before."""
        for buffer, tensor in zip(self._inputs, inputs, strict=True):
            buffer[:rows].copy_(tensor)
        return self._replays[rows]()

    def _run(self, steps: list[Step], rows: int) -> Sequence[Tensor]:
        for step in steps:  # The pass before the capture has computed RoPE's rotations, which the graph must do too.
            step.start_over()
        results = self._model.run_shard(self._shard, steps[0], [buffer[:rows] for buffer in self._inputs])
        self._outputs = self._outputs or [each.new_empty(self._most_rows, *each.shape[1:]) for each in results]
        return [buffer[: len(each)].copy_(each) for buffer, each in zip(self._outputs, results, strict=True)]
