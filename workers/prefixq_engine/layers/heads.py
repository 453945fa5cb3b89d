"""From rows to an attention layer's queries, keys and values."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from prefixq_engine.backends.operations import Norm
from prefixq_engine.backends.step import Step
from prefixq_engine.layers.norm import rms_epsilon
from prefixq_engine.layers.rope import Rope
from prefixq_engine.layers.weights import Weights
from prefixq_engine.weights.matrix import Matrix

Projections = dict[str, tuple[Matrix, Tensor]]
"""The matrix and the bias of some of "q", "k" and "v", in that order."""


class Heads(NamedTuple):
    """Each is [rows, heads, size], with no heads if it was not projected."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    gates: Tensor


class HeadProjection:
    """One matmul for all its projections, and then the norm and the rotation of queries and keys."""

    def __init__(
        self, weights: Weights, block: str, projections: Projections, size: int, rope: Rope | None, *, gated: bool
    ) -> None:
        """`gated`: each head's query is followed by a gate. Keys without "v" serve as values too."""
        backend = weights.backend
        counts = {name: matrix.outputs // size for name, (matrix, _) in projections.items()}
        self._query_heads = counts.get("q", 0) // (2 if gated else 1)
        self._key_heads = counts.get("k", 0)
        self._value_heads = counts.get("v", 0)
        self._size = size
        self._rope = rope.on(backend) if rope else None

        order = rope.order(size) if rope else torch.arange(size)
        matrix, bias = _fuse(projections, order, gated=gated)
        self._linear = backend.linear(matrix, bias if bias.any() else None)
        if rope:
            backend.announce_rope(self._query_heads + self._key_heads, size, rope.pairs)
        self._values_from_keys = None
        """Where the keys serve as values: the indices that put a key's dimensions back in the file's order."""
        if self._key_heads and not self._value_heads:
            self._values_from_keys = backend.place(torch.argsort(order))
        self._qk_norm = self._read_qk_norm(weights, block, order)

    def __call__(self, x: Tensor, step: Step) -> Heads:
        first_key = self._query_heads
        first_value = first_key + self._key_heads
        first_gate = first_value + self._value_heads
        projected = self._linear(x).view(len(x), -1, self._size)  # [rows, q | k | v | gates, size]
        qk = projected[:, :first_value]  # [rows, q | k, size]
        if self._values_from_keys is None:
            values = projected[:, first_value:first_gate]
        else:
            values = qk[:, first_key:, self._values_from_keys]  # A copy, taken before the keys' norm and rotation.
        if self._qk_norm:
            qk = self._qk_norm(qk)
        if self._rope:
            self._rope.rotate_(qk, step)
        return Heads(qk[:, :first_key], qk[:, first_key:], values, projected[:, first_gate:])

    def _read_qk_norm(self, weights: Weights, block: str, order: Tensor) -> Norm | None:
        """One norm for the query heads and the key heads together, if the file has weights for it."""
        if f"{block}.attn_q_norm.weight" not in weights:
            return None
        size = self._size
        gains = weights.tensor(f"{block}.attn_q_norm.weight", size).expand(self._query_heads, size)
        if self._key_heads:
            key_gains = weights.tensor(f"{block}.attn_k_norm.weight", size).expand(self._key_heads, size)
            gains = torch.cat([gains, key_gains])  # [q | k, size]
        return weights.backend.rms_norm(gains[:, order].contiguous(), rms_epsilon(weights))


def read_projections(weights: Weights, block: str, head_counts: dict[str, int], size: int) -> Projections:
    """The file may hold them apart, or as one matrix. A missing bias is read as zeros."""

    def read(name: str, rows: int) -> tuple[Matrix, Tensor]:
        bias = weights.optional(f"{block}.attn_{name}.bias", rows)
        matrix = weights.matrix(f"{block}.attn_{name}.weight", rows, weights.width)
        return matrix, torch.zeros(rows) if bias is None else bias

    if f"{block}.attn_qkv.weight" not in weights:
        return {name: read(name, count * size) for name, count in head_counts.items()}
    matrix, bias = read("qkv", sum(head_counts.values()) * size)
    projections = {}
    start = 0
    for name, count in head_counts.items():
        stop = start + count * size
        projections[name] = (matrix[start:stop], bias[start:stop])
        start = stop
    return projections


def _fuse(projections: Projections, order: Tensor, *, gated: bool) -> tuple[Matrix, Tensor]:
    """The matrix and bias of one matmul that gives queries, keys, values and gates, one after the other.

    The dimensions of each query and key head are put in `order`, as `Rope` needs them.
    """
    picked = []  # For each part of the result: a projection, and the rows to take from it.
    gates = []
    for name, (matrix, bias) in projections.items():
        rows = np.arange(matrix.outputs).reshape(-1, len(order))  # [heads, size]
        if name == "q" and gated:
            gates.append((matrix, bias, rows[1::2]))
            rows = rows[::2]
        if name != "v":
            rows = rows[:, order.numpy()]
        picked.append((matrix, bias, rows))
    picked += gates
    matrices = [matrix[rows] for matrix, _, rows in picked]
    biases = [bias[torch.from_numpy(rows.ravel())] for _, bias, rows in picked]
    return Matrix.joined(matrices), torch.cat(biases)
