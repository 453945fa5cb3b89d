"""What layers, the runner and sampling ask of a backend."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from prefixq_engine import machine
from prefixq_engine.backends import composed
from prefixq_engine.backends.operations import (
    Activation,
    AttentionStep,
    DeltaWeights,
    ExpertActivation,
    ExpertBiases,
    FeedForward,
    Function,
    GatedNorm,
    GateFunction,
    Gating,
    Linear,
    Lookup,
    Mixture,
    Norm,
    OutputLayer,
    PrepareDelta,
    RecurrentStep,
    RoutedMixture,
    Routing,
    SigmoidScores,
)
from prefixq_engine.backends.staging import Staging
from prefixq_engine.backends.step import LastTokens, Step
from prefixq_engine.cache.budget import MemoryNeeds
from prefixq_engine.numerics import Numerics
from prefixq_engine.sampling.logit_rules import RowMasks
from prefixq_engine.sampling.sampler import Sampler, choose
from prefixq_engine.scheduling.layout import Layout
from prefixq_engine.scheduling.piece import RecurrentStage
from prefixq_engine.settings import StepLimits
from prefixq_engine.state.kinds import KeyValues, Recurrent, StateKind
from prefixq_engine.state.memory import Memory
from prefixq_engine.state.pools import ModelState
from prefixq_engine.weights.matrix import Matrix


class Graphs(Protocol):
    """Recorded steps of some sizes, which run without the host's work for each layer."""

    sizes: Sequence[int]
    """A step is padded to the next of these rows."""

    def run(self, layout: Layout, last: LastTokens | None) -> Tensor | None:
        """Starts a step, and gives the `hidden` of its sampled rows. If none fits it, does nothing and gives None."""


class Shard(NamedTuple):
    """The run of a model's layers that one device holds."""

    backend: "Backend"
    layers: range
    needs: MemoryNeeds


class Model(Protocol):
    """What a backend needs of a model, to check it and to time it. `Decoder` documents these."""

    state_kinds: Mapping[int, StateKind]
    needs: MemoryNeeds
    narrows: bool
    shards: Sequence[Shard]

    def __call__(self, step: Step) -> Tensor: ...

    def hidden(self, step: Step) -> Tensor: ...

    def embed(self, step: Step) -> tuple[Tensor, Tensor]: ...

    def run_shard(self, shard: Shard, step: Step, inputs: Sequence[Tensor]) -> Sequence[Tensor]: ...

    def logits(self, x: Tensor) -> Tensor: ...


class Backend(ABC):
    """The defaults are those of a backend on the host."""

    name: str
    """For messages, as in "the model runs on NAME"."""
    numerics: Numerics
    device = torch.device("cpu")
    dtype = torch.float32
    """Of activations."""
    limits = StepLimits()
    """The size of its steps, unless the settings give another."""
    asynchronous = False
    """Whether the device works while the host goes on. The engine then launches a step before it finishes the last."""
    narrows_last_attention = False
    """Whether a model's last layer attends only for the sampled rows. That takes a second step's tables."""

    def __init__(self, memory: Memory, staging: Staging, weight_bytes: int) -> None:
        self.memory = memory
        self.staging = staging
        self.weight_bytes = weight_bytes
        """What the model's weights take here."""
        self.fallbacks: dict[str, str] = {}
        """The kernels that were replaced by slower ones, with the reasons."""

    def note_fallback(self, kernel: str, reason: str) -> None:
        self.fallbacks[kernel] = reason

    # Loading a model.

    def of_layer(self, layer: int) -> "Backend":
        """The backend of the device that holds this layer. That of the last layer is this one."""
        return self

    def keep_together(self, first_layer: int) -> None:  # noqa: B027
        """Puts the layers from this one on on one device. Call it before `of_layer`. Raises ModelError if it cannot."""

    def place(self, tensor: Tensor) -> Tensor:
        """Moves a small weight to the device, in the activations' type if it holds floats."""
        return tensor.to(self.device, self.dtype if tensor.is_floating_point() else None)

    @abstractmethod
    def linear(self, matrix: Matrix, bias: Tensor | None = None) -> Linear: ...

    def output_layer(self, matrix: Matrix, bias: Tensor | None = None) -> OutputLayer:
        return self.linear(matrix, bias)

    @abstractmethod
    def embedding(self, matrix: Matrix) -> Lookup: ...

    @abstractmethod
    def tied_embedding(self, matrix: Matrix) -> tuple[Lookup, OutputLayer]:
        """For a matrix that is also the output layer."""

    @abstractmethod
    def feed_forward(
        self, matrices: Sequence[Matrix], biases: Sequence[Tensor | None], activation: Activation
    ) -> FeedForward:
        """Takes those of gate, up and down."""

    @abstractmethod
    def experts(
        self,
        gates: Sequence[Matrix],
        ups: Sequence[Matrix],
        downs: Sequence[Matrix],
        activation: ExpertActivation,
        biases: ExpertBiases | None = None,
    ) -> Mixture:
        """Takes a matrix of each kind for each expert."""

    def ungated_feed_forward(self, up: Linear, down: Linear) -> FeedForward:
        """down(relu(up(x))²)."""
        return FeedForward(lambda x: composed.squared_relu_(up(x)), down)

    @abstractmethod
    def ungated_experts(self, ups: Sequence[Matrix], downs: Sequence[Matrix]) -> Mixture:
        """Each expert is an `ungated_feed_forward`."""

    @abstractmethod
    def rms_norm(self, weight: Tensor, epsilon: float) -> Norm:
        """`weight` is [size], or [heads, size]."""

    @abstractmethod
    def layer_norm(self, weight: Tensor, epsilon: float) -> Norm:
        """`weight` is [size]. There is no bias."""

    def gating(self, function: GateFunction, size: int) -> Gating:
        """For rows of `size` numbers in all."""
        return partial(composed.gate, self, function)

    def gated_rms_norm(self, weight: Tensor, epsilon: float, gates: Linear) -> GatedNorm:
        """`weight` is [size]. The gates are the SiLU of that product."""
        return partial(composed.gated_norm, self.rms_norm(weight, epsilon), gates)

    def routing(self, count: int, used: int, scales: Tensor | None) -> Routing:
        """A row takes its `used` best of `count` experts. A share is a softmax over those, times the expert's scale."""
        return partial(composed.route, self, used, None if scales is None else scales.to(self.device))

    def sigmoid_routing(self, used: int, scales: Tensor, rule: SigmoidScores) -> Routing:
        """As `routing`, but with ranks and shares by that rule."""
        return partial(composed.route_by_sigmoid, self, used, scales.to(self.device), rule.to(self.device))

    def routed(self, routing: Routing, mixture: Mixture) -> RoutedMixture:
        """Joins two of this backend's operations."""
        return partial(composed.route_and_mix, routing, mixture)

    def delta_preparation(self, weights: DeltaWeights) -> PrepareDelta:
        return composed.DeltaPreparation(self, weights)

    def announce_rope(self, heads: int, size: int, pairs: int) -> None:  # noqa: B027
        """Names a shape that `rotate_` will get, so that `verify` can check it."""

    def verify(self, model: Model) -> None:  # noqa: B027
        """Call when the model is loaded. Replaces those of its kernels that disagree with their twins."""

    def cache_room(self, model: Model, limits: StepLimits) -> tuple[int, int]:
        """The cache's bytes by default, and at most."""
        return (machine.memory_bytes() - self.weight_bytes) // 4, machine.memory_bytes()

    def capture_steps(self, model: Model, state: ModelState, limits: StepLimits) -> Graphs | None:
        """A faster way through the steps on this state, if the backend has one."""
        return None

    # Running a step.

    def upload(self, array: NDArray[Any]) -> Tensor:
        """Gives the array as a tensor on the device, without waiting for that."""
        return self.staging(array)

    def upload_buffer(self, shape: tuple[int, ...], dtype: type[np.generic]) -> NDArray[Any]:
        """An empty array that `upload` need not copy on the host. Fill and upload it before asking for the next."""
        return self.staging.empty(shape, dtype)

    def download(self, tensor: Tensor) -> Tensor:
        """Starts copying a tensor to the host. The copy may be read after waiting for a later `mark`."""
        return tensor

    def mark(self) -> Callable[[], None]:
        """Gives a way to wait for all that the device has been asked to do so far."""
        return self.memory.mark()

    @abstractmethod
    def attention_step(self, kind: KeyValues, slots: int, layout: Layout, staging: Staging) -> AttentionStep:
        """The pools have so many `slots`."""

    @abstractmethod
    def recurrent_step(self, kind: Recurrent, stages: list[RecurrentStage], staging: Staging) -> RecurrentStep:
        """The result must be that of running the stages in their order."""

    @abstractmethod
    def activate(self, x: Tensor, function: Function) -> Tensor:
        """Applies the function to each number of [rows, ...], into a new tensor. "exp" takes numbers up to 88."""

    @abstractmethod
    def cos_sin(self, angles: Tensor) -> Tensor:
        """Adds a last dimension, of cosine and sine."""

    @abstractmethod
    def rotate_(self, heads: Tensor, rotations: Tensor) -> None:
        """Rotates the first neighbouring pairs of [rows, heads, size] in place, by [rows, pairs, cosine and sine]."""

    def allowed_logits(self, layer: OutputLayer, x: Tensor, masks: RowMasks) -> Tensor:
        """`layer(x)`, bit for bit, except that the logits which a row's mask does not allow may be any numbers."""
        return layer(x)

    # These take [rows, size], and work on each row.

    @abstractmethod
    def sum_rows(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def softmax(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def log_softmax(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def top_k(self, x: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """Each row's k largest numbers and their indices, largest first."""

    def choose(self, logits: Tensor, samplers: Sequence[Sampler]) -> Tensor:
        """A token for each row, on the device, or -1 where the logits are not numbers."""
        return choose(self, logits, samplers)
