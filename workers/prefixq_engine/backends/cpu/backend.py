"""Quantised weights, 16-bit keys and values, and float32 between the kernels.

Every operation that torch might round differently from one call to the next is a kernel here. What layers leave to
torch is copying, and single additions, multiplications and divisions, whose results IEEE 754 fixes.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from prefixq_engine.backends.cpu.attention import CpuAttention
from prefixq_engine.backends.cpu.experts import CpuExperts, CpuRouting
from prefixq_engine.backends.cpu.graphs import CpuGraphs
from prefixq_engine.backends.cpu.library import Library, dense_rows, pointer
from prefixq_engine.backends.cpu.linear import CpuLinear
from prefixq_engine.backends.cpu.recurrence import CpuRecurrence
from prefixq_engine.backends.interface import Backend, Graphs, Model
from prefixq_engine.backends.operations import (
    Activation,
    AttentionStep,
    ExpertActivation,
    ExpertBiases,
    FeedForward,
    Function,
    Lookup,
    Mixture,
    Norm,
    OutputLayer,
    RecurrentStep,
    RoutedMixture,
    Routing,
    SigmoidScores,
)
from prefixq_engine.backends.staging import Staging
from prefixq_engine.numerics import CPU_KERNELS_VERSION, Numerics
from prefixq_engine.sampling.logit_rules import RowMasks
from prefixq_engine.scheduling.layout import Layout
from prefixq_engine.scheduling.piece import RecurrentStage
from prefixq_engine.settings import StepLimits
from prefixq_engine.state.kinds import KeyValues, Recurrent
from prefixq_engine.state.memory import Memory
from prefixq_engine.state.pools import ModelState
from prefixq_engine.weights.matrix import Matrix


class CpuBackend(Backend):
    narrows_last_attention = True

    def __init__(self, library: Library, instructions: str, weight_bytes: int = 0, codebooks: bool = False) -> None:
        """`instructions` and `codebooks` name the library's arithmetic in `numerics`."""
        super().__init__(Memory(torch.float16), Staging(), weight_bytes)
        self._library = library
        self.name = f"the CPU, with {instructions} kernels"
        self.numerics = Numerics(CPU_KERNELS_VERSION, "float16", instructions, codebooks)

    def linear(self, matrix: Matrix, bias: Tensor | None = None) -> CpuLinear:
        return CpuLinear(self._library, matrix, bias)

    def embedding(self, matrix: Matrix) -> Lookup:
        return self.linear(matrix).rows

    def tied_embedding(self, matrix: Matrix) -> tuple[Lookup, OutputLayer]:
        linear = self.linear(matrix)
        return linear.rows, linear

    def feed_forward(
        self, matrices: Sequence[Matrix], biases: Sequence[Tensor | None], activation: Activation
    ) -> FeedForward:
        gate, up, down = map(self.linear, matrices, biases)
        return FeedForward(partial(gate.gating, activation=activation, up=up), down)

    def experts(
        self,
        gates: Sequence[Matrix],
        ups: Sequence[Matrix],
        downs: Sequence[Matrix],
        activation: ExpertActivation,
        biases: ExpertBiases | None = None,
    ) -> CpuExperts:
        return CpuExperts(self._library, gates, ups, downs, activation, biases)

    def ungated_experts(self, ups: Sequence[Matrix], downs: Sequence[Matrix]) -> CpuExperts:
        return CpuExperts(self._library, (), ups, downs, "squared_relu")

    def routing(self, count: int, used: int, scales: Tensor | None) -> CpuRouting:
        return CpuRouting(self._library, count, used, scales)

    def sigmoid_routing(self, used: int, scales: Tensor, rule: SigmoidScores) -> CpuRouting:
        return CpuRouting(self._library, len(scales), used, scales, rule)

    def routed(self, routing: Routing, mixture: Mixture) -> RoutedMixture:
        assert isinstance(routing, CpuRouting)
        assert isinstance(mixture, CpuExperts)
        return partial(mixture.routed, routing)

    def rms_norm(self, weight: Tensor, epsilon: float) -> Norm:
        return partial(self._norm, weight.reshape(-1, weight.shape[-1]).contiguous(), epsilon, False)

    def layer_norm(self, weight: Tensor, epsilon: float) -> Norm:
        return partial(self._norm, weight.reshape(1, -1).contiguous(), epsilon, True)

    def capture_steps(self, model: Model, state: ModelState, limits: StepLimits) -> Graphs | None:
        """A model that narrows makes a second step's tables between its layers, which a replay would not."""
        return None if model.narrows else CpuGraphs(self._library, model, state)

    def activate(self, x: Tensor, function: Function) -> Tensor:
        x = dense_rows(x)
        out = torch.empty(x.shape)
        size = x.shape[1:].numel()
        number = self._library.function(function)
        self._library.kernels.activate(
            pointer(x), len(x), x.stride(0), size, number, pointer(out), self._library.threads
        )
        return out

    def cos_sin(self, angles: Tensor) -> Tensor:
        angles = angles.contiguous()
        out = torch.empty(*angles.shape, 2)
        self._library.kernels.cos_sin(pointer(angles), angles.numel(), pointer(out), self._library.threads)
        return out

    def rotate_(self, heads: Tensor, rotations: Tensor) -> None:
        rows, count, size = heads.shape
        pairs = rotations.shape[1]
        assert dense_rows(heads) is heads
        assert rotations.is_contiguous()
        assert 2 * pairs <= size
        self._library.kernels.rotate(
            pointer(heads), rows, heads.stride(0), count, size, pointer(rotations), pairs, self._library.threads
        )

    def allowed_logits(self, layer: OutputLayer, x: Tensor, masks: RowMasks) -> Tensor:
        assert isinstance(layer, CpuLinear)
        return layer.masked(x, masks)

    def sum_rows(self, x: Tensor) -> Tensor:
        x = x.contiguous()
        out = torch.empty(len(x))
        self._library.kernels.sum_rows(pointer(x), *x.shape, pointer(out))
        return out

    def softmax(self, x: Tensor) -> Tensor:
        return self.activate(self.log_softmax(x), "exp")

    def log_softmax(self, x: Tensor) -> Tensor:
        x = x.contiguous()
        out = torch.empty(x.shape)
        self._library.kernels.log_softmax(pointer(x), *x.shape, pointer(out), self._library.threads)
        return out

    def top_k(self, x: Tensor, k: int) -> tuple[Tensor, Tensor]:
        x = x.contiguous()
        assert k <= x.shape[1]
        values = torch.empty(len(x), k)
        indices = torch.empty(len(x), k, dtype=torch.int64)
        self._library.kernels.top_k(pointer(x), *x.shape, k, pointer(values), pointer(indices), self._library.threads)
        return values, indices

    def attention_step(self, kind: KeyValues, slots: int, layout: Layout, staging: Staging) -> AttentionStep:
        return CpuAttention(self._library, kind, slots, layout)

    def recurrent_step(self, kind: Recurrent, stages: list[RecurrentStage], staging: Staging) -> RecurrentStep:
        return CpuRecurrence(self._library, stages)

    def _norm(self, weight: Tensor, epsilon: float, centred: bool, x: Tensor) -> Tensor:
        """`weight` is [1, size] or [heads, size]."""
        x = dense_rows(x)
        lines, size = weight.shape
        heads = x.shape[1] if x.dim() == 3 else 1
        assert x.shape[-1] == size
        out = torch.empty(x.shape)
        self._library.kernels.norm(
            *(pointer(x), x.shape[0], x.stride(0), heads, size),
            *(pointer(weight), lines, epsilon, centred),
            *(pointer(out), self._library.threads),
        )
        return out
