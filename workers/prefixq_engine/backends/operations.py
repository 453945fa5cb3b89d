"""The operations that a backend makes for layers. Activations have a row for each token of a step."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Protocol

from torch import Tensor

from prefixq_engine.state.pools import KeyValuePool, RecurrentPool

Activation = Literal["silu", "gelu"]
"""GELU is the approximation by tanh."""
Function = Literal["silu", "gelu", "sigmoid", "softplus", "tanh", "exp"]

Norm = Callable[[Tensor], Tensor]
"""Normalises the last dimension of [rows, size] or [rows, heads, size], into a new tensor."""
Lookup = Callable[[Tensor], Tensor]
"""Takes tokens, and gives their embeddings as a new tensor."""
Mixture = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Takes rows, and for each its experts and their shares, both [rows, used]. Gives the weighted sum of their results."""


class Linear(Protocol):
    """A matrix product with its bias, from [rows, inputs] to [rows, outputs]. The named methods fuse one more step."""

    def __call__(self, x: Tensor) -> Tensor: ...

    def activated(self, x: Tensor, activation: Activation) -> Tensor: ...

    def times(self, x: Tensor, other: Tensor) -> Tensor: ...

    def plus(self, x: Tensor, other: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class FeedForward:
    """down(activation(gate(x)) * up(x))"""

    gate: Linear
    up: Linear
    down: Linear
    activation: Activation

    def __call__(self, x: Tensor) -> Tensor:
        return self.down(self._inner(x))

    def plus(self, x: Tensor, residual: Tensor) -> Tensor:
        return self.down.plus(self._inner(x), residual)

    def _inner(self, x: Tensor) -> Tensor:
        return self.up.times(x, self.gate.activated(x, self.activation))


class AttentionStep(Protocol):
    """Where one step writes and reads keys and values. It serves all layers of one kind."""

    def write(self, pool: KeyValuePool, keys: Tensor, values: Tensor) -> None:
        """Stores the rows' keys and values, both [rows, kv heads, size]."""

    def attend(self, pool: KeyValuePool, queries: Tensor, scale: float) -> Tensor:
        """Each of [rows, heads, size] attends to its sequence's keys, up to its own. The result has that shape."""


class RecurrentStep(Protocol):
    """How one step moves recurrent state from slot to slot. It serves all layers of one kind."""

    def convolve(self, pool: RecurrentPool, x: Tensor, taps: Tensor) -> Tensor:
        """A causal convolution of each channel of x, [rows, channels], with its own `taps`, [taps, channels]."""

    def delta_rule(
        self, pool: RecurrentPool, queries: Tensor, keys: Tensor, values: Tensor, decay: Tensor, strength: Tensor
    ) -> Tensor:
        """The gated delta rule, as `reference/delta_rule.py` defines it."""
