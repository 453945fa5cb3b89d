"""One step's attention, by the C kernels."""

import torch
from torch import Tensor

from prefixq_engine.backends.cpu.library import Library, check_memory, dense_rows, ffi, pointer
from prefixq_engine.backends.segments import Sharing, plan_segments
from prefixq_engine.scheduling.layout import Layout
from prefixq_engine.state.kinds import KeyValues
from prefixq_engine.state.pools import KeyValuePool

SHARING = Sharing(worth=48)


class CpuAttention:
    """An `AttentionStep`."""

    def __init__(self, library: Library, kind: KeyValues, slots: int, layout: Layout) -> None:
        self._library = library
        self._window = kind.window
        self._spare_slot = slots
        self._targets = torch.empty(layout.rows, dtype=torch.int64)
        self._plan = ffi.new("AttentionPlan *")
        self.load(layout)

    def load(self, layout: Layout) -> None:
        """Takes the tables of a step with as many rows. The addresses that kernels are given stay the same."""
        self._targets.numpy()[:] = layout.kv_targets(self._window, self._spare_slot)
        # The plan points into these three arrays.
        self._segments, self._slots = plan_segments(layout, self._window, SHARING)
        self._positions = layout.positions
        self._plan[0] = {
            "segments": ffi.from_buffer("Segment[]", self._segments),
            "segment_count": len(self._segments),
            "slots": ffi.from_buffer("int64_t[]", self._slots),
            "positions": ffi.from_buffer("int64_t[]", self._positions),
            "rows": len(self._positions),
            "window": self._window or 0,
        }

    def write(self, pool: KeyValuePool, keys: Tensor, values: Tensor) -> None:
        self._store(keys, pool.keys, nan_to_zero=False)
        self._store(values, pool.values, nan_to_zero=True)

    def attend(self, pool: KeyValuePool, queries: Tensor, scale: float, sinks: Tensor | None = None) -> Tensor:
        queries = dense_rows(queries)
        rows, heads, size = queries.shape
        kv_heads, pool_slots, _ = pool.keys.shape
        assert rows == len(self._positions)
        assert sinks is None or (sinks.shape == (heads,) and sinks.is_contiguous())
        out = torch.empty(rows, heads, size)
        status = self._library.kernels.attend(
            self._plan,
            *(pointer(queries), queries.stride(0), heads, size, scale, pointer(sinks)),
            *(pointer(pool.keys), pointer(pool.values), kv_heads, pool_slots),
            *(pointer(out), self._library.threads),
        )
        check_memory(status)
        return out

    def _store(self, source: Tensor, pool: Tensor, *, nan_to_zero: bool) -> None:
        source = dense_rows(source)
        rows, kv_heads, size = source.shape
        assert rows == len(self._positions)
        self._library.kernels.store(
            *(pointer(source), rows, source.stride(0), kv_heads, size),
            *(pointer(pool), pool.shape[1], pointer(self._targets)),
            *(nan_to_zero, self._library.threads),
        )
