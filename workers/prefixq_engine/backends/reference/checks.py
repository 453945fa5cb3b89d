"""Runs a backend's operations beside their plain twins, on made-up numbers. Each check raises `Disagreement`."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import get_args

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from prefixq_engine.backends.interface import Backend
from prefixq_engine.backends.operations import DeltaWeights, GateFunction, Linear, SigmoidScores
from prefixq_engine.backends.reference.attention import PlainAttention, TorchAttentionStep
from prefixq_engine.backends.reference.backend import ReferenceBackend
from prefixq_engine.backends.reference.linear import PlainLinear
from prefixq_engine.backends.reference.recurrence import TorchRecurrentStep
from prefixq_engine.backends.reference.rows import FUNCTIONS, RMSNorm, rotate_
from prefixq_engine.scheduling.dry_run import DryRun
from prefixq_engine.scheduling.layout import Layout
from prefixq_engine.state.kinds import KeyValues, Recurrent, StateKind, StateSpace, total_needs
from prefixq_engine.state.memory import Memory
from prefixq_engine.state.pools import KeyValuePool, RecurrentPool

TOLERANCE = 0.03
"""Of a row's length. Rounding to 8 bits or to bfloat16 takes about a hundredth, and a wrong index far more."""
PROMPTS = [[0] * 3, *([1] * 150 + [token] * length for token, length in ((2, 1), (3, 2), (4, 19)))]
"""Some that fork, beside one that shares nothing."""


class Disagreement(Exception):
    """A kernel's result is not what it should be."""


def agree(result: Tensor, expected: Tensor, tolerance: float = TOLERANCE) -> None:
    """Each row may be off by `tolerance` of its length. Short rows get a little of the mean length on top."""
    expected = expected.float().flatten(1)
    result = result.to(expected.device, torch.float32).flatten(1)
    lengths = expected.norm(dim=1)
    errors = (result - expected).norm(dim=1) / (lengths + 0.1 * lengths.mean() + 1e-30)
    error = float(errors.max())
    if not error <= tolerance:  # Written so that NaN fails.
        raise Disagreement(f"it is off by {error:.2g} of its twin's result")


def made_up(*shape: int, seed: int = 0) -> Tensor:
    """Normally distributed numbers on the host, which every backend's type holds exactly."""
    numbers = np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)
    return torch.from_numpy(numbers).bfloat16().float()


def check_linear(backend: Backend, linear: Linear, weight: Tensor, rows: int, bias: Tensor | None = None) -> None:
    """`weight` and `bias` are those of `linear`, in float32."""
    x = made_up(rows, weight.shape[1])
    expected = PlainLinear(weight, bias)(x)
    other = expected.flip(1).bfloat16().float()
    given = backend.place(x)
    agree(linear(given), expected)
    agree(linear.plus(given, backend.place(other)), expected + other)
    agree(linear.times(given, backend.place(other)), expected * other)
    agree(linear.activated(given, "silu"), FUNCTIONS["silu"](expected))
    agree(linear.activated(given, "gelu"), FUNCTIONS["gelu"](expected))


def check_norm(backend: Backend, *shape: int) -> None:
    weight = made_up(*shape)
    x = made_up(5, *shape)
    agree(backend.rms_norm(weight, 0.1)(backend.place(x)), RMSNorm(weight, 0.1)(x))


def check_gated_norm(backend: Backend, size: int, tolerance: float = TOLERANCE) -> None:
    weight = made_up(size)
    heads = made_up(5, 3, size)
    x = made_up(5, 16)
    gates = made_up(3 * size, 16) / 4
    expected = ReferenceBackend().gated_rms_norm(weight, 0.1, PlainLinear(gates, None))(heads, x)
    norm = backend.gated_rms_norm(weight, 0.1, PlainLinear(backend.place(gates), None))
    agree(norm(backend.place(heads), backend.place(x)), expected, tolerance)


def check_gating(backend: Backend, size: int, tolerance: float = TOLERANCE) -> None:
    both = made_up(5, 2 * size)
    gates, x = both.chunk(2, 1)
    placed_gates, placed = backend.place(both).chunk(2, 1)
    for function in get_args(GateFunction):
        agree(backend.gating(function, size)(placed, placed_gates), x * FUNCTIONS[function](gates), tolerance)


def check_routing(backend: Backend, count: int, used: int, *, scaled: bool) -> None:
    """The best scores of a row all differ, since either of two equal ones may be chosen."""
    scores = made_up(37, count).argsort(1) / -8
    scales = made_up(count).exp() if scaled else None
    experts, shares = backend.routing(count, used, scales)(backend.place(scores))
    expected_experts, expected_shares = ReferenceBackend().routing(count, used, scales)(scores)
    agree(experts, expected_experts, 0)
    agree(shares, expected_shares, 1e-4)


def check_sigmoid_routing(backend: Backend, count: int, used: int, epsilon: float | None) -> None:
    """The scores have two values, and the biases lie too far apart for rounding to change a ranking."""
    scores = made_up(37, count).sign()
    rule = SigmoidScores(made_up(count).argsort() / 64, epsilon)
    scales = made_up(count).exp()
    experts, shares = backend.sigmoid_routing(used, scales, rule)(backend.place(scores))
    expected_experts, expected_shares = ReferenceBackend().sigmoid_routing(used, scales, rule)(scores)
    agree(experts, expected_experts, 0)
    agree(shares, expected_shares, 1e-4)


def check_delta_preparation(
    backend: Backend, key_heads: int, heads: int, key_size: int, value_size: int, tolerance: float = TOLERANCE
) -> None:
    decay_bias, decay_scale = made_up(2, heads)
    key_head_of = torch.from_numpy(np.arange(heads) % key_heads)
    weights = DeltaWeights(key_heads, key_size, value_size, 0.1, key_head_of, 4 * decay_bias, -decay_scale.exp())
    convolved = made_up(5, 2 * key_heads * key_size + heads * value_size)
    rates = made_up(5, 2 * heads)
    results = backend.delta_preparation(weights)(backend.place(convolved), backend.place(rates))
    for result, expected in zip(results, ReferenceBackend().delta_preparation(weights)(convolved, rates), strict=True):
        agree(result, expected, tolerance)


def check_rotation(backend: Backend, heads: int, size: int, pairs: int) -> None:
    """The rows have one head more, which must stay as it is."""
    expected = made_up(5, heads + 1, size)
    result = backend.place(expected.clone())
    rotations = made_up(5, pairs, 2)
    backend.rotate_(result[:, :heads], rotations.to(backend.device))
    rotate_(expected[:, :heads], rotations)
    agree(result, expected)


def check_functions(backend: Backend, tolerance: float = 1e-5) -> None:
    """The elementwise functions, sums and rankings of a backend on the host."""
    twin = ReferenceBackend()
    x = made_up(5, 70) * 4
    for function in FUNCTIONS:
        agree(backend.activate(x, function), twin.activate(x, function), tolerance)
    agree(backend.layer_norm(x[0], 0.1)(x + 3), twin.layer_norm(x[0], 0.1)(x + 3), tolerance)
    agree(backend.cos_sin(x * 9999), twin.cos_sin(x * 9999), tolerance)
    agree(backend.sum_rows(x.abs())[:, None], twin.sum_rows(x.abs())[:, None], tolerance)
    agree(backend.softmax(x), twin.softmax(x), tolerance)
    agree(backend.log_softmax(x), twin.log_softmax(x), tolerance)
    values, indices = backend.top_k(x, 9)
    agree(values, twin.top_k(x, 9)[0], 0)
    agree(x.gather(1, indices), values, 0)


def check_attention(backend: Backend, kind: KeyValues, tolerance: float = TOLERANCE) -> None:
    if kind.window:
        kind = replace(kind, window=min(kind.window, 120))  # So that the prompts pass it.
    slots, plans = _plans(kind)
    pool = KeyValuePool(kind, slots, backend.memory)
    twin_pool = KeyValuePool(kind, slots, Memory())
    head_counts = [kind.heads, kind.kv_heads, kind.kv_heads]
    scale = 2 * kind.head_size**-0.5
    for seed, layout in enumerate(plans):
        heads = made_up(layout.rows, sum(head_counts), kind.head_size, seed=seed)
        # One step has sinks, which weigh about as much as its keys.
        sinks = 7 + made_up(kind.heads) if seed == 1 else None

        step = backend.attention_step(kind, slots, layout, backend.staging)
        queries, keys, values = torch.split(backend.place(heads), head_counts, 1)
        step.write(pool, keys, values)
        result = step.attend(pool, queries, scale, None if sinks is None else sinks.to(backend.device))

        twin = TorchAttentionStep(kind, slots, layout, PlainAttention(layout.pieces, kind.window))
        queries, keys, values = torch.split(heads, head_counts, 1)
        twin.write(twin_pool, keys, values)
        agree(result, twin.attend(twin_pool, queries, scale, sinks), tolerance)


def check_recurrence(backend: Backend, kind: Recurrent, tolerance: float = TOLERANCE) -> None:
    slots, plans = _plans(kind)
    pool = RecurrentPool(kind, slots, backend.memory)
    twin_pool = RecurrentPool(kind, slots, Memory())
    taps = made_up(kind.taps, kind.channels)
    for seed, layout in enumerate(plans):
        rows = layout.rows
        stages = layout.recurrent_stages(zero_slot=slots)
        step = backend.recurrent_step(kind, stages, backend.staging)
        twin = TorchRecurrentStep(kind, stages)

        x = made_up(rows, kind.channels, seed=seed)
        agree(step.convolve(pool, backend.place(x), backend.place(taps)), twin.convolve(twin_pool, x, taps), tolerance)
        if not kind.heads:
            continue

        key_heads = kind.groups if isinstance(kind, StateSpace) else kind.heads
        unit_vectors = F.normalize(made_up(rows, 2, key_heads, kind.key_size, seed=seed) + 1, dim=-1)
        queries, keys = backend.place(unit_vectors).unbind(1)
        values = backend.place(made_up(rows, kind.heads, kind.value_size, seed=seed))
        rates = made_up(rows, 2, kind.heads, seed=seed)
        decay = (-0.1 * rates[:, 0] ** 4).to(backend.device)
        strength = rates[:, 1].sigmoid().to(backend.device)
        inputs = (queries, keys, values, decay, strength)
        on_host = [each.cpu().float() for each in inputs]
        if isinstance(kind, StateSpace):
            agree(step.selective_scan(pool, *inputs), twin.selective_scan(twin_pool, *on_host), tolerance)
        else:
            agree(step.delta_rule(pool, *inputs), twin.delta_rule(twin_pool, *on_host), tolerance)


def _plans(kind: StateKind) -> tuple[int, Iterator[Layout]]:
    """The slots of a layer's pool, and three steps: the prompts in two chunks, and then their answers."""
    run = DryRun(total_needs([kind]), PROMPTS, step_tokens=130, max_tokens=4, shared=True)
    return run.sizes.rolling if kind.rolls else run.sizes.tokens, islice(run, 3)
