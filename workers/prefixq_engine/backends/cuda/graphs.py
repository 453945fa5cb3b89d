"""Decoding steps as CUDA graphs: launching a step's kernels one by one takes longer than running them."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from prefixq_engine.backends.cuda.gpu import Gpu
from prefixq_engine.backends.cuda.staging import DoesNotFit, StaticStaging
from prefixq_engine.backends.interface import Backend, Model
from prefixq_engine.backends.step import Step
from prefixq_engine.scheduling.piece import Piece
from prefixq_engine.state.pools import ModelState

SIZES = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256)
"""A step is padded to the next of these."""


class DecodeGraphs:
    """They hold the addresses of one state. Each is captured on a step that is all padding, and so writes nothing."""

    @torch.inference_mode()
    def __init__(self, gpu: Gpu, backend: Backend, model: Model, state: ModelState, sizes: Sequence[int]) -> None:
        self._backend = backend
        self._model = model
        self._state = state
        self._graphs: dict[int, tuple[StaticStaging, Callable[[], Tensor]]] = {}
        gpu.forget_graphs()
        for rows in sorted(sizes, reverse=True):  # The smaller ones then fit into the largest one's memory.
            staging = StaticStaging(gpu, rows)
            padding = Step(backend, state, [], staging=staging)
            self._graphs[rows] = (staging, gpu.capture(partial(self._hidden, padding)))

    def run(self, pieces: Sequence[Piece]) -> tuple[Step, Tensor] | None:
        """The step and its logits, or None, with nothing done, if no graph fits it."""
        rows = min((rows for rows in self._graphs if rows >= len(pieces)), default=None)
        if rows is None or not all(piece.rows == 1 and piece.samples and not piece.scoring for piece in pieces):
            return None
        staging, replay = self._graphs[rows]
        staging.rewind()
        try:
            step = Step(self._backend, self._state, pieces, staging=staging)
        except DoesNotFit:
            return None
        return step, self._model.logits(replay()[: len(pieces)])

    def _hidden(self, step: Step) -> Tensor:
        step.start_over()  # The pass before the capture has computed RoPE's rotations, which the graph must do too.
        return self._model.hidden(step)
