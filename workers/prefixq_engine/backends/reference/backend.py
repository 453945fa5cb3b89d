"""The backend of `--dtype float32` on the CPU."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from prefixq_engine.backends.interface import Backend
from prefixq_engine.backends.operations import (
    Activation,
    AttentionStep,
    ExpertActivation,
    ExpertBiases,
    FeedForward,
    Function,
    Linear,
    Lookup,
    Mixture,
    Norm,
    OutputLayer,
    RecurrentStep,
)
from prefixq_engine.backends.reference.attention import SharedPrefixAttention, TorchAttentionStep
from prefixq_engine.backends.reference.experts import GroupedByExpert, expert_networks
from prefixq_engine.backends.reference.linear import fastest_linear
from prefixq_engine.backends.reference.recurrence import TorchRecurrentStep
from prefixq_engine.backends.reference.rows import FUNCTIONS, RMSNorm, rotate_
from prefixq_engine.backends.staging import Staging
from prefixq_engine.numerics import FLOAT32
from prefixq_engine.scheduling.layout import Layout
from prefixq_engine.scheduling.piece import RecurrentStage
from prefixq_engine.state.kinds import KeyValues, Recurrent
from prefixq_engine.state.memory import Memory
from prefixq_engine.weights.matrix import Matrix


class ReferenceBackend(Backend):
    name = "the CPU, in float32"
    numerics = FLOAT32

    def __init__(self, memory: Memory | None = None, staging: Staging | None = None, weight_bytes: int = 0) -> None:
        super().__init__(memory or Memory(), staging or Staging(), weight_bytes)

    def linear(self, matrix: Matrix, bias: Tensor | None = None) -> Linear:
        return fastest_linear(torch.from_numpy(matrix.dequantize()), bias)

    def embedding(self, matrix: Matrix) -> Lookup:
        table = torch.from_numpy(matrix.dequantize())
        return lambda tokens: table.index_select(0, tokens)

    def tied_embedding(self, matrix: Matrix) -> tuple[Lookup, OutputLayer]:
        return self.embedding(matrix), self.linear(matrix)

    def feed_forward(
        self, matrices: Sequence[Matrix], biases: Sequence[Tensor | None], activation: Activation
    ) -> FeedForward:
        gate, up, down = map(self.linear, matrices, biases)
        return FeedForward(lambda x: up.times(x, gate.activated(x, activation)), down)

    def experts(
        self,
        gates: Sequence[Matrix],
        ups: Sequence[Matrix],
        downs: Sequence[Matrix],
        activation: ExpertActivation,
        biases: ExpertBiases | None = None,
    ) -> Mixture:
        return GroupedByExpert(expert_networks(self, zip(gates, ups, downs, strict=True), activation, biases))

    def ungated_experts(self, ups: Sequence[Matrix], downs: Sequence[Matrix]) -> Mixture:
        each = zip(ups, downs, strict=True)
        networks = [self.ungated_feed_forward(self.linear(up), self.linear(down)) for up, down in each]
        return GroupedByExpert(networks)

    def rms_norm(self, weight: Tensor, epsilon: float) -> Norm:
        return RMSNorm(weight, epsilon)

    def layer_norm(self, weight: Tensor, epsilon: float) -> Norm:
        placed = self.place(weight)
        return lambda x: F.layer_norm(x, placed.shape, placed, None, epsilon)

    def attention_step(self, kind: KeyValues, slots: int, layout: Layout, staging: Staging) -> AttentionStep:
        attention = SharedPrefixAttention(layout.pieces, kind.heads, kind.kv_heads, slots + 1, kind.window)
        return TorchAttentionStep(kind, slots, layout, attention)

    def recurrent_step(self, kind: Recurrent, stages: list[RecurrentStage], staging: Staging) -> RecurrentStep:
        return TorchRecurrentStep(kind, stages, self.device)

    def activate(self, x: Tensor, function: Function) -> Tensor:
        return FUNCTIONS[function](x)

    def cos_sin(self, angles: Tensor) -> Tensor:
        return torch.stack([angles.cos(), angles.sin()], -1)

    def rotate_(self, heads: Tensor, rotations: Tensor) -> None:
        rotate_(heads, rotations)

    def sum_rows(self, x: Tensor) -> Tensor:
        return x.sum(1)

    def softmax(self, x: Tensor) -> Tensor:
        return x.softmax(1)

    def log_softmax(self, x: Tensor) -> Tensor:
        return x.log_softmax(1)

    def top_k(self, x: Tensor, k: int) -> tuple[Tensor, Tensor]:
        values, indices = x.topk(k)
        return values, indices
