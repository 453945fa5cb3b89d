"""The gated feed-forward network."""

from dataclasses import dataclass

from torch import Tensor

from prefixq_engine.backends.reference.linear import Activation, Linear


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
