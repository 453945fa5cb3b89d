"""A step's plan is a tuple of pieces. They are values: nothing in them changes when the tree or a sequence does."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from prefixq_engine.cache.rolling import Stage
from prefixq_engine.cache.slots import NO_SLOTS, Slots
from prefixq_engine.tokens import Tokens


class Ancestor(NamedTuple):
    """A node of the prefix tree, as it was when the step was planned."""

    identity: int
    """Equal in two pieces of one step if they pass through the same node."""
    stop: int


@dataclass(frozen=True, slots=True)
class Scoring:
    """The positions of a piece whose logits score the prompt's next token."""

    positions: range
    next_tokens: Tokens
    alternatives: int


@dataclass(frozen=True, slots=True)
class Piece:
    """Positions `start` to `stop` of a sequence, which one step runs through the model as a row each."""

    key: int
    """The sequence's."""
    tokens: Tokens
    """Of its rows."""
    start: int
    stop: int
    slots: Slots
    """The KV slots of positions 0 to `stop`."""
    stored: int
    """Keys and values before this position are in their slots already, where others read them, and are not written."""
    stages: tuple[Stage, ...]
    """The way of its rolling state. Empty if the model has none."""
    ancestors: tuple[Ancestor, ...]
    """From the root on."""
    samples: bool
    """Whether it ends at the sequence's newest token, so that its last logits choose the next."""
    decodes: bool
    """Whether it is one generated token."""
    scoring: Scoring | None = None

    @property
    def rows(self) -> int:
        return self.stop - self.start

    def window_slots(self) -> Slots:
        """The window before the first row, then a slot for each row."""
        return np.concatenate([self.stages[0].source, *(stage.target for stage in self.stages)])

    def shared_path(self) -> tuple[Ancestor, ...]:
        """The ancestors all of whose keys its first row sees."""
        return tuple(node for node in self.ancestors if node.stop <= self.start + 1)

    def last_row(self) -> "Piece":
        """The piece of its last row alone, which writes nothing. It is for attention layers that only read."""
        stages: tuple[Stage, ...] = ()
        if self.stages:
            window = self.window_slots()
            stages = (Stage(1, window[:-1], window[-1:]),)
        return replace(self, tokens=self.tokens[-1:], start=self.stop - 1, stored=self.stop, stages=stages)


def in_tree_order(pieces: Sequence[Piece]) -> list[Piece]:
    """Makes the pieces below any one node neighbours, so that the rows which share keys are consecutive."""
    return sorted(pieces, key=Piece.shared_path)


def positions_of(pieces: Sequence[Piece]) -> NDArray[np.int64]:
    """The position of each row."""
    return np.concatenate([np.empty(0, np.int64), *(np.arange(piece.start, piece.stop) for piece in pieces)])


def kv_targets(pieces: Sequence[Piece], window: int | None, spare_slot: int) -> Slots:
    """The slot that gets each row's key and value. Rows that are stored already write to the spare one."""
    targets = [NO_SLOTS]
    for piece in pieces:
        if window:
            targets += [stage.target for stage in piece.stages]
        else:
            skipped = min(piece.rows, max(0, piece.stored - piece.start))
            targets += [np.full(skipped, spare_slot), piece.slots[piece.start + skipped :]]
    return np.concatenate(targets)


class RecurrentStage(NamedTuple):
    """A `Stage` of recurrent state, placed among a step's rows."""

    first_row: int
    rows: int
    source: int
    target: int


def recurrent_stages(placed: Iterable[tuple[Piece, int]], zero_slot: int) -> list[RecurrentStage]:
    """Takes each piece with its first row, in the plan's order. A stage then follows the one whose state it takes."""
    stages = []
    for piece, row in placed:
        for stage in piece.stages:
            source = int(stage.source[0]) if len(stage.source) else zero_slot
            stages.append(RecurrentStage(row, stage.rows, source, int(stage.target[0])))
            row += stage.rows
    return stages
