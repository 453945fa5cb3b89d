"""Causal attention over the paged pool, by the items of `work_items.py`.

The query heads that share a KV head are folded into an item's rows, so a key is read once for all of them.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from prefixq_engine.backends.cuda.gpu import Gpu
from prefixq_engine.backends.cuda.tiles import TILE, cover, dot, padded, rounded, rows_of
from prefixq_engine.backends.cuda.work_items import SHARED_A_ROW, most_parts, plan_items
from prefixq_engine.backends.segments import Sharing, Table, plan_segments
from prefixq_engine.backends.staging import Staging
from prefixq_engine.scheduling.layout import Layout
from prefixq_engine.state.kinds import KeyValues
from prefixq_engine.state.pools import KeyValuePool

SHARING = Sharing(worth=256, most_a_row=SHARED_A_ROW)
PROGRAMS_A_PROCESSOR = 4
MOST_KEYS = 1 << 22
"""Of a padded step. One with more takes so long that a graph would save nothing."""
NO_WINDOW = 1 << 30
NOTHING = tl.constexpr(-1e30)
LOG2_E = tl.constexpr(math.log2(math.e))


@dataclass(frozen=True)
class Shape:
    queries: int
    keys: int
    warps: int
    stages: int


def shapes(gpu: Gpu, kind: KeyValues, dtype: torch.dtype) -> tuple[Shape, Shape]:
    """Those of narrow and of wide items. A head's bytes decide what fits in shared memory."""
    head_bytes = padded(kind.head_size) * dtype.itemsize
    if dtype == torch.float32:
        wide = Shape(queries=32 if head_bytes <= 512 else 16, keys=32 if head_bytes <= 256 else 16, warps=4, stages=1)
    elif head_bytes <= 256 and gpu.capability in ((8, 0), (9, 0)):
        wide = Shape(queries=128, keys=64, warps=8, stages=3)
    elif head_bytes <= 256:
        wide = Shape(queries=64, keys=64, warps=4, stages=2)
    elif head_bytes <= 512:
        wide = Shape(queries=64, keys=32, warps=8, stages=2)
    else:
        wide = Shape(queries=32, keys=32, warps=8, stages=1)
    one_row = padded(kind.heads // kind.kv_heads)
    return replace(wide, queries=one_row, warps=4), replace(wide, queries=max(one_row, wide.queries))


class GpuAttention:
    """An `AttentionStep`."""

    def __init__(
        self, gpu: Gpu, dtype: torch.dtype, kind: KeyValues, slots: int, layout: Layout, staging: Staging
    ) -> None:
        self._gpu = gpu
        self._kind = kind
        self._group = kind.heads // kind.kv_heads
        self._shapes = shapes(gpu, kind, dtype)
        narrow_rows, wide_rows = (shape.queries // self._group for shape in self._shapes)
        self._wanted_items = cover(PROGRAMS_A_PROCESSOR * gpu.processors, kind.kv_heads)
        segments, key_slots = plan_segments(layout, kind.window, SHARING)
        items = plan_items(segments, narrow_rows, wide_rows, self._wanted_items)

        # The tables of a padded step have fixed sizes. Only the lines that count are copied and read.
        self._part_room = most_parts(staging.rows or layout.rows, wide_rows, self._wanted_items)
        self._targets = staging(layout.kv_targets(kind.window, spare_slot=slots), padding=slots)
        self._positions = staging(layout.positions)
        self._slots = staging(key_slots.astype(np.int32), MOST_KEYS, padding=None)
        self._items = [
            staging(_counted(each), 1 + self._part_room, padding=None) for each in (items.narrow, items.wide)
        ]
        self._parts = staging(items.parts, self._part_room, padding=None)
        self._spans = staging(items.spans.astype(np.int32))

    def write(self, pool: KeyValuePool, keys: Tensor, values: Tensor) -> None:
        keys = rows_of(keys)
        values = rows_of(values)
        rows, heads, size = keys.shape
        lines = max(1, TILE // padded(size))
        self._gpu.launch(
            _store,
            (cover(rows * heads, lines),),
            *(keys, keys.stride(0), values, values.stride(0), rows * heads),
            *(pool.keys, pool.values, pool.keys.shape[1], self._targets),
            *(heads, size, padded(size), lines),
        )

    def attend(self, pool: KeyValuePool, queries: Tensor, scale: float, sinks: Tensor | None = None) -> Tensor:
        queries = rows_of(queries)
        rows, heads, size = queries.shape
        parts = queries.new_empty(self._part_room, heads, size, dtype=torch.float32)
        totals = parts.new_empty(len(parts), heads)
        out = queries.new_empty(queries.shape)
        for items, shape in zip(self._items, self._shapes, strict=True):
            self._gpu.launch(
                _attend,
                (min(len(items) - 1, self._wanted_items), self._kind.kv_heads),
                *(items, queries, queries.stride(0), self._positions),
                *(scale / math.log(2), self._kind.window or NO_WINDOW),
                *(pool.keys, pool.values, pool.keys.shape[1], self._slots, parts, totals),
                *(heads, size, padded(size), self._group, shape.queries, shape.keys),
                num_warps=shape.warps,
                num_stages=shape.stages,
            )
        lines = max(1, TILE // padded(size))
        self._gpu.launch(
            _merge,
            (cover(rows * heads, lines),),
            *(parts, totals, self._parts, self._spans, rows * heads, out),
            *(int(sinks is not None), totals if sinks is None else sinks),  # Both cases run the same compiled code.
            *(heads, size, padded(size), lines),
        )
        return out


def _counted(items: Table) -> NDArray[np.int32]:
    """The table of items behind a first line that holds their number."""
    return np.concatenate([np.full((1, items.shape[1]), len(items)), items], dtype=np.int32)


@triton.jit(do_not_specialize=["lines", "pool_slots"])
def _store(
    keys: tl.tensor, key_stride: tl.tensor, values: tl.tensor, value_stride: tl.tensor, lines: tl.tensor,
    key_pool: tl.tensor, value_pool: tl.tensor, pool_slots: tl.tensor, targets: tl.tensor,
    HEADS: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr, LINES: tl.constexpr,
) -> None:  # fmt: skip
    """A line is one head of one row."""
    line = (tl.program_id(0) * LINES + tl.arange(0, LINES)).to(tl.int64)[:, None]
    d = tl.arange(0, PADDED)[None, :]
    mask = (line < lines) & (d < SIZE)
    row = line // HEADS
    head = line % HEADS
    at = (head * pool_slots + tl.load(targets + row, line < lines, 0)) * SIZE + d
    tl.store(key_pool + at, tl.load(keys + row * key_stride + head * SIZE + d, mask), mask)
    tl.store(value_pool + at, tl.load(values + row * value_stride + head * SIZE + d, mask), mask)


@triton.jit(do_not_specialize=["window", "pool_slots"])
def _attend(
    items: tl.tensor, queries: tl.tensor, stride: tl.tensor, positions: tl.tensor, scale: tl.tensor, window: tl.tensor,
    key_pool: tl.tensor, value_pool: tl.tensor, pool_slots: tl.tensor, slots: tl.tensor,
    parts: tl.tensor, totals: tl.tensor, HEADS: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr,
    GROUP: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """The programs of a KV head take the items in turns, so a graph's grid does not grow with its table's room.

    Scores are in bits, so `scale` includes log2(e).
    """
    kv_head = tl.program_id(1)
    lane = tl.arange(0, QUERIES)  # One query head of one of the item's rows.
    head = kv_head * GROUP + lane % GROUP
    d = tl.arange(0, PADDED)[None, :]
    first_slot = kv_head.to(tl.int64) * pool_slots
    for index in range(tl.program_id(0), tl.load(items), tl.num_programs(0)):
        item = items + 6 * (1 + index)  # First row, rows, first slot, keys, first position, first part.
        row = (tl.load(item) + lane // GROUP).to(tl.int64)
        member = lane // GROUP < tl.load(item + 1)
        own_slots = slots + tl.load(item + 2)
        q = tl.load(queries + (row * stride + head * SIZE)[:, None] + d, member[:, None] & (d < SIZE), 0.0)

        # Keys are counted from the item's first.
        newest = tl.load(positions + row, member, 0).to(tl.int32) - tl.load(item + 4)
        start = tl.maximum(0, tl.min(tl.where(member, newest, window), 0) - window + 1)
        stop = tl.minimum(tl.load(item + 3), tl.max(newest, 0) + 1)
        most = tl.full((QUERIES,), NOTHING, tl.float32)
        total = tl.zeros((QUERIES,), tl.float32)
        mixed = tl.zeros((QUERIES, PADDED), tl.float32)
        for first in range(start, stop, KEYS):
            key = first + tl.arange(0, KEYS)
            at = (first_slot + tl.load(own_slots + key, key < stop, 0))[:, None] * SIZE + d
            mask = (key < stop)[:, None] & (d < SIZE)
            age = newest[:, None] - key[None, :]
            scores = dot(q, tl.trans(tl.load(key_pool + at, mask, 0.0))) * scale  # [QUERIES, KEYS]
            scores = tl.where((key < stop)[None, :] & (age >= 0) & (age < window), scores, -float("inf"))
            higher = tl.maximum(most, tl.max(scores, 1))
            weights = tl.exp2(scores - higher[:, None])
            kept = tl.exp2(most - higher)
            most = higher
            total = total * kept + tl.sum(weights, 1)
            mixed = dot(rounded(weights, value_pool), tl.load(value_pool + at, mask, 0.0), mixed * kept[:, None])

        total = tl.where(total == 0, 1.0, total)  # A row may see none of these keys. Its part then weighs nothing.
        part = (tl.load(item + 5) + lane // GROUP).to(tl.int64) * HEADS + head
        tl.store(totals + part, most + tl.log2(total), member)
        tl.store(parts + part[:, None] * SIZE + d, mixed / total[:, None], member[:, None] & (d < SIZE))


@triton.jit(do_not_specialize=["lines", "has_sinks"])
def _merge(
    parts: tl.tensor, totals: tl.tensor, order: tl.tensor, spans: tl.tensor, lines: tl.tensor, out: tl.tensor,
    has_sinks: tl.tensor, sinks: tl.tensor,
    HEADS: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr, LINES: tl.constexpr,
) -> None:  # fmt: skip
    """Weighs each row's parts by their totals, beside its sink. A row of padding has none, and gets zeros."""
    line = (tl.program_id(0) * LINES + tl.arange(0, LINES)).to(tl.int64)
    d = tl.arange(0, PADDED)[None, :]
    span = spans + 2 * (line // HEADS)
    first = tl.load(span, line < lines, 0)
    count = tl.load(span + 1, line < lines, 0)
    most = tl.full((LINES,), NOTHING, tl.float32)
    total = tl.zeros((LINES,), tl.float32)
    mixed = tl.zeros((LINES, PADDED), tl.float32)
    if has_sinks != 0:
        most = tl.load(sinks + line % HEADS) * LOG2_E
        total += 1.0
    for index in range(tl.max(count, 0)):
        part = tl.load(order + first + index, index < count, 0) * HEADS + line % HEADS
        own = tl.load(totals + part, index < count, -float("inf"))
        values = tl.load(parts + part[:, None] * SIZE + d, (index < count)[:, None] & (d < SIZE), 0.0)
        higher = tl.maximum(most, own)
        weight = tl.exp2(own - higher)
        kept = tl.exp2(most - higher)
        most = higher
        total = total * kept + weight
        mixed = mixed * kept[:, None] + values * weight[:, None]
    mixed /= tl.where(total == 0, 1.0, total)[:, None]
    tl.store(out + line[:, None] * SIZE + d, rounded(mixed, out), (line < lines)[:, None] & (d < SIZE))
