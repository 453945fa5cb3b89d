"""The gated feed-forward network."""

from torch import Tensor

from prefixq_engine.weights.loader import Weights


class FeedForward:
    def __init__(self, weights: Weights, layer: int) -> None:
        width, inner = weights.file.require("embedding_length"), weights.file.require("feed_forward_length")
        self._gate = weights.linear(f"blk.{layer}.ffn_gate", inner, width)
        self._up = weights.linear(f"blk.{layer}.ffn_up", inner, width)
        self._down = weights.linear(f"blk.{layer}.ffn_down", width, inner)

    def plus(self, x: Tensor, residual: Tensor) -> Tensor:
        return self._down.plus(self._up.times(x, self._gate.activated(x, "silu")), residual)
