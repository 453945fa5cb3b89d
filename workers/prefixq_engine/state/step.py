"""One forward pass's input, and the layers' only way to their state."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from prefixq_engine.planning.attention_plan import in_tree_order
from prefixq_engine.planning.sequence import Piece
from prefixq_engine.state.key_values import KeyValuePool, KeyValueStep
from prefixq_engine.state.kinds import StateKind


class ModelState:
    def __init__(self, kinds: Sequence[StateKind], slots: int) -> None:
        self.kinds = kinds
        self.slots = slots
        self.pools = [KeyValuePool(kind, slots) for kind in kinds]


class Step:
    """The pieces laid end to end, a row per token."""

    def __init__(self, state: ModelState, pieces: Sequence[Piece]) -> None:
        pieces = in_tree_order(pieces)
        self.tokens = torch.from_numpy(np.concatenate([p.sequence.tokens[p.start : p.stop] for p in pieces])).long()
        self.positions = torch.from_numpy(np.concatenate([np.arange(piece.start, piece.stop) for piece in pieces]))
        ends = zip(pieces, accumulate(piece.rows for piece in pieces), strict=True)
        sampled = {piece.sequence: end - 1 for piece, end in ends if piece.samples}
        self.sampled_sequences = list(sampled)
        self.sampled_rows = torch.tensor(list(sampled.values()), dtype=torch.int64)
        self._state = state
        self._access = {kind: KeyValueStep(kind, state.slots, pieces) for kind in set(state.kinds)}

    def attend(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        """Remember the rows' keys and values, and attend to each row's past. All are [rows, heads, size]."""
        return self._access[self._state.kinds[layer]].attend(self._state.pools[layer], queries, keys, values, scale)
