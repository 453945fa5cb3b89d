"""Causal attention over pooled keys and values.

Queries are [rows, heads, size]; keys and values are a layer's whole pool, [kv heads, slots, size].
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from prefixq_engine.backends.reference.attention_plan import TILE_ROWS, Bundle, Span, plan_attention
from prefixq_engine.scheduling.layout import Layout
from prefixq_engine.scheduling.piece import Piece
from prefixq_engine.state.kinds import KeyValues
from prefixq_engine.state.pools import KeyValuePool


class TorchAttentionStep:
    """An `AttentionStep` that stores by indexing, and attends with one of the two classes below."""

    def __init__(
        self,
        kind: KeyValues,
        slots: int,
        layout: Layout,
        attention: "PlainAttention | SharedPrefixAttention",
        device: torch.device | None = None,
    ) -> None:
        self._targets = torch.from_numpy(layout.kv_targets(kind.window, spare_slot=slots)).to(device)
        self._attention = attention

    def write(self, pool: KeyValuePool, keys: Tensor, values: Tensor) -> None:
        pool.keys[:, self._targets] = keys.transpose(0, 1)
        pool.values[:, self._targets] = values.transpose(0, 1)

    def attend(self, pool: KeyValuePool, queries: Tensor, scale: float, sinks: Tensor | None = None) -> Tensor:
        return self._attention(queries, pool.keys, pool.values, scale, sinks)


class PlainAttention:
    """Each piece by itself, straight from the definition, in float32 on any device."""

    def __init__(self, pieces: Sequence[Piece], window: int | None = None) -> None:
        self._pieces = pieces
        self._window = window

    def __call__(
        self, queries: Tensor, keys: Tensor, values: Tensor, scale: float, sinks: Tensor | None = None
    ) -> Tensor:
        by_piece = torch.split(queries.float(), [piece.rows for piece in self._pieces])
        outputs: list[Tensor] = []
        for piece, own in zip(self._pieces, by_piece, strict=True):
            slots = torch.from_numpy(piece.window_slots() if self._window else piece.slots).to(queries.device)
            outputs += self._attend(own, keys[:, slots].float(), values[:, slots].float(), scale, sinks)
        return torch.cat(outputs).to(queries.dtype)

    def _attend(
        self, queries: Tensor, keys: Tensor, values: Tensor, scale: float, sinks: Tensor | None
    ) -> Iterator[Tensor]:
        """The queries are those of the last keys. They go a few at a time, which bounds the scores' memory."""
        kv_heads, count, _ = keys.shape
        grouped = torch.unflatten(queries, 1, (kv_heads, -1))  # [rows, kv heads, group, size]
        key_positions = torch.arange(count, device=queries.device)
        query_positions = key_positions[-len(queries) :]
        for first in range(0, len(queries), TILE_ROWS):
            some = slice(first, first + TILE_ROWS)
            scores = torch.einsum("qhgd,hkd->hgqk", grouped[some], keys) * scale
            age = query_positions[some, None] - key_positions
            unseen = (age < 0) | (age >= (self._window or count))
            scores = scores.masked_fill(unseen, -torch.inf)
            if sinks is not None:
                scores = torch.cat([scores, sinks.view(kv_heads, -1, 1, 1).expand(*scores.shape[:3], 1)], -1)
            weights = scores.softmax(-1)[..., :count]
            yield torch.einsum("hgqk,hkd->qhgd", weights, values).flatten(1, 2)


class SharedPrefixAttention:
    """Runs an attention plan on torch's CPU flash kernel. Built once a step, for all layers of one shape.

    The query heads that share a KV head are folded into the rows, so a key is read once for all of them.
    """

    def __init__(
        self, pieces: Sequence[Piece], heads: int, kv_heads: int, pool_slots: int, window: int | None = None
    ) -> None:
        plan = plan_attention(pieces, window)
        rows = sum(piece.rows for piece in pieces)
        self._group = heads // kv_heads
        self._spans = [_SpanCall(span, self._group) for span in plan.spans]
        self._bundles = [_BundleCall(bundle, self._group, kv_heads, rows, pool_slots) for bundle in plan.bundles]
        # Where each (KV head, row) stands among the bundles' outputs, laid end to end.
        origins = np.empty(kv_heads * rows, np.int64)
        sources = np.concatenate([bundle.queries.numpy() for bundle in self._bundles])
        origins[sources] = np.arange(len(sources))
        self._origins = torch.from_numpy(origins)

    def __call__(
        self, queries: Tensor, keys: Tensor, values: Tensor, scale: float, sinks: Tensor | None = None
    ) -> Tensor:
        rows, heads, size = queries.shape
        kv_heads = heads // self._group
        folded = queries.view(rows, kv_heads, -1).transpose(0, 1).reshape(1, kv_heads, -1, size).contiguous()

        outputs, totals = zip(*(bundle(folded, keys, values, scale) for bundle in self._bundles), strict=True)
        output = _join(outputs).index_select(0, self._origins).view(folded.shape)
        if self._spans or sinks is not None:
            total = _join(totals).index_select(0, self._origins).view(1, kv_heads, -1)
            for span in self._spans:
                span.merge_into(output, total, folded, keys, values, scale)
            if sinks is not None:
                above_sinks = total.view(kv_heads, rows, -1) - sinks.view(kv_heads, 1, -1)  # [kv heads, rows, group]
                output *= above_sinks.sigmoid_().view(1, kv_heads, -1, 1)
        return output.view(kv_heads, rows, -1).transpose(0, 1).reshape(rows, heads, size)


class _SpanCall:
    def __init__(self, span: Span, group: int) -> None:
        self._first = span.rows.start * group
        self._count = (span.rows.stop - span.rows.start) * group
        # Attention doesn't care for the order of keys, so any run of consecutive slots can be read in place.
        low, high = int(span.slots.min()), int(span.slots.max())
        self._run = (low, len(span.slots)) if high - low + 1 == len(span.slots) else None
        self._slots = torch.from_numpy(span.slots)

    def merge_into(
        self, output: Tensor, total: Tensor, folded: Tensor, keys: Tensor, values: Tensor, scale: float
    ) -> None:
        """Adds the span's keys to `output` and to `total`, which is each query's log-sum-exp so far."""
        queries, output, total = (tensor.narrow(2, self._first, self._count) for tensor in (folded, output, total))
        part, part_total = _flash(queries, self._read(keys), self._read(values), None, scale)
        output.lerp_(part, (part_total - total).sigmoid_().unsqueeze_(-1))
        torch.logaddexp(total, part_total, out=total)

    def _read(self, pool: Tensor) -> Tensor:
        return (pool.narrow(1, *self._run) if self._run else pool.index_select(1, self._slots)).unsqueeze(0)


class _BundleCall:
    def __init__(self, bundle: Bundle, group: int, kv_heads: int, rows: int, pool_slots: int) -> None:
        head = np.arange(kv_heads)[:, None]
        self._shape = (len(bundle.rows), kv_heads, -1)
        self._group = group
        self.queries = torch.from_numpy((bundle.rows[:, None] + head * rows).ravel())
        self._slots = torch.from_numpy((bundle.slots[:, None] + head * pool_slots).ravel())
        mask = np.where(bundle.visible, np.float32(0), np.float32(-np.inf))
        self._mask = torch.from_numpy(mask.repeat(group, axis=1)[:, None])

    def __call__(self, folded: Tensor, keys: Tensor, values: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        """One line for each entry of `queries`: its group's outputs, and their log-sum-exps."""
        size = folded.shape[-1]
        output, total = _flash(
            folded.view(-1, self._group * size).index_select(0, self.queries).view(*self._shape, size),
            keys.view(-1, size).index_select(0, self._slots).view(*self._shape, size),
            values.view(-1, size).index_select(0, self._slots).view(*self._shape, size),
            self._mask,
            scale,
        )
        return output.reshape(-1, self._group * size), total.reshape(-1, self._group)


def _flash(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scale: float) -> tuple[Tensor, Tensor]:
    """The kernel behind `scaled_dot_product_attention`, which also returns the log-sum-exp."""
    return torch._scaled_dot_product_flash_attention_for_cpu(queries, keys, values, attn_mask=mask, scale=scale)


def _join(parts: tuple[Tensor, ...]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
