"""The kernels of Mamba-2's scan, as `reference/selective_scan.py` defines it.

The work is divided as in `delta_rule.py`: an item is COLUMNS columns of one head's state, [KEY, VALUE], which one
program takes through a single or through a whole chain. SHARING neighbouring heads have the same queries and keys.
"""

import triton
import triton.language as tl

from prefixq_engine.backends.cuda.chain_table import count_chains, count_singles, read_chain, read_single, read_stage
from prefixq_engine.backends.cuda.delta_rule import CHUNK, load_floats, sum_decays
from prefixq_engine.backends.cuda.tiles import dot, rounded


@triton.jit
def scan_singles(
    table: tl.tensor, queries: tl.tensor, query_stride: tl.tensor, keys: tl.tensor, key_stride: tl.tensor,
    values: tl.tensor, value_stride: tl.tensor, decays: tl.tensor, strengths: tl.tensor,
    pool: tl.tensor, out: tl.tensor,
    HEADS: tl.constexpr, SHARING: tl.constexpr, KEY: tl.constexpr, PADDED: tl.constexpr, VALUE: tl.constexpr,
    COLUMNS: tl.constexpr,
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
        q = load_floats(queries + row * query_stride + head // SHARING * KEY + d, d < KEY)  # [PADDED, 1]
        k = load_floats(keys + row * key_stride + head // SHARING * KEY + d, d < KEY)
        v = load_floats(values + row * value_stride + head * VALUE + column, column < VALUE)  # [COLUMNS]
        decay = tl.load(decays + row * HEADS + head)
        strength = tl.load(strengths + row * HEADS + head)

        state = state * tl.exp(decay) + k * (strength * v)[None, :]
        read = tl.sum(q * state, 0)
        tl.store(out + (row * HEADS + head) * VALUE + column, rounded(read, out), column < VALUE)
        tl.debug_barrier()  # The target may be the source.
        tl.store(pool + target * (HEADS * KEY * VALUE) + in_slot, state, in_state)


@triton.jit
def scan_chains(
    table: tl.tensor, queries: tl.tensor, query_stride: tl.tensor, keys: tl.tensor, key_stride: tl.tensor,
    values: tl.tensor, value_stride: tl.tensor, decays: tl.tensor, strengths: tl.tensor,
    pool: tl.tensor, out: tl.tensor,
    HEADS: tl.constexpr, SHARING: tl.constexpr, KEY: tl.constexpr, PADDED: tl.constexpr, VALUE: tl.constexpr,
    COLUMNS: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    BLOCKS: tl.constexpr = (VALUE + COLUMNS - 1) // COLUMNS
    lane = tl.arange(0, CHUNK)
    d = tl.arange(0, PADDED)
    for item in range(tl.program_id(0), count_chains(table) * HEADS * BLOCKS, tl.num_programs(0)):
        first_line, stop_line = read_chain(table, item // (HEADS * BLOCKS))
        head = item // BLOCKS % HEADS
        column = (item % BLOCKS * COLUMNS + tl.arange(0, COLUMNS))[None, :]
        in_group = head // SHARING * KEY + d[None, :]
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
                q = tl.load(queries + row * query_stride + in_group, in_keys, 0.0)  # [CHUNK, PADDED]
                k = tl.load(keys + row * key_stride + in_group, in_keys, 0.0)
                v = load_floats(values + row * value_stride + head * VALUE + column, in_values)  # [CHUNK, COLUMNS]
                updates = v * tl.load(strengths + row * HEADS + head, is_row[:, None], 0.0)
                decayed = sum_decays(decays + (first + start + lane) * HEADS + head, is_row)  # [CHUNK]

                between = tl.exp(tl.minimum(decayed[:, None] - decayed[None, :], 0.0))  # From the column to the row.
                scores = tl.where(lane[:, None] >= lane[None, :], dot(q, tl.trans(k)) * between, 0.0)
                read = dot(q.to(tl.float32), state, None, PRECISION) * tl.exp(decayed)[:, None]
                read = dot(scores, updates, read, PRECISION)
                tl.store(out + (row * HEADS + head) * VALUE + column, rounded(read, out), in_values)

                at_end = tl.sum(tl.where(lane == CHUNK - 1, decayed, 0.0), 0)
                updates *= tl.exp(at_end - decayed)[:, None]
                state = dot(tl.trans(k.to(tl.float32)), updates, state * tl.exp(at_end), PRECISION)
            tl.debug_barrier()  # The target may be the source.
            tl.store(pool + target * (HEADS * KEY * VALUE) + in_slot, state, in_state)
            tl.debug_barrier()  # The next stage may read it.
