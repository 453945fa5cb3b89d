"""A plan's pieces, laid end to end with a row for each token."""

from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from prefixq_engine.cache.slots import NO_SLOTS, Slots
from prefixq_engine.scheduling.piece import PENDING, Piece, RecurrentStage, Scoring

Column = NDArray[np.int64]


class ScoredRows(NamedTuple):
    scoring: Scoring
    first_row: int


class Layout:
    """The pieces are in tree order: those below any one node are neighbours, and so are the rows that share keys.

    While the same sequences decode, a layout extends the last one. It then keeps that one's order and `lasting`.
    """

    def __init__(
        self, plan: Sequence[Piece], last: "Layout | None" = None, *, keep_order: bool = False, all_rows: bool = False
    ) -> None:
        """`last` is the layout of the step before. With `keep_order`, the pieces stay in the plan's order."""
        self._plan = plan
        self._paths = [piece.shared_path() for piece in plan]
        self._order: Sequence[int] = range(len(plan))
        self.lasting: dict[Hashable, Any] = {}
        """What backends have found out from the pieces' ancestors, and holds for every layout that extends this."""
        if last is not None and self._extends(last):
            self._order = last._order
            self.lasting = last.lasting
        elif not keep_order:
            self._order = sorted(self._order, key=self._paths.__getitem__)

        self.pieces = [plan[index] for index in self._order]
        self.starts = _column([piece.start for piece in self.pieces])
        self.stops = _column([piece.stop for piece in self.pieces])
        self._row_counts = self.stops - self.starts
        self.first_rows = self._row_counts.cumsum() - self._row_counts
        self.rows = int(self._row_counts.sum())

        sampled = [index for index, piece in enumerate(self.pieces) if piece.samples]
        self.sampled_keys = [self.pieces[index].key for index in sampled]
        self.sampled_rows = (self.first_rows + self._row_counts - 1)[sampled]
        self.scored = [
            ScoredRows(piece.scoring, first_row + piece.scoring.positions.start - piece.start)
            for piece, first_row in zip(self.pieces, self.first_rows.tolist(), strict=True)
            if piece.scoring
        ]
        self.all_rows = all_rows or bool(self.scored)
        """Whether the last layer's result is needed of every row, and not only of the sampled ones."""

    @cached_property
    def tokens(self) -> Column:
        """Each row's. Those that are pending are negative."""
        return np.concatenate([NO_SLOTS, *(piece.tokens for piece in self.pieces)], dtype=np.int64)

    @cached_property
    def positions(self) -> Column:
        """Each row's."""
        positions: Column = np.arange(self.rows) + np.repeat(self.starts - self.first_rows, self._row_counts)
        return positions

    def pending(self) -> tuple[Column, list[int]]:
        """The rows whose tokens the step before has yet to choose, and their sequences' keys."""
        indices = [index for index, piece in enumerate(self.pieces) if piece.tokens is PENDING]
        return self.first_rows[indices], [self.pieces[index].key for index in indices]

    def kv_targets(self, window: int | None, spare_slot: int) -> Slots:
        """The slot that gets each row's key and value. Rows that are stored already write to the spare one."""
        if window:
            return np.concatenate([NO_SLOTS, *(stage.target for piece in self.pieces for stage in piece.stages)])
        slots = np.concatenate([NO_SLOTS, *(piece.slots[piece.start :] for piece in self.pieces)])
        stored = np.repeat(_column([piece.stored for piece in self.pieces]), self._row_counts)
        return np.where(self.positions < stored, spare_slot, slots)

    def recurrent_stages(self, zero_slot: int) -> list[RecurrentStage]:
        """In the plan's order, in which a stage follows the one whose state it takes."""
        first_rows = np.empty_like(self.first_rows)
        first_rows[self._order] = self.first_rows
        stages = []
        for piece, row in zip(self._plan, first_rows.tolist(), strict=True):
            for stage in piece.stages:
                source = stage.source.item() if len(stage.source) else zero_slot
                stages.append(RecurrentStage(row, stage.rows, source, stage.target.item()))
                row += stage.rows
        return stages

    @cached_property
    def narrowed(self) -> "Layout":
        """That of the sampled rows alone, in their order."""
        return Layout([piece.last_row() for piece in self.pieces if piece.samples], keep_order=True)

    def _extends(self, last: "Layout") -> bool:
        """Whether each piece is the one row after that of `last`, at the same place in the tree."""
        return self._paths == last._paths and all(
            piece.decodes and before.decodes and piece.key == before.key and piece.start == before.stop
            for piece, before in zip(self._plan, last._plan, strict=True)
        )


def _column(numbers: list[int]) -> Column:
    return np.array(numbers, np.int64)
