"""The CPU's default: quantised weights, 16-bit keys and values, and float32 between the kernels."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import torch
from torch import Tensor

from prefixq_engine.backends.backend import Attending, Backend, Lookup, Recurring
from prefixq_engine.backends.staging import Staging
from prefixq_engine.kernels.feed_forward import FeedForward
from prefixq_engine.kernels.linear import Activation, Linear
from prefixq_engine.kernels.native import rows
from prefixq_engine.kernels.native.library import Library
from prefixq_engine.kernels.native.products import NativeFeedForward, NativeLinear
from prefixq_engine.kernels.native.steps import NativeKeyValueStep, NativeRecurrentStep
from prefixq_engine.planning.sequence import Piece
from prefixq_engine.state.kinds import KeyValues, Recurrent
from prefixq_engine.state.view import Memory
from prefixq_engine.weights.matrix import Matrix


class NativeBackend(Backend):
    def __init__(self, library: Library, instructions: str) -> None:
        super().__init__()
        self._library = library
        self.name, self.memory = f"the CPU, with {instructions} kernels", Memory(torch.float16)

    def linear(self, matrix: Matrix, bias: Tensor | None = None) -> NativeLinear:
        return NativeLinear(self._library, matrix, bias)

    def embedding(self, matrix: Matrix) -> Lookup:
        return self.linear(matrix).rows

    def tied_embedding(self, matrix: Matrix) -> tuple[Lookup, Linear]:
        linear = self.linear(matrix)
        return linear.rows, linear

    def feed_forward(
        self, matrices: Sequence[Matrix], biases: Sequence[Tensor | None], activation: Activation
    ) -> FeedForward:
        gate, up, down = map(self.linear, matrices, biases)
        return NativeFeedForward(gate, up, down, activation)

    def rms_norm(self, weight: Tensor, epsilon: float) -> Callable[[Tensor], Tensor]:
        return partial(rows.rms_norm, self._library, weight.reshape(-1, weight.shape[-1]).contiguous(), epsilon)

    def rotate_(self, heads: Tensor, turns: Tensor) -> None:
        rows.rotate_(self._library, heads, turns)

    def attending(self, kind: KeyValues, slots: int, pieces: Sequence[Piece], staging: Staging) -> Attending:
        return NativeKeyValueStep(self._library, kind, slots, pieces)

    def recurring(
        self, kind: Recurrent, slots: int, pieces: Iterable[tuple[Piece, int]], staging: Staging
    ) -> Recurring:
        return NativeRecurrentStep(self._library, kind, slots, pieces)
