"""Gated DeltaNet: a short convolution, then a matrix for each head that keys write to and queries read from."""

import numpy as np
import torch
from torch import Tensor

from prefixq_engine.backends.operations import DeltaWeights, Linear
from prefixq_engine.backends.step import Step
from prefixq_engine.layers.convolution import read_taps
from prefixq_engine.layers.norm import rms_epsilon
from prefixq_engine.layers.weights import Weights
from prefixq_engine.state.kinds import Recurrent
from prefixq_engine.weights.gguf_file import GGUFFile
from prefixq_engine.weights.matrix import Matrix

L2_EPSILON = 1e-6
"""The epsilon with which queries and keys were scaled to length one in training."""


class DeltaNet:
    def __init__(self, weights: Weights, layer: int, *, tiled: bool) -> None:
        """Reads the layer's weights.

        Several value heads may share a key head. With two key heads and four value heads, the value heads use the key
        heads 0 1 0 1 if `tiled`, and otherwise 0 0 1 1.
        """
        block = f"blk.{layer}"
        backend = weights.backend
        self._layer = layer
        self._key_heads: int = weights.file.require("ssm.group_count")
        self.kind = kind = _read_kind(weights.file, self._key_heads)

        self._qkv, gates = self._read_qkv_and_gate(weights, block)
        self._rates = self._read_rates(weights, block)
        self._taps = read_taps(weights, f"{block}.ssm_conv1d.weight", kind)
        self._prepare = backend.delta_preparation(self._read_delta_weights(weights, block, tiled=tiled))
        gains = weights.tensor(f"{block}.ssm_norm.weight", kind.value_size)
        self._gated_norm = backend.gated_rms_norm(gains, rms_epsilon(weights), gates)
        self.output = weights.linear(f"{block}.ssm_out", weights.width, kind.heads * kind.value_size)

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        """Advances the recurrent state by the rows, and returns the heads' results, [rows, heads * value_size].

        The caller applies `output`, so that it can fuse that matmul with the residual.
        """
        convolved = step.convolve(self._layer, self._qkv(x), self._taps)  # [rows, channels]
        inputs = self._prepare(convolved, self._rates(x))
        read = step.delta_rule(self._layer, *inputs)  # [rows, heads, value_size]
        return self._gated_norm(read, x)

    def _read_delta_weights(self, weights: Weights, block: str, *, tiled: bool) -> DeltaWeights:
        kind = self.kind
        value_heads = torch.arange(kind.heads)
        # Older files call the bias just `ssm_dt`.
        bias_name = f"{block}.ssm_dt" if f"{block}.ssm_dt" in weights else f"{block}.ssm_dt.bias"
        return DeltaWeights(
            key_heads=self._key_heads,
            key_size=kind.key_size,
            value_size=kind.value_size,
            epsilon=L2_EPSILON,
            key_head_of=value_heads % self._key_heads if tiled else value_heads // (kind.heads // self._key_heads),
            decay_bias=weights.tensor(bias_name, kind.heads),
            decay_scale=weights.tensor(f"{block}.ssm_a", kind.heads),
        )

    def _read_qkv_and_gate(self, weights: Weights, block: str) -> tuple[Linear, Linear]:
        kind = self.kind
        if f"{block}.ssm_in.weight" in weights:
            value_rows = kind.heads // self._key_heads * kind.value_size
            sizes = [kind.key_size, kind.key_size, value_rows, value_rows]
            *qkv, gate = self._split_by_key_head(weights, f"{block}.ssm_in.weight", sizes)
            return weights.backend.linear(Matrix.joined(qkv)), weights.backend.linear(gate)
        return (
            weights.linear(f"{block}.attn_qkv", kind.channels, weights.width),
            weights.linear(f"{block}.attn_gate", kind.heads * kind.value_size, weights.width),
        )

    def _read_rates(self, weights: Weights, block: str) -> Linear:
        """One matmul that gives each head's write strength (beta), and then each head's decay (alpha)."""
        heads = self.kind.heads
        if f"{block}.ssm_ba.weight" in weights:
            group = heads // self._key_heads
            beta, alpha = self._split_by_key_head(weights, f"{block}.ssm_ba.weight", [group, group])
        else:
            beta = weights.matrix(f"{block}.ssm_beta.weight", heads, weights.width)
            alpha = weights.matrix(f"{block}.ssm_alpha.weight", heads, weights.width)
        return weights.backend.linear(Matrix.joined([beta, alpha]))

    def _split_by_key_head(self, weights: Weights, name: str, sizes: list[int]) -> list[Matrix]:
        """Separates the parts of a matrix that holds, for one key head after another, `sizes` rows of each part."""
        matrix = weights.matrix(name, self._key_heads * sum(sizes), weights.width)
        rows = np.arange(matrix.outputs).reshape(self._key_heads, -1)  # [key_heads, sum(sizes)]
        return [matrix[part] for part in np.split(rows, np.cumsum(sizes[:-1]), axis=1)]


def _read_kind(file: GGUFFile, key_heads: int) -> Recurrent:
    """GGUF stores these sizes under the names of Mamba's."""
    heads = file.require("ssm.time_step_rank")
    key_size = file.require("ssm.state_size")
    value_size = file.require("ssm.inner_size") // heads
    return Recurrent(
        channels=2 * key_heads * key_size + heads * value_size,
        taps=file.require("ssm.conv_kernel"),
        heads=heads,
        key_size=key_size,
        value_size=value_size,
    )
