"""The kernel of a recurrent layer's causal convolution. Its state, the tail, is the last inputs of each channel."""

import triton
import triton.language as tl

from prefixq_engine.backends.cuda.chain_table import count_chains, count_singles, read_chain, read_single, read_stage
from prefixq_engine.backends.cuda.tiles import rounded

CHAIN_ROWS = tl.constexpr(32)
"""A chain's stages are taken so many rows at a time."""


@triton.jit
def convolve(
    table: tl.tensor, x: tl.tensor, stride: tl.tensor, taps: tl.tensor, tails: tl.tensor, out: tl.tensor,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr, TAIL: tl.constexpr,
    CHAIN_CHANNELS: tl.constexpr, SINGLE_CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    """An item of work is a block of channels of one chain or single. TAIL is TAPS - 1, padded to a power of two."""
    CHAIN_BLOCKS: tl.constexpr = (CHANNELS + CHAIN_CHANNELS - 1) // CHAIN_CHANNELS
    for item in range(tl.program_id(0), count_chains(table) * CHAIN_BLOCKS, tl.num_programs(0)):
        first_line, stop_line = read_chain(table, item // CHAIN_BLOCKS)
        channel = item % CHAIN_BLOCKS * CHAIN_CHANNELS + tl.arange(0, CHAIN_CHANNELS)
        for line in range(first_line, stop_line):
            first, rows, source, target = read_stage(table, line)
            _stage(x, stride, taps, tails, out, first, rows, source, target, channel, CHANNELS, TAPS, TAIL, CHAIN_ROWS)
            tl.debug_barrier()  # The next stage may read the tail that this one wrote.

    SINGLE_BLOCKS: tl.constexpr = (CHANNELS + SINGLE_CHANNELS - 1) // SINGLE_CHANNELS
    for item in range(tl.program_id(0), count_singles(table) * SINGLE_BLOCKS, tl.num_programs(0)):
        row, source, target = read_single(table, item // SINGLE_BLOCKS)
        channel = item % SINGLE_BLOCKS * SINGLE_CHANNELS + tl.arange(0, SINGLE_CHANNELS)
        _stage(x, stride, taps, tails, out, row, 1, source, target, channel, CHANNELS, TAPS, TAIL, 1)


@triton.jit
def _stage(
    x: tl.tensor, stride: tl.tensor, taps: tl.tensor, tails: tl.tensor, out: tl.tensor,
    first: tl.tensor, rows: tl.tensor, source: tl.tensor, target: tl.tensor, channels: tl.tensor,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr, TAIL: tl.constexpr, HEIGHT: tl.constexpr,
) -> None:  # fmt: skip
    """Convolves those channels of one stage, HEIGHT rows at a time, and writes their new tail."""
    channel = channels[None, :]
    is_channel = channel < CHANNELS
    inputs = x + first * stride + channel
    tail_end = tails + (source + 1) * (TAPS - 1) * CHANNELS + channel
    for start in range(0, rows, HEIGHT):
        row = (start + tl.arange(0, HEIGHT))[:, None]
        mask = (row < rows) & is_channel
        total = tl.zeros((HEIGHT, channels.shape[0]), tl.float32)
        for tap in tl.static_range(TAPS):
            weight = tl.load(taps + tap * CHANNELS + channel, is_channel, 0.0).to(tl.float32)
            total += weight * _read(inputs, stride, tail_end, row + tap - (TAPS - 1), mask, CHANNELS)
        tl.store(out + (first + row) * CHANNELS + channel, rounded(total, out), mask)

    place = tl.arange(0, TAIL)[:, None]
    in_tail = (place < TAPS - 1) & is_channel
    tail = _read(inputs, stride, tail_end, rows - (TAPS - 1) + place, in_tail, CHANNELS)  # [TAIL, channels]
    tl.debug_barrier()  # The target may be the source.
    tl.store(tails + (target * (TAPS - 1) + place) * CHANNELS + channel, tail, in_tail)


@triton.jit
def _read(
    inputs: tl.tensor, stride: tl.tensor, tail_end: tl.tensor, row: tl.tensor, mask: tl.tensor, CHANNELS: tl.constexpr
) -> tl.tensor:
    """Rows count from the stage's first. Those before it come from the tail."""
    own = tl.load(inputs + row * stride, mask & (row >= 0), 0.0).to(tl.float32)
    earlier = tl.load(tail_end + row * CHANNELS, mask & (row < 0), 0.0)
    return own + earlier
