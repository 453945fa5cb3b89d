"""One forward pass's input, and the layers' only way to their state."""

from collections.abc import Mapping, Sequence
from itertools import accumulate

import numpy as np
from torch import Tensor

from prefixq_engine.backends.reference.attention_plan import in_tree_order
from prefixq_engine.backends.reference.backend import Attending, Backend, Recurring
from prefixq_engine.backends.staging import Staging
from prefixq_engine.cache.budget import PoolSizes
from prefixq_engine.cache.slots import NO_SLOTS
from prefixq_engine.scheduling.sequence import Piece
from prefixq_engine.state.key_values import KeyValuePool
from prefixq_engine.state.kinds import KeyValues, Recurrent, StateKind
from prefixq_engine.state.memory import PoolView
from prefixq_engine.state.recurrent import RecurrentPool


class ModelState:
    def __init__(self, kinds: Mapping[int, StateKind], sizes: PoolSizes, backend: Backend | None = None) -> None:
        self.kinds, self.backend = kinds, backend or Backend()
        self._sizes, memory = sizes, self.backend.memory
        self.key_values = {
            n: KeyValuePool(k, self.slots(k), memory) for n, k in kinds.items() if isinstance(k, KeyValues)
        }
        self.recurrent = {
            n: RecurrentPool(k, self.slots(k), memory) for n, k in kinds.items() if isinstance(k, Recurrent)
        }

    def slots(self, kind: StateKind) -> int:
        return self._sizes.rolling if kind.rolls else self._sizes.tokens

    def release(self) -> None:
        for view in self.views().values():
            view.release()

    def views(self) -> dict[str, PoolView]:
        """Every tensor of state, under the name that it has in checkpoints."""
        pools: dict[int, KeyValuePool | RecurrentPool] = {**self.key_values, **self.recurrent}
        return {f"{layer}.{name}": view for layer in self.kinds for name, view in pools[layer].views.items()}


class Step:
    """The pieces laid end to end, a row per token."""

    def __init__(
        self, state: ModelState, planned: Sequence[Piece], *, ordered: bool = False, staging: Staging | None = None
    ) -> None:
        self._state, backend, staging = state, state.backend, staging or state.backend.staging
        pieces = self._pieces = planned if ordered else in_tree_order(planned)
        self.tokens = staging(np.concatenate([NO_SLOTS, *(p.sequence.tokens[p.start : p.stop] for p in pieces)]))
        self.positions = staging(np.concatenate([NO_SLOTS, *(np.arange(p.start, p.stop) for p in pieces)]))
        ends = dict(zip((p.sequence for p in pieces), accumulate(p.rows for p in pieces), strict=True))
        self.sampled_sequences = [piece.sequence for piece in pieces if piece.samples]
        self.sampled_rows = staging(np.array([ends[sequence] - 1 for sequence in self.sampled_sequences], np.int64))
        self.scored = [(p, ends[p.sequence] - p.stop + p.scores.start) for p in pieces if p.scores]
        """The pieces that score their prompts, each with the row of its first such position."""

        kinds, first_rows = dict.fromkeys(state.kinds.values()), [(p, ends[p.sequence] - p.rows) for p in planned]
        self._attention: dict[StateKind, Attending] = {
            kind: backend.attention_step(kind, state.slots(kind), pieces, staging)
            for kind in kinds
            if isinstance(kind, KeyValues)
        }
        self._recurrence: dict[StateKind, Recurring] = {
            kind: backend.recurrent_step(kind, state.slots(kind), first_rows, staging)
            for kind in kinds
            if isinstance(kind, Recurrent)
        }

    def narrowed(self) -> "Step":
        """A step of the sampled rows alone, in their order, for layers that read state and write none."""
        return Step(self._state, [piece.last_row() for piece in self._pieces if piece.samples], ordered=True)

    def store_kv(self, layer: int, keys: Tensor, values: Tensor) -> None:
        """Both are [rows, kv heads, size]. All pieces write before any reads, so they share a prefix within a step."""
        self._attention[self._state.kinds[layer]].write(self._state.key_values[layer], keys, values)

    def attend(self, layer: int, queries: Tensor, scale: float) -> Tensor:
        """Each of the [rows, heads, size] attends to its past, as `layer` remembers it."""
        return self._attention[self._state.kinds[layer]].attend(self._state.key_values[layer], queries, scale)

    def convolve(self, layer: int, x: Tensor, taps: Tensor) -> Tensor:
        return self._recurrence[self._state.kinds[layer]].convolve(self._state.recurrent[layer], x, taps)

    def delta_rule(self, layer: int, *inputs: Tensor) -> Tensor:
        return self._recurrence[self._state.kinds[layer]].delta_rule(self._state.recurrent[layer], *inputs)
