"""The gated feed-forward network."""

from dataclasses import dataclass

from torch import Tensor

from prefixq_engine.kernels.linear import Activation, Linear
from prefixq_engine.weights.loader import Weights


@dataclass(frozen=True)
class FeedForward:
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


def read_feed_forward(weights: Weights, layer: int, activation: Activation = "silu", suffix: str = "") -> FeedForward:
    name = f"blk.{layer}.ffn_{{}}{suffix}".format
    gate = weights.linear(name("gate"), -1, weights.width)
    inner = weights.file.tensors[f"{name('gate')}.weight"].shape[0]
    up, down = weights.linear(name("up"), inner, weights.width), weights.linear(name("down"), weights.width, inner)
    return FeedForward(gate, up, down, activation)
