"""A layer's experts on a GPU, with the rows grouped by expert."""

from collections.abc import Container, Sequence
from functools import partial

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from prefixq_engine.backends.composed import clamped_swiglu, squared_relu_
from prefixq_engine.backends.cuda import matmul, routing
from prefixq_engine.backends.cuda.gating import sigmoid
from prefixq_engine.backends.cuda.gpu import Gpu
from prefixq_engine.backends.cuda.planes import Planes
from prefixq_engine.backends.cuda.tiles import TILE, cover, padded, rounded, rows_of
from prefixq_engine.backends.operations import ExpertActivation, ExpertBiases, SharedExpert
from prefixq_engine.backends.reference.experts import GroupedByExpert
from prefixq_engine.backends.reference.rows import FUNCTIONS


class GroupedExperts:
    """A `Mixture`. It has a `twin`, and uses it once "experts" is among the `failed`."""

    def __init__(
        self,
        gpu: Gpu,
        failed: Container[str],
        count: int,
        gates_and_ups: Sequence[Planes],
        downs: Planes,
        activation: ExpertActivation,
        biases: ExpertBiases | None = None,
    ) -> None:
        """`gates_and_ups` are all gates and then all ups: in one part, or in two if their types differ."""
        self._gpu = gpu
        self._failed = failed
        self.count = count
        self._gates_and_ups = gates_and_ups
        self._downs = downs
        self._activation = None if activation == "clamped_swiglu" else activation
        """None stands for the clamped SwiGLU, which is no function of the gates alone."""
        self._gate_bias = None if biases is None else biases.gates
        self._up_bias = None if biases is None else biases.ups
        self._down_bias = None if biases is None else biases.downs
        self._joined_bias = None if biases is None else torch.cat([biases.gates, biases.ups])
        self.width = gates_and_ups[0].inputs
        forms = ((part.inputs, part.form) for part in (*gates_and_ups, downs))
        self.variant = (count, self._activation is None, biases is None, *forms)
        """Those that are alike in this run the same compiled code."""

    def __call__(
        self,
        x: Tensor,
        experts: Tensor,
        shares: Tensor,
        shared: SharedExpert | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        if "experts" in self._failed:
            return self.twin(x, experts, shares, shared, residual)
        height = matmul.tile_height(cover(experts.numel(), self.count))
        routes = routing.group(self._gpu, experts, self.count, height)
        inner = self._inner(rows_of(x), routes)
        results = x.new_empty(len(inner), self.width)
        matmul.multiply(self._gpu, self._downs, inner, results, self._down_bias, routes=routes)
        return _mixed(self._gpu, results, shares, shared, residual)

    def twin(
        self,
        x: Tensor,
        experts: Tensor,
        shares: Tensor,
        shared: SharedExpert | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        mixture = GroupedByExpert([partial(self._one, expert) for expert in range(self.count)])
        return mixture(x, experts, shares, shared, residual)

    def _inner(self, x: Tensor, routes: routing.Routes) -> Tensor:
        """activation(gate(x)) * up(x), with a row for each pair of a row and an expert."""
        inner = x.new_empty(len(routes.pairs), self._downs.inputs)
        multiply = partial(matmul.multiply, self._gpu, x=x, routes=routes)
        clamped = self._activation is None
        if len(self._gates_and_ups) == 1:
            (both,) = self._gates_and_ups
            multiply(both, out=inner, bias=self._joined_bias, activation=self._activation, gated=True, clamped=clamped)
            return inner
        gates, ups = self._gates_and_ups
        opening = torch.empty_like(inner)
        multiply(gates, out=opening, bias=self._gate_bias, activation=self._activation)
        combine = 0 if clamped else matmul.TIMES
        multiply(ups, out=inner, bias=self._up_bias, combine=combine, other=opening, clamped=clamped)
        return inner

    def _one(self, expert: int, x: Tensor) -> Tensor:
        def product(stacked: Planes, first: int, outputs: int, inputs: Tensor, biases: Tensor | None) -> Tensor:
            bias = None if biases is None else biases[expert].to(inputs.dtype)
            return F.linear(inputs, stacked.expand(slice(first, first + outputs), inputs.dtype), bias)

        inner = self._downs.inputs
        gates = self._gates_and_ups[0]
        ups = self._gates_and_ups[-1]
        gate = product(gates, expert * inner, inner, x, self._gate_bias)
        up = product(ups, len(ups) - (self.count - expert) * inner, inner, x, self._up_bias)
        if self._activation is None:
            activated = clamped_swiglu(torch.sigmoid, gate, up)
        else:
            activated = FUNCTIONS[self._activation](gate) * up
        return product(self._downs, expert * self.width, self.width, activated, self._down_bias)


class UngatedExperts(GroupedExperts):
    """Each is down(relu(up(x))²)."""

    def __init__(self, gpu: Gpu, failed: Container[str], count: int, ups: Planes, downs: Planes) -> None:
        super().__init__(gpu, failed, count, [ups], downs, "silu")  # Only the methods replaced here would activate.
        self._ups = ups

    def _inner(self, x: Tensor, routes: routing.Routes) -> Tensor:
        inner = x.new_empty(len(routes.pairs), self._downs.inputs)
        matmul.multiply(self._gpu, self._ups, x, inner, routes=routes)
        return squared_relu_(inner)

    def _one(self, expert: int, x: Tensor) -> Tensor:
        inner = self._downs.inputs
        up = self._ups.expand(slice(expert * inner, (expert + 1) * inner), x.dtype)
        down = self._downs.expand(slice(expert * self.width, (expert + 1) * self.width), x.dtype)
        return F.linear(squared_relu_(F.linear(x, up)), down)


def _mixed(gpu: Gpu, results: Tensor, shares: Tensor, shared: SharedExpert | None, residual: Tensor | None) -> Tensor:
    """What is absent is replaced by a tensor that is not read, so that all cases run the same compiled code."""
    rows, used = shares.shape
    size = results.shape[1]
    out = results.new_empty(rows, size)
    shared_result, shared_gate = shared or (out, out)
    width = min(padded(size), TILE // 4)
    height = TILE // 4 // width
    gpu.launch(
        _mix,
        (cover(rows, height), cover(size, width)),
        *(results, shares.contiguous(), rows, used),
        *(int(shared is not None), shared_result.contiguous(), shared_gate.contiguous()),
        *(int(residual is not None), out if residual is None else residual.contiguous(), out),
        SIZE=size,
        HEIGHT=height,
        WIDTH=width,
    )
    return out


@triton.jit(do_not_specialize=["rows", "used", "has_shared", "has_residual"])
def _mix(
    results: tl.tensor, shares: tl.tensor, rows: tl.tensor, used: tl.tensor,
    has_shared: tl.tensor, shared: tl.tensor, shared_gates: tl.tensor, has_residual: tl.tensor, residual: tl.tensor,
    out: tl.tensor, SIZE: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    row = (tl.program_id(0) * HEIGHT + tl.arange(0, HEIGHT)).to(tl.int64)[:, None]
    column = (tl.program_id(1) * WIDTH + tl.arange(0, WIDTH))[None, :]
    mask = (row < rows) & (column < SIZE)
    total = tl.zeros((HEIGHT, WIDTH), tl.float32)
    for place in range(used):
        pair = row * used + place
        share = tl.load(shares + pair, row < rows, 0.0)
        total += share * tl.load(results + pair * SIZE + column, mask, 0.0).to(tl.float32)
    if has_shared != 0:
        opening = sigmoid(tl.load(shared_gates + row, row < rows, 0.0).to(tl.float32))
        total += opening * tl.load(shared + row * SIZE + column, mask, 0.0).to(tl.float32)
    if has_residual != 0:
        total += tl.load(residual + row * SIZE + column, mask, 0.0).to(tl.float32)
    tl.store(out + row * SIZE + column, rounded(total, out), mask)
