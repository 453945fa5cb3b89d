"""Mamba-2: a short convolution, then a matrix for each head that fades, that keys write to and queries read from."""

import torch
from torch import Tensor

from prefixq_engine.backends.step import Step
from prefixq_engine.errors import ModelError
from prefixq_engine.layers.convolution import read_tap_count, read_taps
from prefixq_engine.layers.norm import rms_epsilon
from prefixq_engine.layers.weights import Weights
from prefixq_engine.state.kinds import StateSpace


class Mamba:
    def __init__(self, weights: Weights, layer: int) -> None:
        block = f"blk.{layer}"
        self._backend = backend = weights.backend
        self._layer = layer
        self.kind = kind = _read_kind(weights)
        inner = kind.heads * kind.value_size

        # As three matmuls, the results have the dense rows on which the kernels are checked.
        matrix = weights.matrix(f"{block}.ssm_in.weight", inner + kind.channels + kind.heads, weights.width)
        self._gates = backend.linear(matrix[:inner])
        self._channels = backend.linear(matrix[inner : -kind.heads])
        self._rates = backend.linear(matrix[-kind.heads :])

        self._taps = read_taps(weights, f"{block}.ssm_conv1d.weight", kind)
        bias = weights.optional(f"{block}.ssm_conv1d.bias", kind.channels)
        self._convolution_bias = None if bias is None else backend.place(bias)
        self._rate_bias = weights.tensor(f"{block}.ssm_dt.bias", kind.heads).to(backend.device)
        self._decay_scale = weights.tensor(f"{block}.ssm_a", kind.heads, 1).flatten().to(backend.device)
        self._bypass = backend.place(weights.tensor(f"{block}.ssm_d", kind.heads, 1))
        gains = weights.tensor(f"{block}.ssm_norm.weight", kind.groups, inner // kind.groups)
        self._norm = backend.rms_norm(gains, rms_epsilon(weights))
        self.output = weights.linear(f"{block}.ssm_out", weights.width, inner)

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        """Advances the recurrent state by the rows, and returns the heads' results, [rows, heads * value_size].

        The caller applies `output`, so that it can fuse that matmul with the residual.
        """
        kind = self.kind
        activate = self._backend.activate
        rows = len(x)

        convolved = step.convolve(self._layer, self._channels(x), self._taps)  # [rows, values | keys | queries]
        if self._convolution_bias is not None:
            convolved += self._convolution_bias
        sizes = [kind.heads * kind.value_size, kind.groups * kind.key_size, kind.groups * kind.key_size]
        values, keys, queries = torch.split(activate(convolved, "silu"), sizes, 1)
        values = values.view(rows, kind.heads, kind.value_size)
        keys = keys.view(rows, kind.groups, kind.key_size)
        queries = queries.view(rows, kind.groups, kind.key_size)

        strength = activate(self._rates(x) + self._rate_bias, "softplus")  # [rows, heads], in float32
        read = step.selective_scan(self._layer, queries, keys, values, strength * self._decay_scale, strength)
        read += values * self._bypass

        gated = self._gates.activated(x, "silu").mul_(read.flatten(1))
        return self._norm(gated.view(rows, kind.groups, -1)).flatten(1)


def _read_kind(weights: Weights) -> StateSpace:
    file = weights.file
    heads = file.require("ssm.time_step_rank")
    groups = file.require("ssm.group_count")
    inner = file.require("ssm.inner_size")
    key_size = file.require("ssm.state_size")
    if min(heads, groups) < 1 or heads % groups or inner % heads:
        raise ModelError(
            f"{file.paths[0]} has an ssm.inner_size of {inner}, an ssm.time_step_rank of {heads} and an "
            f"ssm.group_count of {groups}, but each must be a multiple of the next; convert the model again"
        )
    return StateSpace(
        channels=inner + 2 * groups * key_size,
        taps=read_tap_count(weights, "ssm.conv_kernel"),
        heads=heads,
        key_size=key_size,
        value_size=inner // heads,
        groups=groups,
    )
