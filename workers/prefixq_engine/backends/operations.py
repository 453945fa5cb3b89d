"""The operations that a backend makes for layers. Activations have a row for each token of a step."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from prefixq_engine.state.pools import KeyValuePool, RecurrentPool

Activation = Literal["silu", "gelu"]
"""GELU is the approximation by tanh."""
ExpertActivation = Activation | Literal["clamped_swiglu"]
"""The last changes both gate and up, as `composed.clamped_swiglu` defines."""
CLAMP_LIMIT = 7.0
CLAMPED_SLOPE = 1.702
GateFunction = Literal["silu", "gelu", "sigmoid"]
Function = Literal["silu", "gelu", "sigmoid", "softplus", "tanh", "exp"]

Norm = Callable[[Tensor], Tensor]
"""Normalises the last dimension of [rows, size] or [rows, heads, size], into a new tensor."""
Lookup = Callable[[Tensor], Tensor]
"""Takes tokens, and gives their embeddings as a new tensor."""
OutputLayer = Callable[[Tensor], Tensor]
"""Takes normed rows, and gives their logits in float32, from sums that were never rounded to less."""
Gating = Callable[[Tensor, Tensor], Tensor]
"""Takes rows and as many gates. Gives each number times a function of its gate, as a new tensor."""
GatedNorm = Callable[[Tensor, Tensor], Tensor]
"""Takes [rows, heads, size] and the layer's input. Gives the normed heads times their gates, [rows, heads * size]."""
Routing = Callable[[Tensor], tuple[Tensor, Tensor]]
"""Takes each row's scores for all experts. Gives its experts and their shares in float32, both [rows, used]."""


@dataclass(frozen=True)
class SigmoidScores:
    """A routing in which an expert's share is the sigmoid of its score."""

    biases: Tensor
    """Each is added to its expert's sigmoid for the ranking, but not for the share."""
    epsilon: float | None
    """A row's shares are divided by their sum plus this. With None, they stay as they are."""

    def to(self, device: torch.device) -> "SigmoidScores":
        return replace(self, biases=self.biases.to(device))


class Linear(Protocol):
    """A matrix product with its bias, from [rows, inputs] to [rows, outputs]. The named methods fuse one more step."""

    def __call__(self, x: Tensor) -> Tensor: ...

    def activated(self, x: Tensor, activation: Activation) -> Tensor: ...

    def times(self, x: Tensor, other: Tensor) -> Tensor: ...

    def plus(self, x: Tensor, other: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class FeedForward:
    """down(inner(x)), where inner(x) is activation(gate(x)) * up(x), or without a gate a function of up(x)."""

    inner: Callable[[Tensor], Tensor]
    down: Linear

    def __call__(self, x: Tensor) -> Tensor:
        return self.down(self.inner(x))

    def plus(self, x: Tensor, residual: Tensor) -> Tensor:
        return self.down.plus(self.inner(x), residual)


class ExpertBiases(NamedTuple):
    """Each is [experts, outputs]."""

    gates: Tensor
    ups: Tensor
    downs: Tensor


class SharedExpert(NamedTuple):
    """The result of an expert that every row takes. Its share is the sigmoid of `gate`, [rows, 1]."""

    result: Tensor
    gate: Tensor


class Mixture(Protocol):
    def __call__(
        self,
        x: Tensor,
        experts: Tensor,
        shares: Tensor,
        shared: SharedExpert | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        """Takes rows and their `Routing`. Gives the weighted sum of their experts' results, plus the residual."""


class RoutedMixture(Protocol):
    def __call__(
        self, x: Tensor, scores: Tensor, shared: SharedExpert | None = None, residual: Tensor | None = None
    ) -> Tensor:
        """A `Mixture` together with its `Routing`. It takes the rows' scores for all experts."""


@dataclass(frozen=True)
class DeltaWeights:
    """What a DeltaNet has between its convolution and its delta rule. Each tensor has a number for each value head."""

    key_heads: int
    key_size: int
    value_size: int
    epsilon: float
    """Is added to a query's or a key's squared length, before it is scaled to length one."""
    key_head_of: Tensor
    decay_bias: Tensor
    decay_scale: Tensor

    @property
    def heads(self) -> int:
        return len(self.key_head_of)

    def to(self, device: torch.device) -> "DeltaWeights":
        return replace(
            self,
            key_head_of=self.key_head_of.to(device),
            decay_bias=self.decay_bias.to(device),
            decay_scale=self.decay_scale.to(device),
        )


class DeltaInputs(NamedTuple):
    """The first three are [rows, heads, size], and the others [rows, heads] in float32. A scan takes the same."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    decay: Tensor
    strength: Tensor

    def rows(self, which: slice | Tensor) -> "DeltaInputs":
        return DeltaInputs(*(each[which] for each in self))


PrepareDelta = Callable[[Tensor, Tensor], DeltaInputs]
"""Takes the convolved channels, [rows, queries | keys | values], and the raw rates, [rows, strengths | decays]."""


class AttentionStep(Protocol):
    """Where one step writes and reads keys and values. It serves all layers of one kind."""

    def write(self, pool: KeyValuePool, keys: Tensor, values: Tensor) -> None:
        """Stores the rows' keys and values, both [rows, kv heads, size]."""

    def attend(self, pool: KeyValuePool, queries: Tensor, scale: float, sinks: Tensor | None = None) -> Tensor:
        """Each of [rows, heads, size] attends to its sequence's keys, up to its own. The result has that shape.

        `sinks` is [heads], in float32. Each is the score of one more key, whose value is zero. It is not scaled.
        """


class RecurrentStep(Protocol):
    """How one step moves recurrent state from slot to slot. It serves all layers of one kind."""

    def convolve(self, pool: RecurrentPool, x: Tensor, taps: Tensor) -> Tensor:
        """A causal convolution of each channel of x, [rows, channels], with its own `taps`, [taps, channels]."""

    def delta_rule(
        self, pool: RecurrentPool, queries: Tensor, keys: Tensor, values: Tensor, decay: Tensor, strength: Tensor
    ) -> Tensor:
        """The gated delta rule, as `reference/delta_rule.py` defines it."""

    def selective_scan(
        self, pool: RecurrentPool, queries: Tensor, keys: Tensor, values: Tensor, decay: Tensor, strength: Tensor
    ) -> Tensor:
        """Mamba-2's recurrence, as `reference/selective_scan.py` defines it."""
