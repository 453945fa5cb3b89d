"""What the device can do, and the share of it that prefill and decode reach."""

import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from benchmarks.gpu_check.report import Failed, Report, row
from benchmarks.gpu_check.runs import run, synchronize
from benchmarks.gpu_check.shapes import DELTA_SIZE, TAPS, Sizes, shape_of
from prefixq_engine.engine import Engine
from prefixq_engine.request import Request
from prefixq_engine.state.kinds import Recurrent
from prefixq_engine.tokens import as_tokens

PREFILL_TARGET, DECODE_TARGET = 0.6, 0.7


@dataclass(frozen=True)
class Rates:
    operations: float
    memory: float
    """Both a second."""


def measure(device: torch.device, small: bool) -> Rates:
    """Memory's rate is the better of reading and copying, which moves each byte twice."""
    side, size = (256, 1 << 24) if small else (8192, 1 << 31)
    # Zeros would draw less power than real numbers, and so run at a higher clock.
    left, right = torch.randn(2, side, side, dtype=torch.bfloat16, device=device)
    source, target = torch.randn(2, size // 4, device=device)

    def seconds(work: Callable[[], object], repeats: int = 2 if small else 50) -> float:
        times = []
        for _ in range(5):
            synchronize(device)
            start = time.perf_counter()
            for _ in range(repeats):
                work()
            synchronize(device)
            times.append((time.perf_counter() - start) / repeats)
        return statistics.median(times)

    memory = max(size / seconds(source.sum), 2 * size / seconds(lambda: target.copy_(source)))
    return Rates(2 * side**3 / seconds(lambda: torch.mm(left, right.T)), memory)


def prefill_operations(sizes: Sizes, length: int) -> float:
    """Of matrix products and causal attention, for one prompt."""
    blocks = shape_of(sizes).blocks
    matrices = [
        {name: _weights_a_row(sizes, shape) for name, shape in block.items() if len(shape) > 1} for block in blocks
    ]
    # Once the last layer has attended, only the last row goes on.
    once = sum(count for name, count in matrices[-1].items() if name.startswith(("attn_output", "ffn")))
    every_row = sum(sum(block.values()) for block in matrices) - once
    attention = _attending_layers(sizes) * sizes.heads * sizes.head_size * length**2
    return 2 * (every_row * length + once + sizes.vocabulary * sizes.width + attention)


def decode_bytes(engine: Engine, sizes: Sizes, batch: int, context: float) -> float:
    """The weights and the state that one step reads, if its rows choose their experts evenly and independently."""
    shapes = shape_of(sizes).tensors.values()
    looked_up = 0 if sizes.tied else sizes.vocabulary * sizes.width
    idle_share = (1 - sizes.used_experts / sizes.experts) ** batch
    idle = idle_share * sum(math.prod(shape) for shape in shapes if len(shape) == 3)
    unread = (looked_up + idle) / sum(map(math.prod, shapes))
    attending, heads = _attending_layers(sizes), 2 * sizes.key_heads
    token = attending * 2 * sizes.kv_heads * sizes.head_size * engine.backend.memory.key_dtype.itemsize
    recurrent = Recurrent(2 * heads * DELTA_SIZE, TAPS, heads, DELTA_SIZE, DELTA_SIZE).slot_bytes
    state = context * token + (sizes.layers - attending) * recurrent
    return engine.backend.weight_bytes * (1 - unread) + batch * state


def time_prefill(engine: Engine, sizes: Sizes, rates: Rates, batch: int, length: int, report: Report) -> None:
    seconds = run(engine, _unshared(sizes, batch, length, 1), report).seconds
    rate = batch * prefill_operations(sizes, length) / seconds
    speeds = round(batch * length / seconds), f"{rate / 1e12:.3g} TFLOP/s"
    row(f"prefill, {batch} prompts of {length:,}", *speeds, *_verdict(rate / rates.operations, PREFILL_TARGET))


def time_decode(engine: Engine, sizes: Sizes, rates: Rates, batch: int, length: int, report: Report) -> None:
    """The answers are long enough to go on together after the last prompt is in. Only those steps count."""
    steps = run(engine, _unshared(sizes, batch, length, length // 4), report).steps
    contexts = length + np.cumsum([decoded for _, _, decoded in steps]) / batch
    whole = [(step[0], context) for step, context in zip(steps, contexts, strict=True) if step[1:] == (batch, batch)]
    if not whole:
        raise Failed(f"the engine never decoded {batch} answers in one step")
    seconds, context = map(float, np.median(whole, 0))
    rate = decode_bytes(engine, sizes, batch, context) / seconds
    name = f"decode, batch {batch}, context {context:,.0f}"
    speed = f"{rate / 1e9:,.1f} GB/s"
    if sizes.routed:  # Rows that favour the same experts read fewer of them.
        row(name, round(batch / seconds), f"{speed} or less", f"{rate / rates.memory:.1%} or less", "none")
    else:
        row(name, round(batch / seconds), speed, *_verdict(rate / rates.memory, DECODE_TARGET))


def _weights_a_row(sizes: Sizes, shape: tuple[int, ...]) -> int:
    """Of a matrix, or of a stack of experts."""
    return math.prod(shape[-2:]) * (sizes.used_experts if len(shape) == 3 else 1)


def _attending_layers(sizes: Sizes) -> int:
    return sizes.layers // sizes.period if sizes.hybrid else sizes.layers


def _unshared(sizes: Sizes, batch: int, length: int, answer: int) -> list[Request]:
    prompts = np.random.default_rng(0).integers(2, sizes.vocabulary, (batch, length))
    return [Request(key, as_tokens(prompt), answer, ignore_eos=True, salt=None) for key, prompt in enumerate(prompts)]


def _verdict(share: float, target: float) -> tuple[str, str]:
    return f"{share:.1%}", f"{target:.0%}, {'met' if share >= target else 'missed'}"
