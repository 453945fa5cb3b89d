"""Runs a backend's operations beside their plain twins, on made-up numbers. Each raises `Disagreement`."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from prefixq_engine.backends.reference.attention_plan import in_tree_order
from prefixq_engine.backends.reference.backend import Backend
from prefixq_engine.backends.reference.linear import Linear, PlainLinear
from prefixq_engine.backends.reference.rows import FUNCTIONS, RMSNorm, rotate_
from prefixq_engine.cache.budget import MemoryNeeds, PoolSizes
from prefixq_engine.cache.prefix_cache import PrefixCache
from prefixq_engine.scheduling.scheduler import Scheduler
from prefixq_engine.scheduling.sequence import Piece, Sequence
from prefixq_engine.settings import StepLimits
from prefixq_engine.state.key_values import KeyValuePool, PlainKeyValueStep
from prefixq_engine.state.kinds import KeyValues, Recurrent
from prefixq_engine.state.recurrent import RecurrentPool, RecurrentStep
from prefixq_engine.tokens import as_tokens

TOLERANCE = 0.03
"""Of a row's length. Rounding to 8 bits or to bfloat16 takes about a hundredth, and a wrong index far more."""
SLOTS, STATES = 800, 8


class Disagreement(Exception):
    pass


def agree(result: Tensor, expected: Tensor, tolerance: float = TOLERANCE) -> None:
    result, expected = (each.to(expected.device, torch.float32).flatten(1) for each in (result, expected))
    lengths = expected.norm(dim=1)
    error = float(((result - expected).norm(dim=1) / (lengths + 0.1 * lengths.mean() + 1e-30)).max())
    if not error <= tolerance:
        raise Disagreement(f"it is off by {error:.2g} of its twin's result")


def made_up(backend: Backend, *shape: int, seed: int = 0) -> tuple[Tensor, Tensor]:
    """The same numbers as the backend takes them, and in float32 on the host."""
    x = torch.from_numpy(np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)).bfloat16().float()
    return backend.place(x.clone()), x


def check_linear(backend: Backend, linear: Linear, weight: Tensor, rows: int, bias: Tensor | None = None) -> None:
    plain, (x, exact) = PlainLinear(weight, bias), made_up(backend, rows, weight.shape[1])
    agree(linear(x), expected := plain(exact))
    other = expected.flip(1).bfloat16().float()
    agree(linear.plus(x, backend.place(other)), expected + other)
    agree(linear.times(x, backend.place(other)), expected * other)
    agree(linear.activated(x, "silu"), F.silu(expected))
    agree(linear.activated(x, "gelu"), F.gelu(expected, approximate="tanh"))


def check_norm(backend: Backend, *shape: int) -> None:
    weight, (x, exact) = made_up(backend, *shape)[1], made_up(backend, 5, *shape)
    agree(backend.rms_norm(weight, 0.1)(x), RMSNorm(weight, 0.1)(exact))


def check_rotation(backend: Backend, heads: int, size: int, pairs: int) -> None:
    (x, exact), turns = made_up(backend, 5, heads + 1, size), made_up(backend, 5, pairs, 2)[1]
    backend.rotate_(x[:, :heads], turns.to(backend.device))
    rotate_(exact[:, :heads], turns)
    agree(x, exact)


def check_functions(backend: Backend, tolerance: float = 1e-5) -> None:
    """The elementwise functions, sums and rankings."""
    twin, x = Backend(), made_up(backend, 5, 70)[1] * 4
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
    kind = replace(kind, window=kind.window and min(kind.window, 120))  # So that it is passed.
    pool, plain = KeyValuePool(kind, SLOTS, backend.memory), KeyValuePool(kind, SLOTS)
    for seed, planned in enumerate(_steps(MemoryNeeds(1, int(kind.rolls), kind.window), SLOTS * kind.rolls)):
        pieces, rows = in_tree_order(planned), sum(piece.rows for piece in planned)
        parts = [kind.heads, kind.kv_heads, kind.kv_heads]
        given, exact = (torch.split(x, parts, 1) for x in made_up(backend, rows, sum(parts), kind.head_size, seed=seed))
        step, scale = backend.attention_step(kind, SLOTS, pieces, backend.staging), 2 * kind.head_size**-0.5
        step.write(pool, *given[1:])
        (twin := PlainKeyValueStep(kind, SLOTS, pieces)).write(plain, *exact[1:])
        agree(step.attend(pool, given[0], scale), twin.attend(plain, exact[0], scale), tolerance)


def check_recurrence(backend: Backend, kind: Recurrent, tolerance: float = TOLERANCE) -> None:
    pool, plain = RecurrentPool(kind, STATES, backend.memory), RecurrentPool(kind, STATES)
    taps = made_up(backend, kind.taps, kind.channels)
    for seed, pieces in enumerate(_steps(MemoryNeeds(1, 1), STATES)):
        *firsts, rows = np.cumsum([0, *(piece.rows for piece in pieces)]).tolist()
        placed, numbers = list(zip(pieces, firsts, strict=True)), partial(made_up, backend, rows, seed=seed)
        step, twin = backend.recurrent_step(kind, STATES, placed, backend.staging), RecurrentStep(kind, STATES, placed)
        x, exact = numbers(kind.channels)
        agree(step.convolve(pool, x, taps[0]), twin.convolve(plain, exact, taps[1]), tolerance)
        vectors = [
            *F.normalize(numbers(2, kind.heads, kind.key_size)[1] + 1, dim=-1).unbind(1),
            numbers(kind.heads, kind.value_size)[1],
        ]
        decay, strength = numbers(2, kind.heads)[1].unbind(1)
        rates, given = [-0.1 * decay**4, strength.sigmoid()], list(map(backend.place, vectors))
        result = step.delta_rule(pool, *given, *(rate.to(backend.device) for rate in rates))
        agree(result, twin.delta_rule(plain, *(each.cpu().float() for each in given), *rates), tolerance)


def _steps(needs: MemoryNeeds, rolling: int) -> Iterator[list[Piece]]:
    """Prompts that fork, in two chunks, beside one that shares nothing, and then their answers."""
    scheduler = Scheduler(PrefixCache(needs, PoolSizes(SLOTS, rolling)), StepLimits(prefill_tokens=130))
    prompts = [[0] * 3, *([1] * 150 + [key] * length for key, length in enumerate((1, 2, 19), 2))]
    scheduler.add(Sequence(key, as_tokens(prompt), 4) for key, prompt in enumerate(prompts))
    for _ in range(3):
        yield (pieces := scheduler.plan())
        for piece in pieces:
            if piece.samples:
                piece.sequence.append(7)
