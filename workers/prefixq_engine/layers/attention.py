"""Grouped-query self-attention."""

from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from prefixq_engine.backends.step import Step
from prefixq_engine.errors import ModelError
from prefixq_engine.layers.norm import rms_epsilon
from prefixq_engine.layers.rope import Rope
from prefixq_engine.layers.weights import Weights
from prefixq_engine.state.kinds import KeyValues
from prefixq_engine.weights.gguf_file import GGUFFile
from prefixq_engine.weights.matrix import Matrix


def read_key_values(file: GGUFFile, layer: int, window: int | None = None) -> KeyValues:
    heads = file.of_layer("attention.head_count", layer)
    size = file.get("attention.key_length") or file.require("embedding_length") // heads
    size = file.get("attention.key_length_swa", size) if window else size
    return KeyValues(heads, file.of_layer("attention.head_count_kv", layer, heads), size, window)


def read_window(file: GGUFFile, layer: int, period: int) -> int | None:
    """Unless the file says otherwise, the last of every `period` layers is global."""
    pattern = file.of_layer("attention.sliding_window_pattern", layer, period)
    per_layer = isinstance(file.get("attention.sliding_window_pattern"), list)
    if not (pattern if per_layer else not pattern or (layer + 1) % pattern):
        return None
    if (window := int(file.require("attention.sliding_window"))) < 2:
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
        gated: bool = False,
        normed_values: bool = False,
        borrows_from: int | None = None,
    ) -> None:
        """`gated`: each head's query is followed by a gate for its result. `normed_values`: they get a norm without
        weights, and are the keys if the file has none. `borrows_from`: the layer whose keys and values this one reads.
        """
        self._kind, self._rope, self._gated = kind, rope, gated
        self._writes, self._layer = borrows_from is None, layer if borrows_from is None else borrows_from
        block, size, backend = f"blk.{layer}", kind.head_size, weights.backend
        self._backend = backend
        self._scale = scale or weights.file.get("attention.scale") or size**-0.5
        order = rope.order(size) if rope else torch.arange(size)

        heads = {"q": kind.heads * (1 + gated), "k": kind.kv_heads, "v": kind.kv_heads}
        if not self._writes:
            weights.skip(f"{block}.attn_k")
            weights.skip(f"{block}.attn_v")
            heads = {"q": heads["q"]}
        elif normed_values and f"{block}.attn_v.weight" not in weights:
            del heads["v"]
        # One product gives queries, keys, values and gates, with queries and keys in the order that `Rope` needs.
        parts = _projections(weights, block, heads, size)
        rows = {name: np.arange(count * size).reshape(count, size) for name, count in heads.items()}
        if gated:
            rows["q"], rows["gate"], parts["gate"] = rows["q"][::2], rows["q"][1::2], parts["q"]
        rows = {name: own[:, order.numpy()] if name in ("q", "k") else own for name, own in rows.items()}
        matrix = Matrix.joined([parts[name][0][own] for name, own in rows.items()])
        bias = torch.cat([parts[name][1][own.ravel()] for name, own in rows.items()])
        self._projection = backend.linear(matrix, bias if bias.any() else None)
        self._turned = kind.heads + kind.kv_heads * self._writes
        if rope:
            backend.announce_rope(self._turned, size, rope.pairs)
        self._values_from_keys = backend.place(torch.argsort(order)) if self._writes and "v" not in parts else None
        self.output = weights.linear(f"{block}.attn_output", weights.width, kind.heads * size)

        self._qk_norm = None
        if f"{block}.attn_q_norm.weight" in weights:
            gains = [
                weights.tensor(f"{block}.attn_{name}_norm.weight", size)[order].expand(len(rows[name]), size)
                for name in ("q", "k")
                if name in parts
            ]
            self._qk_norm = backend.rms_norm(torch.cat(gains), rms_epsilon(weights))
        self._value_norm = backend.rms_norm(torch.ones(size), rms_epsilon(weights)) if normed_values else None

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        """Returns the heads' results, [rows, heads * size]. The caller applies `output`, fused with its residual."""
        heads = self._kind.heads
        projected = self._projection(x).view(len(x), -1, self._kind.head_size)
        qk = projected[:, : self._turned]
        if self._values_from_keys is None:
            values = projected[:, self._turned : self._turned + self._kind.kv_heads]
        else:
            values = qk[:, heads:, self._values_from_keys]
        if self._qk_norm:
            qk = self._qk_norm(qk)
        if self._rope:
            self._rope.rotate_(qk, step.positions)
        if self._writes:
            step.store_kv(self._layer, qk[:, heads:], self._value_norm(values) if self._value_norm else values)
        mixed = step.attend(self._layer, qk[:, :heads], self._scale)
        if self._gated:
            mixed = mixed * self._backend.activate(projected[:, -heads:], "sigmoid")
        return mixed.flatten(1)


def _projections(weights: Weights, block: str, heads: dict[str, int], size: int) -> dict[str, tuple[Matrix, Tensor]]:
    """Each part's matrix and bias. The file may hold them apart or fused."""

    def read(name: str, rows: int) -> tuple[Matrix, Tensor]:
        bias = weights.optional(f"{block}.attn_{name}.bias", rows)
        matrix = weights.matrix(f"{block}.attn_{name}.weight", rows, weights.width)
        return matrix, torch.zeros(rows) if bias is None else bias

    if f"{block}.attn_qkv.weight" not in weights:
        return {name: read(name, count * size) for name, count in heads.items()}
    matrix, bias = read("qkv", sum(heads.values()) * size)
    edges = pairwise([0, *accumulate(count * size for count in heads.values())])
    return {name: (matrix[start:stop], bias[start:stop]) for name, (start, stop) in zip(heads, edges, strict=True)}
