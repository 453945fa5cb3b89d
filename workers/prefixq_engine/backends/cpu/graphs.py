"""Replays small decoding steps, in which the layers' Python would take about as long as their kernels."""

from collections.abc import Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from prefixq_engine.backends.cpu.attention import CpuAttention
from prefixq_engine.backends.cpu.library import Library
from prefixq_engine.backends.cpu.recording import Recording
from prefixq_engine.backends.cpu.recurrence import CpuRecurrence
from prefixq_engine.backends.interface import Model
from prefixq_engine.backends.staging import Staging
from prefixq_engine.backends.step import LastTokens, Step
from prefixq_engine.scheduling.layout import Layout
from prefixq_engine.scheduling.piece import RecurrentStage
from prefixq_engine.state.kinds import KeyValues, Recurrent
from prefixq_engine.state.pools import ModelState

MOST_ROWS = 4
"""A graph keeps the activations of all layers, so larger ones would take much memory."""


class CpuGraphs:
    """`Graphs` for the steps in which a few answers decode. The first step of each size is recorded."""

    sizes: Sequence[int] = ()
    """No step is padded."""

    def __init__(self, library: Library, model: Model, state: ModelState) -> None:
        self._by_rows = {rows: Graph(library, model, state) for rows in range(1, MOST_ROWS + 1)}

    def run(self, layout: Layout, last: LastTokens | None) -> Tensor | None:
        graph = self._by_rows.get(layout.rows)
        only_decodes = layout.rows == len(layout.sampled_keys) and all(piece.decodes for piece in layout.pieces)
        if graph is None or layout.all_rows or not only_decodes:
            return None
        return graph.run(layout, last)


class Graph:
    """All blocks of a model, for one number of rows."""

    def __init__(self, library: Library, model: Model, state: ModelState) -> None:
        self._library = library
        self._model = model
        self._state = state
        self._tables = FixedTables(library)
        self._recording: Recording | None = None

    def run(self, layout: Layout, last: LastTokens | None) -> Tensor:
        step = Step(self._tables, self._state, layout, last)
        inputs = [*self._model.embed(step), step.positions]  # The embedding checks its tokens, so it is not replayed.
        if self._recording is None:
            self._record(step, inputs)
        else:
            for recorded, fresh in zip(self._inputs, inputs, strict=True):
                recorded.copy_(fresh)
            self._recording.replay()
        return self._hidden.clone()

    def _record(self, step: Step, inputs: list[Tensor]) -> None:
        (shard,) = self._model.shards
        x, extras, _ = inputs
        recording = Recording()
        with recording.record(self._library):
            self._hidden = self._model.run_shard(shard, step, [x, extras])[0]
        self._inputs = inputs
        self._recording = recording


class CopyingStaging(Staging):
    """Later steps overwrite the recorded step's tensors, so those must not share memory with its layout."""

    def __call__(self, array: NDArray[Any], room: int | None = None, padding: int | None = 0) -> Tensor:
        return torch.from_numpy(array.copy())


class FixedTables:
    """A `StepBackend` for steps of one size. Each step's tables replace those of the last, at the same addresses."""

    def __init__(self, library: Library) -> None:
        self.staging: Staging = CopyingStaging()
        self._library = library
        self._attention: dict[KeyValues, CpuAttention] = {}
        self._recurrence: dict[Recurrent, CpuRecurrence] = {}

    def attention_step(self, kind: KeyValues, slots: int, layout: Layout, staging: Staging) -> CpuAttention:
        if kind in self._attention:
            self._attention[kind].load(layout)
        else:
            self._attention[kind] = CpuAttention(self._library, kind, slots, layout)
        return self._attention[kind]

    def recurrent_step(self, kind: Recurrent, stages: list[RecurrentStage], staging: Staging) -> CpuRecurrence:
        if kind in self._recurrence:
            self._recurrence[kind].load(stages)
        else:
            self._recurrence[kind] = CpuRecurrence(self._library, stages)
        return self._recurrence[kind]
