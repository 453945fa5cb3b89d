"""Networks without gates, whose activation is the square of ReLU: dense, or a mixture of experts."""

from torch import Tensor

from prefixq_engine.backends.operations import FeedForward, Routing
from prefixq_engine.layers.weights import Weights
from prefixq_engine.weights.matrix import Matrix


def read_ungated(weights: Weights, layer: int, suffix: str = "") -> FeedForward:
    """`suffix` ends the tensors' names, as `_shexp` does for a shared expert."""
    up, down = (f"blk.{layer}.ffn_{part}{suffix}" for part in ("up", "down"))
    width = weights.width
    inner = weights.matrix(f"{up}.weight", -1, width).outputs
    return weights.backend.ungated_feed_forward(weights.linear(up, inner, width), weights.linear(down, width, inner))


class UngatedExperts:
    """Routed experts beside a shared one. The routed ones may work on latent rows, which are narrower."""

    def __init__(self, weights: Weights, layer: int, route: Routing) -> None:
        block = f"blk.{layer}"
        count = weights.file.require("expert_count")
        latent = weights.file.get("moe_latent_size")
        size = latent or weights.width
        self._router = weights.linear(f"{block}.ffn_gate_inp", count, weights.width)
        downs = weights.matrix(f"{block}.ffn_down_exps.weight", count, size, -1)
        ups = weights.matrix(f"{block}.ffn_up_exps.weight", count, downs.inputs, size)
        mixture = weights.backend.ungated_experts(_unstack(ups, count), _unstack(downs, count))
        self._mixture = weights.backend.routed(route, mixture)
        self._shared = read_ungated(weights, layer, "_shexp")
        self._latent = None
        if latent:
            narrow = weights.linear(f"{block}.ffn_latent_down", latent, weights.width)
            widen = weights.linear(f"{block}.ffn_latent_up", weights.width, latent)
            self._latent = (narrow, widen)

    def plus(self, x: Tensor, residual: Tensor) -> Tensor:
        scores = self._router(x)  # [rows, experts]
        residual = self._shared.plus(x, residual)
        if self._latent is None:
            return self._mixture(x, scores, residual=residual)
        narrow, widen = self._latent
        return widen.plus(self._mixture(narrow(x), scores), residual)


def _unstack(stacked: Matrix, count: int) -> list[Matrix]:
    outputs = stacked.outputs // count
    return [stacked[expert * outputs : (expert + 1) * outputs] for expert in range(count)]
