"""Decoding steps as CUDA graphs: launching a step's kernels one by one takes longer than running them."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from prefixq_engine.backends.cuda.gpu import Gpu
from prefixq_engine.backends.staging import DoesNotFit, StaticStaging
from prefixq_engine.backends.step import ModelState, Step
from prefixq_engine.models.decoder import Decoder
from prefixq_engine.scheduling.sequence import Piece

SIZES = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256)
"""A step is padded to the next of these."""


class DecodeGraphs:
    """They hold the addresses of one state. Each is captured on a step that is all padding, and so writes nothing."""

    @torch.inference_mode()
    def __init__(self, gpu: Gpu, model: Decoder, state: ModelState, sizes: Sequence[int]) -> None:
        self._model, self._state = model, state
        self._graphs: dict[int, tuple[StaticStaging, Callable[[], Tensor]]] = {}
        gpu.forget_graphs()
        for rows in sorted(sizes, reverse=True):  # The smaller ones then fit into the largest one's memory.
            staging = StaticStaging(gpu, rows)
            self._graphs[rows] = (staging, gpu.capture(partial(self._hidden, Step(state, [], staging=staging))))

    def run(self, pieces: Sequence[Piece]) -> tuple[Step, Tensor] | None:
        """The step and its logits, or None, with nothing done, if no graph fits it."""
        rows = min((rows for rows in self._graphs if rows >= len(pieces)), default=None)
        if rows is None or not all(piece.rows == 1 and piece.samples and not piece.scores for piece in pieces):
            return None
        staging, replay = self._graphs[rows]
        staging.rewind()
        try:
            step = Step(self._state, pieces, staging=staging)
        except DoesNotFit:
            return None
        return step, self._model.logits(replay()[: len(pieces)])

    def _hidden(self, step: Step) -> Tensor:
        step.positions = step.positions[:]  # RoPE keeps its angles for as long as it is given the same object.
        return self._model.hidden(step)
