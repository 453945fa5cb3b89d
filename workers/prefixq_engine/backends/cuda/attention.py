"""Causal attention over the paged pool, by the items of `work_items.py`.

The query heads that share a KV head are folded into an item's rows, so a key is read once for all of them.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from prefixq_engine.backends.cuda.gpu import Gpu
from prefixq_engine.backends.cuda.tiles import TILE, cover, dot, padded, rounded, rows_of
from prefixq_engine.backends.cuda.work_items import plan_items
from prefixq_engine.backends.segments import plan_segments
from prefixq_engine.backends.staging import Staging
from prefixq_engine.scheduling.piece import Piece, kv_targets, positions_of
from prefixq_engine.state.kinds import KeyValues
from prefixq_engine.state.pools import KeyValuePool

WORTH_SHARING = 256
PARTS_A_ROW = 8
"""A padded step has room for so many, beside those that come from splitting."""
MOST_KEYS = 1 << 22
"""Of a padded step. One with more takes so long that a graph would save nothing."""
NO_WINDOW = 1 << 30
NOTHING = tl.constexpr(-1e30)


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
        self, gpu: Gpu, dtype: torch.dtype, kind: KeyValues, slots: int, pieces: Sequence[Piece], staging: Staging
    ) -> None:
        self._gpu = gpu
        self._kind = kind
        self._group = kind.heads // kind.kv_heads
        self._shapes = shapes(gpu, kind, dtype)
        narrow_rows, wide_rows = (shape.queries // self._group for shape in self._shapes)
        wanted_items = cover(4 * gpu.processors, kind.kv_heads)
        segments, key_slots = plan_segments(pieces, kind.window, WORTH_SHARING)
        items = plan_items(segments, narrow_rows, wide_rows, wanted_items)

        # The tables of a padded step have fixed sizes.
        rows = staging.rows
        slot_room = min(2 * slots + rows * WORTH_SHARING, MOST_KEYS)
        item_room = 3 * rows + wanted_items
        part_room = PARTS_A_ROW * rows + wanted_items * min(rows, wide_rows)
        self._targets = staging(kv_targets(pieces, kind.window, spare_slot=slots), padding=slots)
        self._positions = staging(positions_of(pieces))
        self._slots = staging(key_slots.astype(np.int32), slot_room, padding=None)
        self._items = [staging(each.astype(np.int32), item_room) for each in (items.narrow, items.wide)]
        self._parts = staging(items.parts, part_room, padding=None)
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

    def attend(self, pool: KeyValuePool, queries: Tensor, scale: float) -> Tensor:
        queries = rows_of(queries)
        rows, heads, size = queries.shape
        parts = queries.new_empty(len(self._parts), heads, size, dtype=torch.float32)
        totals = parts.new_empty(len(parts), heads)
        out = queries.new_empty(queries.shape)
        for items, shape in zip(self._items, self._shapes, strict=True):
            self._gpu.launch(
                _attend,
                (len(items) * self._kind.kv_heads,),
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
            *(heads, size, padded(size), lines),
        )
        return out


@triton.jit(do_not_specialize=["lines", "pool_slots"])
def _store(
    keys: tl.tensor, key_stride: tl.tensor, values: tl.tensor, value_stride: tl.tensor, lines: tl.tensor,
    key_pool: tl.tensor, value_pool: tl.tensor, pool_slots: tl.tensor, targets: tl.tensor,
    HEADS: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr, LINES: tl.constexpr,
) -> None:  # fmt: skip
    line, d = (tl.program_id(0) * LINES + tl.arange(0, LINES)).to(tl.int64)[:, None], tl.arange(0, PADDED)[None, :]
    mask, row, head = (line < lines) & (d < SIZE), line // HEADS, line % HEADS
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
    """Scores are in bits, so `scale` includes log2(e)."""
    item, kv_head = items + 6 * (tl.program_id(0) // (HEADS // GROUP)), tl.program_id(0) % (HEADS // GROUP)
    rows = tl.load(item + 1)
    if rows == 0:
        return
    lane, d = tl.arange(0, QUERIES), tl.arange(0, PADDED)[None, :]
    row, head, member = (
        (tl.load(item) + lane // GROUP).to(tl.int64),
        kv_head * GROUP + lane % GROUP,
        lane // GROUP < rows,
    )
    q = tl.load(queries + (row * stride + head * SIZE)[:, None] + d, member[:, None] & (d < SIZE), 0.0)

    # Keys are counted from the item's first.
    newest = tl.load(positions + row, member, 0).to(tl.int32) - tl.load(item + 4)
    start = tl.maximum(0, tl.min(tl.where(member, newest, window), 0) - window + 1)
    stop = tl.minimum(tl.load(item + 3), tl.max(newest, 0) + 1)
    own_slots, first_slot = slots + tl.load(item + 2), kv_head.to(tl.int64) * pool_slots
    most, total = tl.full((QUERIES,), NOTHING, tl.float32), tl.zeros((QUERIES,), tl.float32)
    mixed = tl.zeros((QUERIES, PADDED), tl.float32)
    for first in range(start, stop, KEYS):
        key = first + tl.arange(0, KEYS)
        at = (first_slot + tl.load(own_slots + key, key < stop, 0))[:, None] * SIZE + d
        mask, age = (key < stop)[:, None] & (d < SIZE), newest[:, None] - key[None, :]
        scores = dot(q, tl.trans(tl.load(key_pool + at, mask, 0.0))) * scale
        scores = tl.where((key < stop)[None, :] & (age >= 0) & (age < window), scores, -float("inf"))
        higher = tl.maximum(most, tl.max(scores, 1))
        weights, kept = tl.exp2(scores - higher[:, None]), tl.exp2(most - higher)
        most, total = higher, total * kept + tl.sum(weights, 1)
        mixed = dot(rounded(weights, value_pool), tl.load(value_pool + at, mask, 0.0), mixed * kept[:, None])

    total = tl.where(total == 0, 1.0, total)  # A row may see none of these keys. Its part then weighs nothing.
    part = (tl.load(item + 5) + lane // GROUP).to(tl.int64) * HEADS + head
    tl.store(totals + part, most + tl.log2(total), member)
    tl.store(parts + part[:, None] * SIZE + d, mixed / total[:, None], member[:, None] & (d < SIZE))


@triton.jit(do_not_specialize=["lines"])
def _merge(
    parts: tl.tensor, totals: tl.tensor, order: tl.tensor, spans: tl.tensor, lines: tl.tensor, out: tl.tensor,
    HEADS: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr, LINES: tl.constexpr,
) -> None:  # fmt: skip
    line, d = (tl.program_id(0) * LINES + tl.arange(0, LINES)).to(tl.int64), tl.arange(0, PADDED)[None, :]
    span = spans + 2 * (line // HEADS)
    first, count = tl.load(span, line < lines, 0), tl.load(span + 1, line < lines, 0)
    most, total = tl.full((LINES,), NOTHING, tl.float32), tl.zeros((LINES,), tl.float32)
    mixed = tl.zeros((LINES, PADDED), tl.float32)
    for index in range(tl.max(count, 0)):
        part = tl.load(order + first + index, index < count, 0) * HEADS + line % HEADS
        own = tl.load(totals + part, index < count, -float("inf"))
        higher = tl.maximum(most, own)
        weight, kept = tl.exp2(own - higher), tl.exp2(most - higher)
        values = tl.load(parts + part[:, None] * SIZE + d, (index < count)[:, None] & (d < SIZE), 0.0)
        most, total, mixed = higher, total * kept + weight, mixed * kept[:, None] + values * weight[:, None]
    mixed /= tl.where(total == 0, 1.0, total)[:, None]
    tl.store(out + line[:, None] * SIZE + d, rounded(mixed, out), (line < lines)[:, None] & (d < SIZE))
