"""Gated DeltaNet: a short convolution, then a matrix for each head that keys write to and queries read from."""

import numpy as np
import torch
from torch import Tensor

from prefixq_engine.backends.step import Step
from prefixq_engine.layers.norm import read_rms_norm
from prefixq_engine.layers.weights import Weights
from prefixq_engine.state.kinds import Recurrent
from prefixq_engine.weights.matrix import Matrix

L2_EPSILON = 1e-6
"""That with which queries and keys were scaled to length one in training."""


class DeltaNet:
    def __init__(self, weights: Weights, layer: int, *, tiled: bool) -> None:
        """Value head j uses key head j mod their number if `tiled`, and otherwise j div the ratio."""
        file, backend, block = weights.file, weights.backend, f"blk.{layer}"
        heads, key_heads = file.require("ssm.time_step_rank"), file.require("ssm.group_count")
        key_size, value_size = file.require("ssm.state_size"), file.require("ssm.inner_size") // heads
        self._layer, self._key_width = layer, key_heads * key_size
        channels = 2 * self._key_width + heads * value_size
        self.kind = Recurrent(channels, file.require("ssm.conv_kernel"), heads, key_size, value_size)
        owners = torch.arange(heads) % key_heads if tiled else torch.arange(heads) // (heads // key_heads)
        self._owners = backend.place(owners) if heads > key_heads else None

        def by_key_head(name: str, *sizes: int) -> list[Matrix]:
            """Parts of a matrix that holds, for one key head after another, so many rows of each."""
            matrix = weights.matrix(f"{block}.{name}.weight", key_heads * sum(sizes), weights.width)
            rows = np.arange(matrix.outputs).reshape(key_heads, -1)
            return [matrix[own] for own in np.split(rows, np.cumsum(sizes[:-1]), 1)]

        ratio = heads // key_heads
        if f"{block}.ssm_in.weight" in weights:
            *qkv, gate = by_key_head("ssm_in", key_size, key_size, ratio * value_size, ratio * value_size)
            self._qkv, self._gate = backend.linear(Matrix.joined(qkv)), backend.linear(gate)
        else:
            self._qkv = weights.linear(f"{block}.attn_qkv", channels, weights.width)
            self._gate = weights.linear(f"{block}.attn_gate", heads * value_size, weights.width)
        if f"{block}.ssm_ba.weight" in weights:
            rates = by_key_head("ssm_ba", ratio, ratio)
        else:
            rates = [weights.matrix(f"{block}.ssm_{name}.weight", heads, weights.width) for name in ("beta", "alpha")]
        # Older files call the bias just `ssm_dt`.
        bias = weights.tensor(f"{block}.ssm_dt{'' if f'{block}.ssm_dt' in weights else '.bias'}", heads)
        self._rates = backend.linear(Matrix.joined(rates))
        self._decay_bias = bias.to(backend.device)
        self._decay_scale = weights.tensor(f"{block}.ssm_a", heads).to(backend.device)
        self._taps = backend.place(
            weights.tensor(f"{block}.ssm_conv1d.weight", channels, self.kind.taps).T.contiguous()
        )
        # Keys get the length 1, and queries 1 / sqrt(size). An RMS norm alone would give them the length sqrt(size).
        gains = torch.tensor([1 / key_size, key_size**-0.5]).repeat_interleave(key_heads)
        self._qk_norm = backend.rms_norm(gains[:, None].expand(-1, key_size), L2_EPSILON / key_size)
        self._backend = backend
        self._norm = read_rms_norm(weights, f"{block}.ssm_norm", value_size)
        self.output = weights.linear(f"{block}.ssm_out", weights.width, heads * value_size)

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        """Returns the heads' results, [rows, heads * size]. The caller applies `output`, fused with its residual."""
        kind, rows = self.kind, len(x)
        activate = self._backend.activate
        mixed = activate(step.convolve(self._layer, self._qkv(x), self._taps), "silu")
        qk = self._qk_norm(mixed[:, : 2 * self._key_width].view(rows, -1, kind.key_size))
        qk = qk.view(rows, 2, -1, kind.key_size)
        if self._owners is not None:
            qk = qk.index_select(2, self._owners)
        values = mixed[:, 2 * self._key_width :].view(rows, kind.heads, -1)
        strength, decay = self._rates(x).float().chunk(2, -1)
        decay = activate(decay + self._decay_bias, "softplus") * self._decay_scale
        strength = activate(strength, "sigmoid")
        read = step.delta_rule(self._layer, qk[:, 0], qk[:, 1], values, decay, strength)
        return self._gate.activated(x, "silu").mul_(self._norm(read).flatten(1))
