"""A step's plan is a tuple of pieces. They are values: nothing in them changes when the tree or a sequence does."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from prefixq_engine.cache.prefix_tree import Ancestor
from prefixq_engine.cache.rolling import Stage
from prefixq_engine.cache.scores import TokenScore
from prefixq_engine.cache.slots import Slots
from prefixq_engine.tokens import Tokens, as_tokens

PENDING = as_tokens([-1])
"""The tokens of a piece whose one token the step before it has yet to choose."""


@dataclass(frozen=True, slots=True)
class Scoring:
    """The positions of a piece whose logits score the prompt's next token."""

    positions: range
    next_tokens: Tokens
    alternatives: int
    scores: list[TokenScore]
    """One for each position, which gets its result."""


class Piece(NamedTuple):
    """Positions `start` to `stop` of a sequence, which one step runs through the model as a row each."""

    key: int
    """The sequence's."""
    tokens: Tokens
    """Of its rows, or `PENDING`."""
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
        if self.ancestors[-1].stop <= self.start + 1:
            return self.ancestors
        return tuple(node for node in self.ancestors if node.stop <= self.start + 1)

    def last_row(self) -> "Piece":
        """The piece of its last row alone, which writes nothing. It is for attention layers that only read."""
        stages: tuple[Stage, ...] = ()
        if self.stages:
            window = self.window_slots()
            stages = (Stage(1, window[:-1], window[-1:]),)
        return self._replace(tokens=self.tokens[-1:], start=self.stop - 1, stored=self.stop, stages=stages)


class RecurrentStage(NamedTuple):
    """A `Stage` of recurrent state, placed among a step's rows."""

    first_row: int
    rows: int
    source: int
    target: int
