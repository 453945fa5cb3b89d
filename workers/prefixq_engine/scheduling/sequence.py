"""A job as the scheduler sees it, and the piece of it that one step computes."""

from dataclasses import dataclass

import numpy as np

from prefixq_engine.cache.history import Miss
from prefixq_engine.cache.placement import Placement
from prefixq_engine.cache.prefix_tree import Node
from prefixq_engine.cache.prompt_trie import Entry
from prefixq_engine.cache.slots import NO_SLOTS, Slots
from prefixq_engine.tokens import Tokens


class Sequence:
    def __init__(self, key: int, prompt: Tokens, max_tokens: int, priority: int = 0, salt: str | None = "") -> None:
        self.key = key
        self.priority = priority
        self.salt = salt
        """Only sequences with the same salt share prefixes. None shares nothing."""
        self.inexact = False
        """Whether it may go on from state of other numerics. Its salt then keeps it apart from exact sequences."""
        self.prompt_length = len(prompt)
        self.most_slots = len(prompt) + max_tokens - 1
        """The last generated token is never fed to the model."""
        self.tokens = prompt
        """The prompt, then what has been generated."""
        self.messages: list[int] = []
        """The positions at which the prompt's messages start."""

        self.scored: int | None = None
        """If the prompt is scored: the positions before this have had their logits."""

        self.entry: Entry | None = None
        """Its place among the expected prompts while it waits."""
        self.node: Node | None = None
        """Where the sequence stands in the tree while it runs. Slots up to there are the tree's, the rest its own."""
        self.slots = NO_SLOTS
        """By position. May reach beyond `tokens`, as room for the answer."""
        self.position = 0
        """Tokens before this are computed, or will be in the step being planned."""
        self.rolling = NO_SLOTS
        """The slots of its window or recurrent state at `position`."""
        self.own_from = 0
        """Rolling slots of earlier positions are shared with a snapshot or a sibling."""
        self.placement: Placement | None = None

        self.furthest = 0
        """The highest position ever reached. It is ahead of `position` after a preemption."""
        self.prefilled = 0
        """Prompt tokens computed for this sequence, each counted once."""
        self.recomputed = 0
        """Tokens computed again after a preemption."""
        self.missed: dict[Miss, int] = {}
        """Prompt tokens that it shares with earlier work and could not reuse."""
        self.shared = 0
        """How much of it the tree had when it started."""
        self.restored = 0
        """Tokens that were loaded from a checkpoint for it."""
        self.unreadable = 0
        """The length of its checkpoint, if that could not be loaded."""

    @property
    def decoding(self) -> bool:
        return self.position >= self.prompt_length and self.position == len(self.tokens) - 1

    def fork(self, key: int) -> "Sequence":
        """Another answer to the prompt that this one has just computed."""
        other = Sequence(key, self.tokens, self.most_slots - self.prompt_length + 1, self.priority, self.salt)
        other.furthest = self.prompt_length
        other.inexact = self.inexact
        return other

    def append(self, token: int) -> None:
        self.tokens = np.append(self.tokens, np.int32(token))

    def advance(self, stop: int) -> None:
        """Move on to `stop`, and count the tokens passed as computed."""
        first_new = min(stop, max(self.position, self.furthest))
        self.recomputed += first_new - self.position
        self.prefilled += max(0, min(stop, self.prompt_length) - first_new)
        self.position, self.furthest = stop, max(stop, self.furthest)


@dataclass(frozen=True, slots=True)
class Stage:
    """Rows that take rolling state from some slots to others. A piece is cut into stages at its snapshots."""

    rows: int
    source: Slots
    """The window before the first row, or the one recurrent slot. Empty at the start of a sequence."""
    target: Slots
    """A window slot for each row, or the recurrent slot that gets the state after the last. That may be the source."""


@dataclass(frozen=True, slots=True)
class Piece:
    """Positions `start` to `stop` of a sequence, which one step runs through the model."""

    sequence: Sequence
    start: int
    stop: int
    slots: Slots
    """The slots of positions 0 to `stop`."""
    stored: int
    """Keys and values before this position are in their slots already, where others read them, and are not written."""
    stages: list[Stage]

    @property
    def rows(self) -> int:
        return self.stop - self.start

    def window_slots(self) -> Slots:
        """The window before the first row, then a slot for each row."""
        return np.concatenate([self.stages[0].source, *(stage.target for stage in self.stages)])

    def last_row(self) -> "Piece":
        """For attention layers that only read."""
        window = self.window_slots() if self.stages else NO_SLOTS
        stages = [Stage(1, window[:-1], window[-1:])] if self.stages else []
        return Piece(self.sequence, self.stop - 1, self.stop, self.slots, self.stop, stages)

    @property
    def scores(self) -> range:
        """The positions whose logits score the prompt's next token."""
        sequence = self.sequence
        if sequence.scored is None:
            return range(0)
        return range(max(self.start, sequence.scored), min(self.stop, sequence.prompt_length - 1))

    @property
    def samples(self) -> bool:
        """Whether the piece ends at the newest token, so that its logits choose the next."""
        return self.stop == len(self.sequence.tokens)
