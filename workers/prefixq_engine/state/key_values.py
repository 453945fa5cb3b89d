"""Pooled keys and values, and their use in one step."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from prefixq_engine.backends.reference.attention import PlainAttention, SharedPrefixAttention
from prefixq_engine.cache.slots import NO_SLOTS, Slots
from prefixq_engine.scheduling.sequence import Piece
from prefixq_engine.state.kinds import KeyValues
from prefixq_engine.state.memory import Memory


class KeyValuePool:
    """One layer's slots. The system backs them with memory only once they are written."""

    def __init__(self, kind: KeyValues, slots: int, memory: Memory | None = None) -> None:
        memory = memory or Memory()
        # The extra slot takes the writes of tokens that are stored already.
        self.keys, self.values = memory.unwritten(2, kind.kv_heads, slots + 1, kind.head_size, dtype=memory.key_dtype)
        self.views = {"keys": memory.view(self.keys, 1, kind.rolls), "values": memory.view(self.values, 1, kind.rolls)}


def write_targets(kind: KeyValues, slots: int, pieces: Sequence[Piece]) -> Slots:
    """For each row of a step."""
    targets = [NO_SLOTS]
    for piece in pieces:
        if kind.window:
            targets += [stage.target for stage in piece.stages]
        else:
            skipped = min(piece.rows, max(0, piece.stored - piece.start))
            targets += [np.full(skipped, slots), piece.slots[piece.start + skipped :]]
    return np.concatenate(targets)


class PlainKeyValueStep:
    """Where a step writes and reads, for all layers of one kind."""

    def __init__(
        self, kind: KeyValues, slots: int, pieces: Sequence[Piece], device: torch.device | None = None
    ) -> None:
        self._targets = torch.from_numpy(write_targets(kind, slots, pieces)).to(device)
        self._attention: PlainAttention | SharedPrefixAttention = PlainAttention(pieces, kind.window)

    def write(self, pool: KeyValuePool, keys: Tensor, values: Tensor) -> None:
        pool.keys[:, self._targets] = keys.transpose(0, 1)
        pool.values[:, self._targets] = values.transpose(0, 1)

    def attend(self, pool: KeyValuePool, queries: Tensor, scale: float) -> Tensor:
        return self._attention(queries, pool.keys, pool.values, scale)


class KeyValueStep(PlainKeyValueStep):
    """For the CPU, in float32."""

    def __init__(self, kind: KeyValues, slots: int, pieces: Sequence[Piece]) -> None:
        super().__init__(kind, slots, pieces)
        self._attention = SharedPrefixAttention(pieces, kind.heads, kind.kv_heads, slots + 1, kind.window)
