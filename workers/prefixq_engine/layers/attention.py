"""Grouped-query self-attention."""

from functools import partial

import torch
from torch import Tensor

from prefixq_engine.backends.step import Step
from prefixq_engine.errors import ModelError
from prefixq_engine.layers.heads import HeadProjection, Heads, read_projections
from prefixq_engine.layers.norm import rms_epsilon
from prefixq_engine.layers.rope import Rope
from prefixq_engine.layers.temperature import Temperature
from prefixq_engine.layers.weights import Weights
from prefixq_engine.state.kinds import KeyValues
from prefixq_engine.weights.gguf_file import GGUFFile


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
        self._temperature = temperature
        self._sinks = None
        if has_sinks:
            self._sinks = weights.tensor(f"{block}.attn_sinks.weight", kind.heads).to(backend.device)
        self._gate = backend.gating("sigmoid", kind.heads * size) if gated else None
        self._scale = scale or weights.file.get("attention.scale") or size**-0.5
        self._writes_kv = shares_kv_of is None
        self._kv_layer = layer if shares_kv_of is None else shares_kv_of

        head_counts = {"q": 2 * kind.heads if gated else kind.heads}
        if self._writes_kv:
            head_counts["k"] = kind.kv_heads
            if not normed_values or f"{block}.attn_v.weight" in weights:
                head_counts["v"] = kind.kv_heads
        else:
            weights.skip(f"{block}.attn_k")
            weights.skip(f"{block}.attn_v")

        projections = read_projections(weights, block, head_counts, size)
        project = partial(HeadProjection, weights, block, size=size, rope=rope, gated=gated)
        self._project_queries = None
        """In a last layer, queries are projected by themselves, because only the sampled rows need them."""
        if backend.narrows_last_attention and self._writes_kv and layer == _last_layer(weights.file):
            self._project_queries = project({"q": projections.pop("q")})
        self._project = project(projections)
        self.output = weights.linear(f"{block}.attn_output", weights.width, kind.heads * size)
        self._value_norm = backend.rms_norm(torch.ones(size), rms_epsilon(weights)) if normed_values else None

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        """Stores the rows' keys and values, and returns the heads' results, [rows, heads * size].

        A last layer may give zeros for rows whose results the step does not need.
        The caller applies `output`, so that it can fuse that matmul with the residual.
        """
        heads = self._project(x, step)
        if self._writes_kv:
            values = self._value_norm(heads.values) if self._value_norm else heads.values
            step.store_kv(self._kv_layer, heads.keys, values)
        if self._project_queries is None:
            return self._attend(heads, step)
        if step.needs_every_row(self._kv_layer):
            return self._attend(self._project_queries(x, step), step)

        results = x.new_zeros(len(x), self._kind.heads * self._kind.head_size)
        if len(step.sampled_rows):
            sampled = self._project_queries(x[step.sampled_rows], step.narrowed)
            results[step.sampled_rows] = self._attend(sampled, step.narrowed)
        return results

    def _attend(self, heads: Heads, step: Step) -> Tensor:
        if self._temperature:
            self._temperature.scale_(heads.queries, step)
        attended = step.attend(self._kv_layer, heads.queries, self._scale, self._sinks)  # [rows, heads, size]
        if self._gate:
            attended = self._gate(attended, heads.gates)
        return attended.flatten(1)


def _last_layer(file: GGUFFile) -> int:
    """Layers that predict further tokens are not run."""
    layers: int = file.require("block_count") - file.get("nextn_predict_layers", 0)
    return layers - 1
