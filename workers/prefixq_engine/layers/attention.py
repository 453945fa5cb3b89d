"""Grouped-query self-attention."""

import torch
from torch import Tensor

from prefixq_engine.kernels.linear import fastest_linear
from prefixq_engine.layers.norm import RMSNorm
from prefixq_engine.layers.rope import Rope, rotate_
from prefixq_engine.state.kinds import FullAttention
from prefixq_engine.state.step import Step
from prefixq_engine.weights.loader import Weights


class Attention:
    def __init__(self, weights: Weights, layer: int, kind: FullAttention, rope: Rope, epsilon: float) -> None:
        self._layer = layer
        self._kind = kind
        width, size = weights.file.require("embedding_length"), kind.head_size
        self._scale = weights.file.get("attention.scale") or size**-0.5
        order = rope.order(size)

        # Q, K and V are one product, with the dimensions of Q and K in the order that `rotate_` needs.
        matrices, biases = [], []
        for part, heads in (("q", kind.heads), ("k", kind.kv_heads), ("v", kind.kv_heads)):
            name = f"blk.{layer}.attn_{part}"
            rows = (torch.arange(heads)[:, None] * size + (torch.arange(size) if part == "v" else order)).flatten()
            matrices.append(weights.tensor(f"{name}.weight", heads * size, width)[rows])
            bias = weights.optional(f"{name}.bias", heads * size)
            biases.append(torch.zeros(heads * size) if bias is None else bias[rows])
        bias = torch.cat(biases)
        self._qkv = fastest_linear(torch.cat(matrices), bias if bias.any() else None)
        self.output = weights.linear(f"blk.{layer}.attn_output", width, kind.heads * size)

        self._qk_norm = None
        if f"blk.{layer}.attn_q_norm.weight" in weights:
            gains = [
                weights.tensor(f"blk.{layer}.attn_{part}_norm.weight", size)[order].expand(heads, size)
                for part, heads in (("q", kind.heads), ("k", kind.kv_heads))
            ]
            self._qk_norm = RMSNorm(torch.cat(gains), epsilon)

    def __call__(self, x: Tensor, turns: Tensor, step: Step) -> Tensor:
        """Returns the heads' results, [rows, heads * size]. The caller applies `output`, fused with its residual."""
        heads, kv_heads = self._kind.heads, self._kind.kv_heads
        qkv = self._qkv(x).view(len(x), -1, self._kind.head_size)
        qk, values = qkv[:, :-kv_heads], qkv[:, -kv_heads:]
        if self._qk_norm is not None:
            qk = self._qk_norm(qk)
        rotate_(qk, turns)
        return step.attend(self._layer, qk[:, :heads], qk[:, heads:], values, self._scale).flatten(1)
