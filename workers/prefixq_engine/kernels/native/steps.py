"""A step's use of the pools, by the native kernels."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from prefixq_engine.kernels.native.library import Library, rows_of
from prefixq_engine.planning.segments import plan_segments
from prefixq_engine.planning.sequence import Piece
from prefixq_engine.state.key_values import KeyValuePool, write_targets
from prefixq_engine.state.kinds import KeyValues, Recurrent
from prefixq_engine.state.recurrent import RecurrentPool, RecurrentStep

WORTH_SHARING = 48


class NativeKeyValueStep:
    def __init__(self, library: Library, kind: KeyValues, slots: int, pieces: Sequence[Piece]) -> None:
        self._library, self._kind = library, kind
        self._targets = torch.from_numpy(write_targets(kind, slots, pieces))
        self._segments, self._slots = map(torch.from_numpy, plan_segments(pieces, kind.window, WORTH_SHARING))
        self._positions = torch.from_numpy(np.concatenate([np.arange(piece.start, piece.stop) for piece in pieces]))

    def write(self, pool: KeyValuePool, keys: Tensor, values: Tensor) -> None:
        for numbers, (source, target) in enumerate(((rows_of(keys), pool.keys), (rows_of(values), pool.values))):
            rows, kv_heads, size = source.shape
            assert rows == len(self._targets)
            place = (target.data_ptr(), target.shape[1], self._targets.data_ptr(), numbers, self._library.threads)
            self._library.call("store", source.data_ptr(), rows, source.stride(0), kv_heads, size, *place)

    def attend(self, pool: KeyValuePool, queries: Tensor, scale: float) -> Tensor:
        queries, (rows, heads, size), out = rows_of(queries), queries.shape, torch.empty(queries.shape)
        assert rows == len(self._positions)
        asked = (queries.data_ptr(), rows, queries.stride(0), heads, size, scale)
        pools = (pool.keys.data_ptr(), pool.values.data_ptr(), *pool.keys.shape[:2])
        plan = (self._segments.data_ptr(), len(self._segments), self._slots.data_ptr(), self._positions.data_ptr())
        self._library.call(
            "attend", *asked, *pools, *plan, self._kind.window or 0, out.data_ptr(), self._library.threads
        )
        return out


class NativeRecurrentStep(RecurrentStep):
    def __init__(self, library: Library, kind: Recurrent, slots: int, pieces: Iterable[tuple[Piece, int]]) -> None:
        super().__init__(kind, slots, pieces)
        self._library = library
        self._table = torch.tensor([(rows.start, rows.stop - rows.start, *ends) for rows, *ends in self._stages])

    def delta_rule(self, pool: RecurrentPool, *inputs: Tensor) -> Tensor:
        vectors, rates = [rows_of(each) for each in inputs[:3]], [each.contiguous() for each in inputs[3:]]
        out, library = torch.empty(inputs[2].shape), self._library
        given = [*(n for each in vectors for n in (each.data_ptr(), each.stride(0))), *map(Tensor.data_ptr, rates)]
        states = (*pool.matrices.shape[1:], pool.matrices.data_ptr(), self._table.data_ptr(), len(self._table))
        library.call("delta_rule", *given, *states, out.data_ptr(), library.threads)
        return out
