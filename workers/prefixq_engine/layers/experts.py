"""A mixture of experts. Rows are grouped by expert, so each expert's weights are read once a step."""

import torch
from torch import Tensor

from prefixq_engine.kernels.linear import Activation, fastest_linear
from prefixq_engine.layers.feed_forward import FeedForward, read_feed_forward
from prefixq_engine.weights.loader import Weights


class Experts:
    """Each row takes the experts that the router ranks highest, weighted by a softmax over those alone."""

    def __init__(self, weights: Weights, layer: int, activation: Activation = "silu") -> None:
        block, width, count = f"blk.{layer}", weights.width, weights.file.require("expert_count")
        self._used = weights.file.require("expert_used_count")
        self._router = weights.linear(f"{block}.ffn_gate_inp", count, width)
        downs = weights.tensor(f"{block}.ffn_down_exps.weight", count, width, -1)
        if (scales := weights.optional(f"{block}.ffn_down_exps.scale", count)) is not None:
            downs = downs * scales[:, None, None]
        inner = downs.shape[-1]
        if (fused := weights.optional(f"{block}.ffn_gate_up_exps.weight", count, 2 * inner, width)) is not None:
            gates, ups = fused[:, :inner], fused[:, inner:]
        else:
            gates, ups = (weights.tensor(f"{block}.ffn_{n}_exps.weight", count, inner, width) for n in ("gate", "up"))
        self._experts = [
            FeedForward(fastest_linear(gate), fastest_linear(up), fastest_linear(down), activation)
            for gate, up, down in zip(gates, ups, downs, strict=True)
        ]

        self._shared = None
        if f"{block}.ffn_up_shexp.weight" in weights:
            name = f"{block}.ffn_gate_inp_shexp.weight"
            flat = name in weights and len(weights.file.tensors[name].shape) == 1
            gate = weights.tensor(name, width)[None] if flat else weights.tensor(name, 1, width)
            self._shared = (read_feed_forward(weights, layer, activation, "_shexp"), gate.T)

    def __call__(self, x: Tensor, routed_by: Tensor) -> Tensor:
        top = self._router(routed_by).topk(self._used)
        experts, order = top.indices.flatten().sort(stable=True)
        chosen, counts = torch.unique_consecutive(experts, return_counts=True)
        groups = torch.split(x.index_select(0, order // self._used), counts.tolist())
        outputs = torch.cat([self._experts[n](group) for n, group in zip(chosen.tolist(), groups, strict=True)])
        by_row = outputs.index_select(0, order.argsort()).view(len(x), self._used, -1)
        mixed = (by_row * top.values.softmax(-1)[..., None]).sum(1)
        if self._shared:
            expert, gate = self._shared
            mixed.addcmul_(expert(x), (x @ gate).sigmoid_())
        return mixed

    def plus(self, x: Tensor, residual: Tensor) -> Tensor:
        return self(x, x).add_(residual)


def read_dense_or_experts(weights: Weights, layer: int) -> FeedForward | Experts:
    routed = f"blk.{layer}.ffn_gate_inp.weight" in weights
    return Experts(weights, layer) if routed else read_feed_forward(weights, layer)
