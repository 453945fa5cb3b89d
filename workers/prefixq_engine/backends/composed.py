"""Operations that are composed of a backend's simpler ones. A backend may have one kernel for each instead."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from prefixq_engine.backends.operations import (
    CLAMP_LIMIT,
    CLAMPED_SLOPE,
    DeltaInputs,
    DeltaWeights,
    Function,
    Linear,
    Mixture,
    Norm,
    Routing,
    SharedExpert,
    SigmoidScores,
)


class Primitives(Protocol):
    """What they need of a `Backend`."""

    device: torch.device

    def rms_norm(self, weight: Tensor, epsilon: float) -> Norm: ...

    def activate(self, x: Tensor, function: Function) -> Tensor: ...

    def sum_rows(self, x: Tensor) -> Tensor: ...

    def softmax(self, x: Tensor) -> Tensor: ...

    def top_k(self, x: Tensor, k: int) -> tuple[Tensor, Tensor]: ...


def gate(backend: Primitives, function: Function, x: Tensor, gates: Tensor) -> Tensor:
    """A `Gating`."""
    return x * backend.activate(gates, function)


def clamped_swiglu(sigmoid: Callable[[Tensor], Tensor], gates: Tensor, ups: Tensor) -> Tensor:
    """gpt-oss's activation: a steeper SiLU of the gates, times the ups plus one. Both are clamped first."""
    gates = gates.clamp(max=CLAMP_LIMIT)
    ups = ups.clamp(-CLAMP_LIMIT, CLAMP_LIMIT).add_(1)
    return sigmoid(gates * CLAMPED_SLOPE).mul_(gates).mul_(ups)


def squared_relu_(x: Tensor) -> Tensor:
    """In place. It rounds only in one multiplication, so torch serves every backend."""
    return x.relu_().mul_(x)


def gated_norm(norm: Norm, gates: Linear, heads: Tensor, x: Tensor) -> Tensor:
    """A `GatedNorm`."""
    return gates.activated(x, "silu").mul_(norm(heads).flatten(1))


def route(backend: Primitives, used: int, scales: Tensor | None, scores: Tensor) -> tuple[Tensor, Tensor]:
    """A `Routing`."""
    best, experts = backend.top_k(scores, used)
    shares = backend.softmax(best.float())  # [rows, used]
    if scales is not None:
        shares = shares * scales[experts]
    return experts, shares


def route_by_sigmoid(
    backend: Primitives, used: int, scales: Tensor, rule: SigmoidScores, scores: Tensor
) -> tuple[Tensor, Tensor]:
    """A `Routing`."""
    sigmoids = backend.activate(scores.float(), "sigmoid")  # [rows, count]
    _, experts = backend.top_k(sigmoids + rule.biases, used)
    shares = sigmoids.gather(1, experts)  # [rows, used]
    if rule.epsilon is not None:
        shares = shares / (backend.sum_rows(shares) + rule.epsilon)[:, None]
    return experts, shares * scales[experts]


def route_and_mix(
    routing: Routing,
    mixture: Mixture,
    x: Tensor,
    scores: Tensor,
    shared: SharedExpert | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """A `RoutedMixture`."""
    experts, shares = routing(scores)
    return mixture(x, experts, shares, shared, residual)


class DeltaPreparation:
    """A `PrepareDelta`."""

    def __init__(self, backend: Primitives, weights: DeltaWeights) -> None:
        self._backend = backend
        self._weights = weights.to(backend.device)
        # These give queries the length 1 / sqrt(size), and keys 1. A plain RMS norm would give both sqrt(size).
        size = weights.key_size
        gains = torch.tensor([1 / size, size**-0.5]).repeat_interleave(weights.key_heads)  # [2 * key_heads]
        self._norm = backend.rms_norm(gains[:, None].expand(-1, size), weights.epsilon / size)

    def __call__(self, convolved: Tensor, rates: Tensor) -> DeltaInputs:
        weights = self._weights
        activate = self._backend.activate
        rows = len(convolved)
        qk_channels = 2 * weights.key_heads * weights.key_size

        qkv = activate(convolved, "silu")  # [rows, channels]
        qk = qkv[:, :qk_channels].view(rows, -1, weights.key_size)  # [rows, 2 * key_heads, key_size]
        qk = self._norm(qk).view(rows, 2, -1, weights.key_size)
        if weights.heads > weights.key_heads:
            qk = qk.index_select(2, weights.key_head_of)  # [rows, 2, heads, key_size]
        values = qkv[:, qk_channels:].view(rows, weights.heads, -1)  # [rows, heads, value_size]

        strength, decay = rates.float().chunk(2, -1)  # Each [rows, heads]
        decay = activate(decay + weights.decay_bias, "softplus") * weights.decay_scale
        return DeltaInputs(qk[:, 0], qk[:, 1], values, decay, activate(strength, "sigmoid"))
