"""The kernels of the gated delta rule, as `reference/delta_rule.py` defines it.

A head's state is [KEY, VALUE], and its columns don't depend on each other. So an item of work is a slice of the state,
COLUMNS columns of one head, which one program takes through a single or through a whole chain. PADDED is KEY, padded
to a power of two.
"""

import triton
import triton.language as tl

from prefixq_engine.backends.cuda.chain_table import (
    count_chains,
    count_chunks,
    count_singles,
    read_chain,
    read_chunk,
    read_single,
    read_stage,
)
from prefixq_engine.backends.cuda.tiles import dot, rounded

DOUBLINGS = tl.constexpr(5)
CHUNK = tl.constexpr(1 << DOUBLINGS.value)
"""A chain's stages are taken so many rows at a time."""


@triton.jit
def advance_singles(
    table: tl.tensor, queries: tl.tensor, query_stride: tl.tensor, keys: tl.tensor, key_stride: tl.tensor,
    decays: tl.tensor, strengths: tl.tensor, values: tl.tensor, value_stride: tl.tensor,
    pool: tl.tensor, out: tl.tensor,
    HEADS: tl.constexpr, KEY: tl.constexpr, PADDED: tl.constexpr, VALUE: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    BLOCKS: tl.constexpr = (VALUE + COLUMNS - 1) // COLUMNS
    d = tl.arange(0, PADDED)[:, None]
    for item in range(tl.program_id(0), count_singles(table) * HEADS * BLOCKS, tl.num_programs(0)):
        row, source, target = read_single(table, item // (HEADS * BLOCKS))
        head = item // BLOCKS % HEADS
        column = item % BLOCKS * COLUMNS + tl.arange(0, COLUMNS)
        in_slot = (head * KEY + d) * VALUE + column[None, :]
        in_state = (d < KEY) & (column < VALUE)[None, :]

        state = tl.load(pool + source * (HEADS * KEY * VALUE) + in_slot, in_state, 0.0)  # [PADDED, COLUMNS]
        q = load_floats(queries + row * query_stride + head * KEY + d, d < KEY)  # [PADDED, 1]
        k = load_floats(keys + row * key_stride + head * KEY + d, d < KEY)
        v = load_floats(values + row * value_stride + head * VALUE + column, column < VALUE)  # [COLUMNS]
        decay = tl.load(decays + row * HEADS + head)
        strength = tl.load(strengths + row * HEADS + head)

        state *= tl.exp(decay)
        update = strength * (v - tl.sum(k * state, 0))
        state += k * update[None, :]
        read = tl.sum(q * state, 0)
        tl.store(out + (row * HEADS + head) * VALUE + column, rounded(read, out), column < VALUE)
        tl.debug_barrier()  # The target may be the source.
        tl.store(pool + target * (HEADS * KEY * VALUE) + in_slot, state, in_state)


@triton.jit
def solve_chunks(
    table: tl.tensor, queries: tl.tensor, query_stride: tl.tensor, keys: tl.tensor, key_stride: tl.tensor,
    decays: tl.tensor, strengths: tl.tensor, solved: tl.tensor,
    HEADS: tl.constexpr, KEY: tl.constexpr, PADDED: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """What doesn't involve the state, for all chunks side by side. An item of work is one head of one chunk.

    `solved` is [rows, HEADS, 2, CHUNK]: how a row's update mixes those of its chunk, and its scores for their keys.
    """
    lane = tl.arange(0, CHUNK)
    i = lane[:, None]
    j = lane[None, :]
    d = tl.arange(0, PADDED)[None, :]
    for item in range(tl.program_id(0), count_chunks(table) * HEADS, tl.num_programs(0)):
        first, rows = read_chunk(table, item // HEADS)
        head = item % HEADS
        row = first + lane
        is_row = lane < rows
        in_keys = is_row[:, None] & (d < KEY)
        q = tl.load(queries + row[:, None] * query_stride + head * KEY + d, in_keys, 0.0)  # [CHUNK, PADDED]
        k = tl.load(keys + row[:, None] * key_stride + head * KEY + d, in_keys, 0.0)
        strength = tl.load(strengths + row * HEADS + head, is_row, 0.0)  # [CHUNK]
        decayed = sum_decays(decays + row * HEADS + head, is_row)

        between = tl.exp(tl.minimum(decayed[:, None] - decayed[None, :], 0.0))  # From row j to row i.
        between = tl.where(i >= j, between, 0.0)
        system = tl.where(i > j, dot(k, tl.trans(k)) * between * strength[:, None], 0.0)
        mixing = _inverse(system, PRECISION) * strength[None, :]
        scores = dot(q, tl.trans(k)) * between

        at = solved + (row[:, None] * HEADS + head) * (2 * CHUNK) + j
        tl.store(at, mixing, is_row[:, None])
        tl.store(at + CHUNK, scores, is_row[:, None])


@triton.jit
def advance_chains(
    table: tl.tensor, queries: tl.tensor, query_stride: tl.tensor, keys: tl.tensor, key_stride: tl.tensor,
    decays: tl.tensor, solved: tl.tensor, values: tl.tensor, value_stride: tl.tensor,
    pool: tl.tensor, out: tl.tensor,
    HEADS: tl.constexpr, KEY: tl.constexpr, PADDED: tl.constexpr, VALUE: tl.constexpr, COLUMNS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """Takes the result of `solve_chunks`."""
    BLOCKS: tl.constexpr = (VALUE + COLUMNS - 1) // COLUMNS
    lane = tl.arange(0, CHUNK)
    d = tl.arange(0, PADDED)
    for item in range(tl.program_id(0), count_chains(table) * HEADS * BLOCKS, tl.num_programs(0)):
        first_line, stop_line = read_chain(table, item // (HEADS * BLOCKS))
        head = item // BLOCKS % HEADS
        column = (item % BLOCKS * COLUMNS + tl.arange(0, COLUMNS))[None, :]
        in_slot = (head * KEY + d[:, None]) * VALUE + column
        in_state = (d < KEY)[:, None] & (column < VALUE)
        for line in range(first_line, stop_line):
            first, rows, source, target = read_stage(table, line)
            state = tl.load(pool + source * (HEADS * KEY * VALUE) + in_slot, in_state, 0.0)  # [PADDED, COLUMNS]
            for start in range(0, rows, CHUNK):
                row = (first + start + lane)[:, None]
                is_row = start + lane < rows
                in_keys = is_row[:, None] & (d < KEY)[None, :]
                in_values = is_row[:, None] & (column < VALUE)
                decayed = sum_decays(decays + (first + start + lane) * HEADS + head, is_row)  # [CHUNK]
                since_start = tl.exp(decayed)[:, None]
                solution = solved + (row * HEADS + head) * (2 * CHUNK) + lane[None, :]

                k = load_floats(keys + row * key_stride + head * KEY + d[None, :], in_keys)  # [CHUNK, PADDED]
                v = load_floats(values + row * value_stride + head * VALUE + column, in_values)  # [CHUNK, COLUMNS]
                mixing = tl.load(solution, is_row[:, None], 0.0)  # [CHUNK, CHUNK]
                missed = v - dot(k, state, None, PRECISION) * since_start
                updates = dot(mixing, missed, None, PRECISION)

                q = load_floats(queries + row * query_stride + head * KEY + d[None, :], in_keys)
                scores = tl.load(solution + CHUNK, is_row[:, None], 0.0)
                read = dot(q, state, None, PRECISION) * since_start
                read = dot(scores, updates, read, PRECISION)
                tl.store(out + (row * HEADS + head) * VALUE + column, rounded(read, out), in_values)

                at_end = tl.sum(tl.where(lane == CHUNK - 1, decayed, 0.0), 0)
                updates *= tl.exp(at_end - decayed)[:, None]
                state = dot(tl.trans(k), updates, state * tl.exp(at_end), PRECISION)
            tl.debug_barrier()  # The target may be the source.
            tl.store(pool + target * (HEADS * KEY * VALUE) + in_slot, state, in_state)
            tl.debug_barrier()  # The next stage may read it.


@triton.jit
def load_floats(at: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(at, mask, 0.0).to(tl.float32)


@triton.jit
def sum_decays(decays: tl.tensor, is_row: tl.tensor) -> tl.tensor:
    """The log-decay from the chunk's start up to each row. Below -40 it is lost anyway, and would cost precision."""
    return tl.cumsum(tl.maximum(tl.load(decays, is_row, 0.0), -40.0), 0)


@triton.jit
def _inverse(system: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """That of 1 + system, from those of its diagonal blocks, which double in size. A power series would cancel."""
    i = tl.arange(0, CHUNK)[:, None]
    j = tl.arange(0, CHUNK)[None, :]
    inverse = tl.where(i == j, 1.0, tl.where(i ^ j == 1, -system, 0.0))
    for level in tl.static_range(1, DOUBLINGS):
        corner = tl.where((i ^ j) >> level == 1, system, 0.0)
        inverse -= dot(inverse, dot(corner, inverse, None, PRECISION), None, PRECISION)
    return inverse
