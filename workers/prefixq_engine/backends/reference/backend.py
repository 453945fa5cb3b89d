"""The float32 backend, in plain torch. The others replace its operations, and are checked against them."""

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from prefixq_engine import machine
from prefixq_engine.backends.operations import FeedForward
from prefixq_engine.backends.reference.experts import GroupedByExpert, Mixture
from prefixq_engine.backends.reference.linear import Activation, Linear, fastest_linear
from prefixq_engine.backends.reference.rows import FUNCTIONS, Function, RMSNorm, rotate_
from prefixq_engine.backends.staging import Staging
from prefixq_engine.numerics import FLOAT32
from prefixq_engine.sampling.sampler import Sampler, choose
from prefixq_engine.scheduling.sequence import Piece
from prefixq_engine.settings import StepLimits
from prefixq_engine.state.key_values import KeyValuePool, KeyValueStep
from prefixq_engine.state.kinds import KeyValues, Recurrent
from prefixq_engine.state.memory import Memory
from prefixq_engine.state.recurrent import RecurrentPool, RecurrentStep
from prefixq_engine.weights.matrix import Matrix

if TYPE_CHECKING:
    from prefixq_engine.backends.step import ModelState, Step
    from prefixq_engine.models.decoder import Decoder

Lookup = Callable[[Tensor], Tensor]
Runner = Callable[[Sequence[Piece]], "tuple[Step, Tensor] | None"]


class Attending(Protocol):
    def write(self, pool: KeyValuePool, keys: Tensor, values: Tensor) -> None: ...

    def attend(self, pool: KeyValuePool, queries: Tensor, scale: float) -> Tensor: ...


class Recurring(Protocol):
    def convolve(self, pool: RecurrentPool, x: Tensor, taps: Tensor) -> Tensor: ...

    def delta_rule(
        self, pool: RecurrentPool, queries: Tensor, keys: Tensor, values: Tensor, decay: Tensor, strength: Tensor
    ) -> Tensor: ...


class Backend:
    name = "the CPU, in float32"
    device = torch.device("cpu")
    dtype = torch.float32
    """Of activations."""
    numerics = FLOAT32
    weight_bytes = 0
    limits = StepLimits()

    def __init__(self) -> None:
        self.memory = Memory()
        self.staging = Staging()
        self.fallbacks: dict[str, str] = {}
        """The kernels that were replaced by slower ones, with the reasons."""

    def verify(self, model: "Decoder") -> None:
        """Compare the kernels that the model uses with their twins, before any job depends on them."""

    def cache_room(self, model: "Decoder", limits: StepLimits) -> tuple[int, int]:
        """The cache's bytes by default, and at most."""
        return (machine.memory_bytes() - self.weight_bytes) // 4, machine.memory_bytes()

    def runner(self, model: "Decoder", state: "ModelState", limits: StepLimits) -> Runner | None:
        """A faster way through some steps, if there is one. It gives the step and its logits, or declines."""
        return None

    def linear(self, matrix: Matrix, bias: Tensor | None = None) -> Linear:
        return fastest_linear(torch.from_numpy(matrix.dequantize()), bias)

    def embedding(self, matrix: Matrix) -> Lookup:
        table = torch.from_numpy(matrix.dequantize())
        return lambda tokens: table.index_select(0, tokens)

    def tied_embedding(self, matrix: Matrix) -> tuple[Lookup, Linear]:
        """For a matrix that is also the output layer."""
        return self.embedding(matrix), self.linear(matrix)

    def feed_forward(
        self, matrices: Sequence[Matrix], biases: Sequence[Tensor | None], activation: Activation
    ) -> FeedForward:
        """Takes those of gate, up and down."""
        gate, up, down = map(self.linear, matrices, biases)
        return FeedForward(gate, up, down, activation)

    def experts(
        self, gates: Sequence[Matrix], ups: Sequence[Matrix], downs: Sequence[Matrix], activation: Activation
    ) -> Mixture:
        each = zip(gates, ups, downs, strict=True)
        return GroupedByExpert([self.feed_forward(matrices, [None] * 3, activation) for matrices in each])

    def rms_norm(self, weight: Tensor, epsilon: float) -> Callable[[Tensor], Tensor]:
        """`weight` is [size], or [heads, size]."""
        return RMSNorm(weight, epsilon)

    def layer_norm(self, weight: Tensor, epsilon: float) -> Callable[[Tensor], Tensor]:
        """Without a bias."""
        placed = self.place(weight)
        return lambda x: F.layer_norm(x, placed.shape, placed, None, epsilon)

    def activate(self, x: Tensor, function: Function) -> Tensor:
        """Applies the function to each number of [rows, ...]. "exp" takes numbers up to 88."""
        return FUNCTIONS[function](x)

    def sum_rows(self, x: Tensor) -> Tensor:
        return x.sum(1)

    def softmax(self, x: Tensor) -> Tensor:
        return x.softmax(1)

    def log_softmax(self, x: Tensor) -> Tensor:
        return x.log_softmax(1)

    def top_k(self, x: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """Each row's k largest numbers and their indices, largest first."""
        values, indices = x.topk(k)
        return values, indices

    def cos_sin(self, angles: Tensor) -> Tensor:
        """Adds a last dimension, of cosine and sine."""
        return torch.stack([angles.cos(), angles.sin()], -1)

    def rotation(self, heads: int, size: int, pairs: int) -> None:
        """Announces a shape that `rotate_` will get."""

    def rotate_(self, heads: Tensor, rotations: Tensor) -> None:
        rotate_(heads, rotations)

    def attention_step(self, kind: KeyValues, slots: int, pieces: Sequence[Piece], staging: Staging) -> Attending:
        return KeyValueStep(kind, slots, pieces)

    def recurrent_step(
        self, kind: Recurrent, slots: int, pieces: Iterable[tuple[Piece, int]], staging: Staging
    ) -> Recurring:
        return RecurrentStep(kind, slots, pieces)

    def choose(self, logits: Tensor, samplers: Sequence[Sampler]) -> list[int | None]:
        return choose(self, logits, samplers)

    def place(self, tensor: Tensor) -> Tensor:
        """A small weight, as activations need it."""
        return tensor.to(self.device, self.dtype if tensor.is_floating_point() else None)
