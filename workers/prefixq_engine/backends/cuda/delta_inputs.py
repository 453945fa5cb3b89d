"""All that lies between a DeltaNet's convolution and its delta rule, in one kernel."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from prefixq_engine.backends.cuda.gating import sigmoid
from prefixq_engine.backends.cuda.gpu import Gpu
from prefixq_engine.backends.cuda.tiles import TILE, cover, padded, rounded
from prefixq_engine.backends.operations import DeltaInputs, DeltaWeights


def prepare(gpu: Gpu, weights: DeltaWeights, convolved: Tensor, rates: Tensor) -> DeltaInputs:
    """A `PrepareDelta`. The weights are on the GPU."""
    rows = len(convolved)
    heads = weights.heads
    inputs = DeltaInputs(
        queries=convolved.new_empty(rows, heads, weights.key_size),
        keys=convolved.new_empty(rows, heads, weights.key_size),
        values=convolved.new_empty(rows, heads, weights.value_size),
        decay=convolved.new_empty(rows, heads, dtype=torch.float32),
        strength=convolved.new_empty(rows, heads, dtype=torch.float32),
    )
    size = padded(max(weights.key_size, weights.value_size))
    lines = max(1, TILE // 2 // size)
    gpu.launch(
        _prepare,
        (cover(rows * heads, lines),),
        *(convolved.contiguous(), rates.contiguous(), rows * heads),
        *(weights.key_head_of, weights.decay_bias, weights.decay_scale, weights.epsilon),
        *inputs,
        KEY_HEADS=weights.key_heads,
        HEADS=heads,
        KEY=weights.key_size,
        VALUE=weights.value_size,
        PADDED=size,
        LINES=lines,
    )
    return inputs


@triton.jit(do_not_specialize=["lines"])
def _prepare(
    convolved: tl.tensor, rates: tl.tensor, lines: tl.tensor,
    key_head_of: tl.tensor, decay_bias: tl.tensor, decay_scale: tl.tensor, epsilon: tl.tensor,
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor, decays: tl.tensor, strengths: tl.tensor,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr,
    PADDED: tl.constexpr, LINES: tl.constexpr,
) -> None:  # fmt: skip
    """A line is one value head of one row."""
    line = (tl.program_id(0) * LINES + tl.arange(0, LINES)).to(tl.int64)[:, None]
    d = tl.arange(0, PADDED)[None, :]
    is_line = line < lines
    row = line // HEADS
    head = line % HEADS
    channels = convolved + row * (2 * KEY_HEADS * KEY + HEADS * VALUE) + d

    in_key = is_line & (d < KEY)
    query_at = channels + tl.load(key_head_of + head) * KEY
    q = _unit(_silu(query_at, in_key), epsilon) * KEY**-0.5  # [LINES, PADDED]
    k = _unit(_silu(query_at + KEY_HEADS * KEY, in_key), epsilon)
    tl.store(queries + line * KEY + d, rounded(q, queries), in_key)
    tl.store(keys + line * KEY + d, rounded(k, keys), in_key)

    in_value = is_line & (d < VALUE)
    v = _silu(channels + 2 * KEY_HEADS * KEY + head * VALUE, in_value)
    tl.store(values + line * VALUE + d, rounded(v, values), in_value)

    strength_at = rates + row * 2 * HEADS + head
    strength = tl.load(strength_at, is_line, 0.0).to(tl.float32)
    rate = tl.load(strength_at + HEADS, is_line, 0.0).to(tl.float32) + tl.load(decay_bias + head)
    tl.store(strengths + line, sigmoid(strength), is_line)
    tl.store(decays + line, _softplus(rate) * tl.load(decay_scale + head), is_line)


@triton.jit
def _silu(at: tl.tensor, mask: tl.tensor) -> tl.tensor:
    x = tl.load(at, mask, 0.0).to(tl.float32)
    return x * sigmoid(x)


@triton.jit
def _unit(x: tl.tensor, epsilon: tl.tensor) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x, 1) + epsilon)[:, None]


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    """A head with a long memory has a tiny result, which adding it to one would lose. A series then gives the log."""
    small = tl.exp(-tl.abs(x))
    logarithm = tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
    return tl.where(x > 0, x, 0.0) + logarithm
