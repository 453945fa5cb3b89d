"""The convolution and the gated delta rule of `reference/delta_rule.py`, on state that stays in its pool.

A line of a table is a stage: first row, rows, source slot, target slot. Padding has no rows.
"""

from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from prefixq_engine.backends.cuda.gpu import Gpu
from prefixq_engine.backends.cuda.levels import in_levels
from prefixq_engine.backends.cuda.tiles import cover, dot, padded, rounded, rows_of
from prefixq_engine.backends.staging import Staging
from prefixq_engine.scheduling.piece import RecurrentStage
from prefixq_engine.state.pools import RecurrentPool

DOUBLINGS = tl.constexpr(5)
CHUNK = tl.constexpr(32)
VALUES = 32
"""The columns of a state that one program takes."""


class _Table(NamedTuple):
    """Stages that may run side by side."""

    single_rows: bool
    stages: Tensor


class GpuRecurrence:
    """A `RecurrentStep`."""

    def __init__(self, gpu: Gpu, stages: list[RecurrentStage], staging: Staging) -> None:
        self._gpu = gpu
        self._tables: list[_Table] = []
        """They run in this order."""
        for level in in_levels(stages) or [[]]:
            lines = np.array(level, np.int64).reshape(-1, 4)
            single = lines[:, 1] == 1
            self._tables.append(_Table(True, staging(lines[single])))
            if not single.all():
                self._tables.append(_Table(False, staging(lines[~single])))
        chunks = [
            (stage.first_row + done, stage.rows - done)
            for stage in stages
            if stage.rows > 1
            for done in range(0, stage.rows, CHUNK.value)
        ]
        self._chunks = staging(np.array(chunks, np.int64)) if chunks else None
        """Each one's first row, and the rows that its stage has from there on."""

    def convolve(self, pool: RecurrentPool, x: Tensor, taps: Tensor) -> Tensor:
        x = rows_of(x)
        channels = x.shape[1]
        out = x.new_empty(x.shape)
        for single_rows, stages in self._tables:
            height, width = (1, 512) if single_rows else (32, 64)
            self._gpu.launch(
                _convolve,
                (len(stages), cover(channels, width)),
                *(stages, x, x.stride(0), taps, pool.tails, out),
                *(channels, len(taps), padded(len(taps) - 1, 1), height, width),
            )
        return out

    def delta_rule(
        self, pool: RecurrentPool, queries: Tensor, keys: Tensor, values: Tensor, decay: Tensor, strength: Tensor
    ) -> Tensor:
        queries, keys, values = map(rows_of, (queries, keys, values))
        _, heads, key_size, value_size = pool.matrices.shape
        inputs = (queries, queries.stride(0), keys, keys.stride(0), decay.contiguous(), strength.contiguous())
        sizes = (heads, key_size, padded(key_size))
        precision = "ieee" if values.dtype == torch.float32 else "tf32"
        out = values.new_empty(values.shape)
        if self._chunks is not None:
            within = values.new_empty(len(values), heads, 2, CHUNK.value, dtype=torch.float32)
            self._gpu.launch(_prepare, (len(self._chunks), heads), self._chunks, *inputs, within, *sizes, precision)
        for single_rows, stages in self._tables:
            grid = (len(stages), heads, cover(value_size, VALUES))
            arguments = (stages, *inputs, values, values.stride(0), pool.matrices, out, *sizes, value_size, VALUES)
            if single_rows:
                self._gpu.launch(_single_row, grid, *arguments)
            else:
                self._gpu.launch(_in_chunks, grid, *arguments, within, precision, num_stages=1)
        return out


@triton.jit
def _inputs(
    x: tl.tensor, stride: tl.tensor, tail: tl.tensor, row: tl.tensor, mask: tl.tensor, CHANNELS: tl.constexpr
) -> tl.tensor:
    """Rows before the stage's first come from the tail, whose end is given."""
    own = tl.load(x + row * stride, mask & (row >= 0), 0.0).to(tl.float32)
    return own + tl.load(tail + row * CHANNELS, mask & (row < 0), 0.0)


@triton.jit
def _convolve(
    table: tl.tensor, x: tl.tensor, stride: tl.tensor, taps: tl.tensor, tails: tl.tensor, out: tl.tensor,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr, TAIL: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    stage = table + 4 * tl.program_id(0)
    first, rows = tl.load(stage), tl.load(stage + 1)
    if rows == 0:
        return
    channel = (tl.program_id(1) * WIDTH + tl.arange(0, WIDTH))[None, :]
    own, tail = x + first * stride + channel, tails + (tl.load(stage + 2) + 1) * (TAPS - 1) * CHANNELS + channel
    for start in range(0, rows, HEIGHT):
        row = (start + tl.arange(0, HEIGHT))[:, None]
        mask, total = (row < rows) & (channel < CHANNELS), tl.zeros((HEIGHT, WIDTH), tl.float32)
        for tap in tl.static_range(TAPS):
            weight = tl.load(taps + tap * CHANNELS + channel, channel < CHANNELS, 0.0).to(tl.float32)
            total += weight * _inputs(own, stride, tail, row + tap - (TAPS - 1), mask, CHANNELS)
        tl.store(out + (first + row) * CHANNELS + channel, rounded(total, out), mask)
    line = tl.arange(0, TAIL)[:, None]
    kept = (line < TAPS - 1) & (channel < CHANNELS)
    last = _inputs(own, stride, tail, rows - (TAPS - 1) + line, kept, CHANNELS)
    tl.debug_barrier()  # The target may be the source.
    tl.store(tails + (tl.load(stage + 3) * (TAPS - 1) + line) * CHANNELS + channel, last, kept)


@triton.jit
def _vectors(source: tl.tensor, stride: tl.tensor, row: tl.tensor, at: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(source + row * stride + at, mask, 0.0).to(tl.float32)


@triton.jit
def _single_row(
    table: tl.tensor, queries: tl.tensor, query_stride: tl.tensor, keys: tl.tensor, key_stride: tl.tensor,
    decays: tl.tensor, strengths: tl.tensor, values: tl.tensor, value_stride: tl.tensor,
    pool: tl.tensor, out: tl.tensor,
    HEADS: tl.constexpr, KEY: tl.constexpr, PADDED: tl.constexpr, VALUE: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    stage, head = table + 4 * tl.program_id(0), tl.program_id(1)
    if tl.load(stage + 1) == 0:
        return
    row, d, column = tl.load(stage), tl.arange(0, PADDED)[:, None], tl.program_id(2) * WIDTH + tl.arange(0, WIDTH)
    at, mask = pool + (head * KEY + d) * VALUE + column[None, :], (d < KEY) & (column < VALUE)[None, :]
    state = tl.load(at + tl.load(stage + 2) * (HEADS * KEY * VALUE), mask, 0.0)
    state *= tl.exp(tl.load(decays + row * HEADS + head))
    k = _vectors(keys, key_stride, row, head * KEY + d, d < KEY)
    v = _vectors(values, value_stride, row, head * VALUE + column, column < VALUE)
    state += k * (tl.load(strengths + row * HEADS + head) * (v - tl.sum(k * state, 0)))[None, :]
    read = tl.sum(_vectors(queries, query_stride, row, head * KEY + d, d < KEY) * state, 0)
    tl.store(out + (row * HEADS + head) * VALUE + column, rounded(read, out), column < VALUE)
    tl.debug_barrier()
    tl.store(at + tl.load(stage + 3) * (HEADS * KEY * VALUE), state, mask)


@triton.jit
def _decayed(decays: tl.tensor, line: tl.tensor, member: tl.tensor) -> tl.tensor:
    """The log-decay from the chunk's start up to each row. Below -40 it is lost anyway, and would cost precision."""
    return tl.cumsum(tl.maximum(tl.load(decays + line, member, 0.0), -40.0), 0)


@triton.jit
def _prepare(
    chunks: tl.tensor, queries: tl.tensor, query_stride: tl.tensor, keys: tl.tensor, key_stride: tl.tensor,
    decays: tl.tensor, strengths: tl.tensor, within: tl.tensor,
    HEADS: tl.constexpr, KEY: tl.constexpr, PADDED: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """What doesn't involve the state: how the updates of a chunk's rows mix, and the rows' scores."""
    chunk, head, lane, d = chunks + 2 * tl.program_id(0), tl.program_id(1), tl.arange(0, CHUNK), tl.arange(0, PADDED)
    row, member = tl.load(chunk) + lane, lane < tl.load(chunk + 1)
    line, at, mask = row * HEADS + head, (head * KEY + d)[None, :], member[:, None] & (d < KEY)[None, :]
    k = tl.load(keys + row[:, None] * key_stride + at, mask, 0.0)
    q = tl.load(queries + row[:, None] * query_stride + at, mask, 0.0)
    total, strength = _decayed(decays, line, member), tl.load(strengths + line, member, 0.0)
    i, j = lane[:, None], lane[None, :]
    between = tl.where(i >= j, tl.exp(tl.minimum(total[:, None] - total[None, :], 0.0)), 0.0)
    system = tl.where(i > j, dot(k, tl.trans(k)) * between * strength[:, None], 0.0)

    # The inverse of 1 + system, from those of its diagonal blocks, which double in size. A power series would cancel.
    inverse = tl.where(i == j, 1.0, tl.where(i ^ j == 1, -system, 0.0))
    for level in tl.static_range(1, DOUBLINGS):
        corner = tl.where((i ^ j) >> level == 1, system, 0.0)
        inverse -= dot(inverse, dot(corner, inverse, None, PRECISION), None, PRECISION)
    place = within + line[:, None] * (2 * CHUNK) + j
    tl.store(place, inverse * strength[None, :], member[:, None])
    tl.store(place + CHUNK, dot(q, tl.trans(k)) * between, member[:, None])


@triton.jit
def _in_chunks(
    table: tl.tensor, queries: tl.tensor, query_stride: tl.tensor, keys: tl.tensor, key_stride: tl.tensor,
    decays: tl.tensor, strengths: tl.tensor, values: tl.tensor, value_stride: tl.tensor,
    pool: tl.tensor, out: tl.tensor,
    HEADS: tl.constexpr, KEY: tl.constexpr, PADDED: tl.constexpr, VALUE: tl.constexpr, WIDTH: tl.constexpr,
    within: tl.tensor, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    stage, head, lane, d = table + 4 * tl.program_id(0), tl.program_id(1), tl.arange(0, CHUNK), tl.arange(0, PADDED)
    first, rows, column = tl.load(stage), tl.load(stage + 1), (tl.program_id(2) * WIDTH + tl.arange(0, WIDTH))[None, :]
    at, mask = pool + (head * KEY + d[:, None]) * VALUE + column, (d < KEY)[:, None] & (column < VALUE)
    state = tl.load(at + tl.load(stage + 2) * (HEADS * KEY * VALUE), mask, 0.0)
    for start in range(0, rows, CHUNK):
        row, member = (first + start + lane)[:, None], start + lane < rows
        total = _decayed(decays, (first + start + lane) * HEADS + head, member)
        key_at, key_mask = (head * KEY + d)[None, :], member[:, None] & (d < KEY)[None, :]
        value_mask, since_start = member[:, None] & (column < VALUE), tl.exp(total)[:, None]
        k = _vectors(keys, key_stride, row, key_at, key_mask)
        v = _vectors(values, value_stride, row, head * VALUE + column, value_mask)
        place = within + (row * HEADS + head) * (2 * CHUNK) + lane[None, :]
        missed = v - dot(k, state, None, PRECISION) * since_start
        updates = dot(tl.load(place, member[:, None], 0.0), missed, None, PRECISION)
        read = dot(_vectors(queries, query_stride, row, key_at, key_mask), state, None, PRECISION) * since_start
        read = dot(tl.load(place + CHUNK, member[:, None], 0.0), updates, read, PRECISION)
        tl.store(out + (row * HEADS + head) * VALUE + column, rounded(read, out), value_mask)
        end = tl.sum(tl.where(lane == CHUNK - 1, total, 0.0), 0)
        state = dot(tl.trans(k), updates * tl.exp(end - total)[:, None], state * tl.exp(end), PRECISION)
    tl.debug_barrier()
    tl.store(at + tl.load(stage + 3) * (HEADS * KEY * VALUE), state, mask)
