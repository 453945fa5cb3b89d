"""Gated DeltaNet: a short convolution, then a matrix for each head that keys write to and queries read from."""

import numpy as np
import torch
from torch import Tensor

from prefixq_engine.backends.operations import Linear, Norm
from prefixq_engine.backends.step import Step
from prefixq_engine.layers.norm import read_rms_norm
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
        self._backend = backend
        self._layer = layer
        self._key_heads: int = weights.file.require("ssm.group_count")
        self.kind = kind = _read_kind(weights.file, self._key_heads)
        self._qk_channels = 2 * self._key_heads * kind.key_size
        self._key_head_of = self._map_heads(tiled=tiled)

        self._qkv, self._gate = self._read_qkv_and_gate(weights, block)
        self._rates = self._read_rates(weights, block)
        # Older files call the bias just `ssm_dt`.
        bias_name = f"{block}.ssm_dt" if f"{block}.ssm_dt" in weights else f"{block}.ssm_dt.bias"
        self._decay_bias = weights.tensor(bias_name, kind.heads).to(backend.device)
        self._decay_scale = weights.tensor(f"{block}.ssm_a", kind.heads).to(backend.device)
        taps = weights.tensor(f"{block}.ssm_conv1d.weight", kind.channels, kind.taps)
        self._taps = backend.place(taps.T.contiguous())  # [taps, channels]
        self._qk_norm = self._l2_norm()
        self._norm = read_rms_norm(weights, f"{block}.ssm_norm", kind.value_size)
        self.output = weights.linear(f"{block}.ssm_out", weights.width, kind.heads * kind.value_size)

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        """Advances the recurrent state by the rows, and returns the heads' results, [rows, heads * value_size].

        The caller applies `output`, so that it can fuse that matmul with the residual.
        """
        kind = self.kind
        rows = len(x)
        activate = self._backend.activate

        qkv = activate(step.convolve(self._layer, self._qkv(x), self._taps), "silu")  # [rows, channels]
        qk = qkv[:, : self._qk_channels].view(rows, -1, kind.key_size)  # [rows, 2 * key_heads, key_size]
        qk = self._qk_norm(qk).view(rows, 2, -1, kind.key_size)
        if self._key_head_of is not None:
            qk = qk.index_select(2, self._key_head_of)  # [rows, 2, heads, key_size]
        values = qkv[:, self._qk_channels :].view(rows, kind.heads, -1)  # [rows, heads, value_size]

        strength, decay = self._rates(x).float().chunk(2, -1)  # Each [rows, heads]
        decay = activate(decay + self._decay_bias, "softplus") * self._decay_scale
        strength = activate(strength, "sigmoid")

        read = step.delta_rule(self._layer, qk[:, 0], qk[:, 1], values, decay, strength)  # [rows, heads, value_size]
        return self._gate.activated(x, "silu").mul_(self._norm(read).flatten(1))

    def _map_heads(self, *, tiled: bool) -> Tensor | None:
        """For each value head, its key head. None if each has its own."""
        if self.kind.heads <= self._key_heads:
            return None
        value_heads = torch.arange(self.kind.heads)
        if tiled:
            return self._backend.place(value_heads % self._key_heads)
        return self._backend.place(value_heads // (self.kind.heads // self._key_heads))

    def _read_qkv_and_gate(self, weights: Weights, block: str) -> tuple[Linear, Linear]:
        kind = self.kind
        if f"{block}.ssm_in.weight" in weights:
            value_rows = kind.heads // self._key_heads * kind.value_size
            sizes = [kind.key_size, kind.key_size, value_rows, value_rows]
            *qkv, gate = self._split_by_key_head(weights, f"{block}.ssm_in.weight", sizes)
            return self._backend.linear(Matrix.joined(qkv)), self._backend.linear(gate)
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
        return self._backend.linear(Matrix.joined([beta, alpha]))

    def _split_by_key_head(self, weights: Weights, name: str, sizes: list[int]) -> list[Matrix]:
        """Separates the parts of a matrix that holds, for one key head after another, `sizes` rows of each part."""
        matrix = weights.matrix(name, self._key_heads * sum(sizes), weights.width)
        rows = np.arange(matrix.outputs).reshape(self._key_heads, -1)  # [key_heads, sum(sizes)]
        return [matrix[part] for part in np.split(rows, np.cumsum(sizes[:-1]), axis=1)]

    def _l2_norm(self) -> Norm:
        """Gives queries the length 1 / sqrt(size), and keys 1. A plain RMS norm would give both sqrt(size)."""
        size = self.kind.key_size
        gains = torch.tensor([1 / size, size**-0.5]).repeat_interleave(self._key_heads)  # [2 * key_heads]
        return self._backend.rms_norm(gains[:, None].expand(-1, size), L2_EPSILON / size)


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
