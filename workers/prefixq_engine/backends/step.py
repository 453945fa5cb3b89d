"""One forward pass's input, and the layers' only way to their state."""

from collections.abc import Callable, Hashable, Sequence
from itertools import accumulate
from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor

from prefixq_engine.backends.operations import AttentionStep, RecurrentStep
from prefixq_engine.backends.staging import Staging
from prefixq_engine.scheduling.piece import (
    Piece,
    RecurrentStage,
    Scoring,
    in_tree_order,
    positions_of,
    recurrent_stages,
)
from prefixq_engine.state.kinds import KeyValues, Recurrent, StateKind
from prefixq_engine.state.pools import ModelState


class StepBackend(Protocol):
    """What a step needs of a `Backend`."""

    staging: Staging

    def attention_step(
        self, kind: KeyValues, slots: int, pieces: Sequence[Piece], staging: Staging
    ) -> AttentionStep: ...

    def recurrent_step(self, kind: Recurrent, stages: list[RecurrentStage], staging: Staging) -> RecurrentStep: ...


class ScoredRows(NamedTuple):
    key: int
    scoring: Scoring
    first_row: int


class Step:
    """A plan's pieces, laid end to end with a row for each token."""

    def __init__(
        self,
        backend: StepBackend,
        state: ModelState,
        plan: Sequence[Piece],
        *,
        keep_order: bool = False,
        staging: Staging | None = None,
    ) -> None:
        """The rows are in tree order, unless `keep_order`. `staging` replaces the backend's."""
        self._backend = backend
        self._state = state
        staging = staging or backend.staging
        pieces = self._pieces = plan if keep_order else in_tree_order(plan)
        starts = accumulate((piece.rows for piece in pieces), initial=0)
        first_rows = dict(zip((piece.key for piece in pieces), starts, strict=False))

        self.tokens = staging(np.concatenate([np.empty(0, np.int64), *(piece.tokens for piece in pieces)]))
        self.positions = staging(positions_of(pieces))
        sampled = [piece for piece in pieces if piece.samples]
        self.sampled_keys = [piece.key for piece in sampled]
        self.sampled_rows = staging(np.array([first_rows[piece.key] + piece.rows - 1 for piece in sampled], np.int64))
        self.scored = [
            ScoredRows(piece.key, piece.scoring, first_rows[piece.key] + piece.scoring.positions.start - piece.start)
            for piece in pieces
            if piece.scoring
        ]

        self._attention: dict[StateKind, AttentionStep] = {}
        self._recurrence: dict[StateKind, RecurrentStep] = {}
        for kind in dict.fromkeys(state.kinds.values()):
            if isinstance(kind, KeyValues):
                self._attention[kind] = backend.attention_step(kind, state.slots(kind), pieces, staging)
            else:
                stages = recurrent_stages(((piece, first_rows[piece.key]) for piece in plan), state.slots(kind))
                self._recurrence[kind] = backend.recurrent_step(kind, stages, staging)
        self._shared: dict[Hashable, Tensor] = {}

    def narrowed(self) -> "Step":
        """A step of the sampled rows alone, in their order, for layers that read state and write none."""
        last_rows = [piece.last_row() for piece in self._pieces if piece.samples]
        return Step(self._backend, self._state, last_rows, keep_order=True)

    def once(self, key: Hashable, compute: Callable[[], Tensor]) -> Tensor:
        """Computes what several layers need, such as RoPE's rotations, for the first that asks."""
        if key not in self._shared:
            self._shared[key] = compute()
        return self._shared[key]

    def start_over(self) -> None:
        """Forgets what `once` has computed, so that the next pass computes it again."""
        self._shared.clear()

    def store_kv(self, layer: int, keys: Tensor, values: Tensor) -> None:
        """Both are [rows, kv heads, size]. All pieces write before any reads, so they share a prefix within a step."""
        self._attention[self._state.kinds[layer]].write(self._state.key_values[layer], keys, values)

    def attend(self, layer: int, queries: Tensor, scale: float) -> Tensor:
        """Each of the [rows, heads, size] attends to its past, as `layer` has stored it."""
        return self._attention[self._state.kinds[layer]].attend(self._state.key_values[layer], queries, scale)

    def convolve(self, layer: int, x: Tensor, taps: Tensor) -> Tensor:
        """See `RecurrentStep`."""
        return self._recurrence[self._state.kinds[layer]].convolve(self._state.recurrent[layer], x, taps)

    def delta_rule(
        self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, decay: Tensor, strength: Tensor
    ) -> Tensor:
        """See `RecurrentStep`."""
        recurrence = self._recurrence[self._state.kinds[layer]]
        return recurrence.delta_rule(self._state.recurrent[layer], queries, keys, values, decay, strength)
