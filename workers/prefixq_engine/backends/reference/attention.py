"""Causal attention over pooled keys and values.

Queries are [rows, heads, size]; keys and values are a layer's whole pool, [kv heads, slots, size].
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from prefixq_engine.backends.reference.attention_plan import TILE_ROWS, Bundle, Span, plan_attention
from prefixq_engine.scheduling.sequence import Piece


class PlainAttention:
    """Each piece by itself, straight from the definition, in float32 on any device."""

    def __init__(self, pieces: Sequence[Piece], window: int | None = None) -> None:
        self._pieces = pieces
        self._window = window

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        outputs, device = [], queries.device
        for piece, own in zip(self._pieces, torch.split(queries, [piece.rows for piece in self._pieces]), strict=True):
            slots = torch.from_numpy(piece.window_slots() if self._window else piece.slots).to(device)
            positions = torch.arange(piece.stop - len(slots), piece.stop, device=device)
            k, v, grouped = keys[:, slots].float(), values[:, slots].float(), torch.unflatten(own, 1, (len(keys), -1))
            for q, at in zip(*(torch.split(x, TILE_ROWS) for x in (grouped, positions[-len(own) :])), strict=True):
                scores, age = torch.einsum("qhgd,hkd->hgqk", q.float(), k) * scale, at[:, None] - positions
                weights = scores.masked_fill((age < 0) | (age >= (self._window or piece.stop)), -torch.inf).softmax(-1)
                outputs.append(torch.einsum("hgqk,hkd->qhgd", weights, v).flatten(1, 2))
        return torch.cat(outputs).to(queries.dtype)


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

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        rows, heads, size = queries.shape
        kv_heads = heads // self._group
        folded = queries.view(rows, kv_heads, -1).transpose(0, 1).reshape(1, kv_heads, -1, size).contiguous()

        outputs, totals = zip(*(bundle(folded, keys, values, scale) for bundle in self._bundles), strict=True)
        output = _join(outputs).index_select(0, self._origins).view(folded.shape)
        if self._spans:
            total = _join(totals).index_select(0, self._origins).view(1, kv_heads, -1)
            for span in self._spans:
                span.merge_into(output, total, folded, keys, values, scale)
        return output.view(kv_heads, rows, -1).transpose(0, 1).reshape(rows, heads, size)


class _SpanCall:
    def __init__(self, span: Span, group: int) -> None:
        self._first, self._count = span.rows.start * group, (span.rows.stop - span.rows.start) * group
        # Attention doesn't care for the order of keys, so any run of consecutive slots can be read in place.
        low, high = int(span.slots.min()), int(span.slots.max())
        self._run = (low, len(span.slots)) if high - low + 1 == len(span.slots) else None
        self._slots = torch.from_numpy(span.slots)

    def merge_into(
        self, output: Tensor, total: Tensor, folded: Tensor, keys: Tensor, values: Tensor, scale: float
    ) -> None:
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
