"""Grouped-query self-attention."""

import numpy as np
import torch
from torch import Tensor

from prefixq_engine.backends.operations import Norm
from prefixq_engine.backends.step import Step
from prefixq_engine.errors import ModelError
from prefixq_engine.layers.norm import rms_epsilon
from prefixq_engine.layers.rope import Rope
from prefixq_engine.layers.temperature import Temperature
from prefixq_engine.layers.weights import Weights
from prefixq_engine.state.kinds import KeyValues
from prefixq_engine.weights.gguf_file import GGUFFile
from prefixq_engine.weights.matrix import Matrix

Projections = dict[str, tuple[Matrix, Tensor]]
"""The matrix and the bias of each of "q", "k" and "v" that a layer has."""


def read_key_values(file: GGUFFile, layer: int, window: int | None = None) -> KeyValues:
    """The shape of a layer's attention, and so of what it keeps in the KV cache."""
    heads = file.of_layer("attention.head_count", layer)
    kv_heads = file.of_layer("attention.head_count_kv", layer, heads)
    if heads < 1 or kv_heads < 1 or heads % kv_heads:
        raise ModelError(
            f"{file.paths[0]}: layer {layer} has an attention.head_count of {heads} for {kv_heads} KV heads, "
            "which is not supported; use another model"
        )
    head_size = file.get("attention.key_length") or file.require("embedding_length") // heads
    if window:
        head_size = file.get("attention.key_length_swa", head_size)
    return KeyValues(heads, kv_heads, head_size, window)


def read_window(file: GGUFFile, layer: int, period: int) -> int | None:
    """A layer's sliding window, or None if it is global, as the last of every `period` layers is by default."""
    pattern = file.of_layer("attention.sliding_window_pattern", layer, period)
    if isinstance(file.get("attention.sliding_window_pattern"), list):  # A flag for each layer.
        is_global = not pattern
    else:  # A period, where 0 means that no layer is global.
        is_global = pattern != 0 and (layer + 1) % pattern == 0
    if is_global:
        return None
    window = int(file.require("attention.sliding_window"))
    if window < 2:
        raise ModelError(f"{file.paths[0]} has an attention.sliding_window of {window}; convert the model again")
    return window


class Attention:
    def __init__(
        self,
        weights: Weights,
        layer: int,
        kind: KeyValues,
        rope: Rope | None,
        *,
        scale: float | None = None,
        temperature: Temperature | None = None,
        has_sinks: bool = False,
        gated: bool = False,
        normed_values: bool = False,
        shares_kv_of: int | None = None,
    ) -> None:
        """Reads the layer's weights.

        `has_sinks`: each head has a learnt score that takes part in its softmax, and has no value.
        `gated`: in the file, each head's query is followed by a gate for that head's result.
        `normed_values`: values get an RMS norm without weights, and are the keys if the file has none.
        `shares_kv_of`: the layer whose keys and values this one reads. It then computes none of its own.
        """
        block = f"blk.{layer}"
        backend = weights.backend
        size = kind.head_size
        self._kind = kind
        self._rope = rope.on(backend) if rope else None
        self._temperature = temperature
        self._sinks = None
        if has_sinks:
            self._sinks = weights.tensor(f"{block}.attn_sinks.weight", kind.heads).to(backend.device)
        self._gate = backend.gating("sigmoid", kind.heads * size) if gated else None
        self._scale = scale or weights.file.get("attention.scale") or size**-0.5
        self._writes_kv = shares_kv_of is None
        self._kv_layer = layer if shares_kv_of is None else shares_kv_of
        self._qk_heads = kind.heads + kind.kv_heads if self._writes_kv else kind.heads

        head_counts = {"q": 2 * kind.heads if gated else kind.heads}
        if self._writes_kv:
            head_counts["k"] = kind.kv_heads
            if not normed_values or f"{block}.attn_v.weight" in weights:
                head_counts["v"] = kind.kv_heads
        else:
            weights.skip(f"{block}.attn_k")
            weights.skip(f"{block}.attn_v")

        order = rope.order(size) if rope else torch.arange(size)
        matrix, bias = _fuse(_read_projections(weights, block, head_counts, size), order, gated=gated)
        self._projection = backend.linear(matrix, bias if bias.any() else None)
        if rope:
            backend.announce_rope(self._qk_heads, size, rope.pairs)
        self._values_from_keys = None
        """Where the keys serve as values: the indices that put a key's dimensions back in the file's order."""
        if self._writes_kv and "v" not in head_counts:
            self._values_from_keys = backend.place(torch.argsort(order))
        self.output = weights.linear(f"{block}.attn_output", weights.width, kind.heads * size)
        self._qk_norm = self._read_qk_norm(weights, block, order)
        self._value_norm = backend.rms_norm(torch.ones(size), rms_epsilon(weights)) if normed_values else None

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        """Stores the rows' keys and values, and returns the heads' results, [rows, heads * size].

        The caller applies `output`, so that it can fuse that matmul with the residual.
        """
        heads = self._kind.heads
        projected = self._projection(x).view(len(x), -1, self._kind.head_size)  # [rows, q | k | v | gates, size]
        qk = projected[:, : self._qk_heads]  # [rows, q | k, size]
        if self._values_from_keys is None:
            values = projected[:, self._qk_heads : self._qk_heads + self._kind.kv_heads]  # [rows, kv_heads, size]
        else:
            values = qk[:, heads:, self._values_from_keys]  # A copy, taken before the keys' norm and rotation.
        if self._qk_norm:
            qk = self._qk_norm(qk)
        if self._rope:
            self._rope.rotate_(qk, step)
        if self._temperature:
            self._temperature.scale_(qk[:, :heads], step)
        if self._writes_kv:
            if self._value_norm:
                values = self._value_norm(values)
            step.store_kv(self._kv_layer, qk[:, heads:], values)
        attended = step.attend(self._kv_layer, qk[:, :heads], self._scale, self._sinks)  # [rows, heads, size]
        if self._gate:
            attended = self._gate(attended, projected[:, -heads:])
        return attended.flatten(1)

    def _read_qk_norm(self, weights: Weights, block: str, order: Tensor) -> Norm | None:
        """One norm for the query heads and the key heads together, if the file has weights for it."""
        if f"{block}.attn_q_norm.weight" not in weights:
            return None
        size = self._kind.head_size
        gains = weights.tensor(f"{block}.attn_q_norm.weight", size).expand(self._kind.heads, size)
        if self._writes_kv:
            key_gains = weights.tensor(f"{block}.attn_k_norm.weight", size).expand(self._kind.kv_heads, size)
            gains = torch.cat([gains, key_gains])  # [q | k, size]
        return weights.backend.rms_norm(gains[:, order].contiguous(), rms_epsilon(weights))


def _read_projections(weights: Weights, block: str, head_counts: dict[str, int], size: int) -> Projections:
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
