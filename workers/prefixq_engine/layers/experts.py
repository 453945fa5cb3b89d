"""A mixture of experts."""

from torch import Tensor

from prefixq_engine.backends.operations import Activation, FeedForward
from prefixq_engine.layers.feed_forward import read_feed_forward
from prefixq_engine.layers.weights import Weights
from prefixq_engine.weights.matrix import Matrix


class Experts:
    """Each row takes the experts that the router ranks highest, weighted by a softmax over those alone."""

    def __init__(self, weights: Weights, layer: int, activation: Activation = "silu") -> None:
        block, width, count = f"blk.{layer}", weights.width, weights.file.require("expert_count")
        backend, self._used = weights.backend, weights.file.require("expert_used_count")
        self._backend = backend
        self._router = weights.linear(f"{block}.ffn_gate_inp", count, width)
        scales = weights.optional(f"{block}.ffn_down_exps.scale", count)
        self._scales = None if scales is None else scales.to(backend.device)

        def each(name: str, *shape: int) -> list[Matrix]:
            stacked = weights.matrix(f"{block}.ffn_{name}_exps.weight", count, *shape)
            return [stacked[expert * shape[0] : (expert + 1) * shape[0]] for expert in range(count)]

        downs = each("down", width, -1)
        inner = downs[0].inputs
        if f"{block}.ffn_gate_up_exps.weight" in weights:
            fused = each("gate_up", 2 * inner, width)
            gates, ups = [both[:inner] for both in fused], [both[inner:] for both in fused]
        else:
            gates, ups = each("gate", inner, width), each("up", inner, width)
        self._mixture = backend.experts(gates, ups, downs, activation)

        self._shared = None
        if f"{block}.ffn_up_shexp.weight" in weights:
            name = f"{block}.ffn_gate_inp_shexp.weight"
            flat = name in weights and len(weights.file.tensors[name].shape) == 1
            gate = weights.matrix(name, width) if flat else weights.matrix(name, 1, width)
            self._shared = (read_feed_forward(weights, layer, activation, "_shexp"), backend.linear(gate))

    def __call__(self, x: Tensor, routed_by: Tensor) -> Tensor:
        scores, experts = self._backend.top_k(self._router(routed_by), self._used)
        shares = self._backend.softmax(scores.float())
        if self._scales is not None:
            shares = shares * self._scales[experts]
        mixed = self._mixture(x, experts, shares)
        if self._shared:
            expert, gate = self._shared
            mixed += expert(x).mul_(self._backend.activate(gate(x), "sigmoid"))
        return mixed

    def plus(self, x: Tensor, residual: Tensor) -> Tensor:
        return self(x, x).add_(residual)


def read_dense_or_experts(weights: Weights, layer: int) -> FeedForward | Experts:
    routed = f"blk.{layer}.ffn_gate_inp.weight" in weights
    return Experts(weights, layer) if routed else read_feed_forward(weights, layer)
