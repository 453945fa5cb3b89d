"""A mixture of experts."""

from torch import Tensor

from prefixq_engine.backends.operations import (
    Activation,
    ExpertActivation,
    ExpertBiases,
    FeedForward,
    Linear,
    Routing,
    SharedExpert,
)
from prefixq_engine.layers.feed_forward import read_feed_forward
from prefixq_engine.layers.weights import Weights
from prefixq_engine.weights.matrix import Matrix


class Experts:
    """Each row takes the experts that the router ranks highest, weighted by a softmax over those alone."""

    def __init__(
        self,
        weights: Weights,
        layer: int,
        activation: ExpertActivation = "silu",
        *,
        biased: bool = False,
        shared: bool = True,
        route: Routing | None = None,
    ) -> None:
        """Reads the layer's weights.

        `biased`: each of an expert's matrices has a bias.
        `shared`: without it, a shared expert is left to the caller.
        `route`: replaces the softmax.
        """
        block = f"blk.{layer}"
        count = weights.file.require("expert_count")
        used = weights.file.require("expert_used_count")
        self._router = weights.linear(f"{block}.ffn_gate_inp", count, weights.width)
        if route is None:
            route = weights.backend.routing(count, used, weights.optional(f"{block}.ffn_down_exps.scale", count))
        gates, ups, downs = _read_matrices(weights, block, count)
        biases = _read_biases(weights, block, count, downs[0].inputs) if biased else None
        mixture = weights.backend.experts(gates, ups, downs, activation, biases)
        self._mixture = weights.backend.routed(route, mixture)
        self._shared = None
        if shared and activation != "clamped_swiglu":
            self._shared = _read_shared_expert(weights, layer, activation)

    def __call__(self, x: Tensor, routed_by: Tensor, residual: Tensor | None = None) -> Tensor:
        """The experts get `x`, and the router gets `routed_by`. These, and the result, are [rows, width]."""
        scores = self._router(routed_by)  # [rows, experts]
        shared = None
        if self._shared:
            expert, gate = self._shared
            shared = SharedExpert(expert(x), gate(x))
        return self._mixture(x, scores, shared, residual)

    def plus(self, x: Tensor, residual: Tensor) -> Tensor:
        return self(x, routed_by=x, residual=residual)


def read_dense_or_experts(weights: Weights, layer: int) -> FeedForward | Experts:
    has_router = f"blk.{layer}.ffn_gate_inp.weight" in weights
    return Experts(weights, layer) if has_router else read_feed_forward(weights, layer)


def _read_matrices(weights: Weights, block: str, count: int) -> tuple[list[Matrix], list[Matrix], list[Matrix]]:
    """Each expert's gate, up and down matrix. The file may hold gate and up as one."""

    def unstack(name: str, outputs: int, inputs: int) -> list[Matrix]:
        stacked = weights.matrix(f"{block}.ffn_{name}_exps.weight", count, outputs, inputs)
        return [stacked[expert * outputs : (expert + 1) * outputs] for expert in range(count)]

    downs = unstack("down", weights.width, -1)
    inner = downs[0].inputs
    if f"{block}.ffn_gate_up_exps.weight" in weights:
        fused = unstack("gate_up", 2 * inner, weights.width)
        gates = [both[:inner] for both in fused]
        ups = [both[inner:] for both in fused]
    else:
        gates = unstack("gate", inner, weights.width)
        ups = unstack("up", inner, weights.width)
    return gates, ups, downs


def _read_biases(weights: Weights, block: str, count: int, inner: int) -> ExpertBiases:
    return ExpertBiases(
        gates=weights.tensor(f"{block}.ffn_gate_exps.bias", count, inner),
        ups=weights.tensor(f"{block}.ffn_up_exps.bias", count, inner),
        downs=weights.tensor(f"{block}.ffn_down_exps.bias", count, weights.width),
    )


def _read_shared_expert(weights: Weights, layer: int, activation: Activation) -> tuple[FeedForward, Linear] | None:
    """The expert that every row takes, and the gate that weights its result. None if the layer has none."""
    if f"blk.{layer}.ffn_up_shexp.weight" not in weights:
        return None
    gate = weights.matrix(f"blk.{layer}.ffn_gate_inp_shexp.weight", 1, weights.width)
    return read_feed_forward(weights, layer, activation, suffix="_shexp"), weights.backend.linear(gate)
