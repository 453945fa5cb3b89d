"""The account of one sequence: which tokens were computed for it, and why some were not reused."""

from prefixq_engine.cache.cursor import Cursor
from prefixq_engine.request import Miss


class TokenUsage:
    def __init__(self, prompt_length: int) -> None:
        self._prompt_length = prompt_length
        self._furthest = 0
        """The highest position that it has ever reached. A preempted sequence goes back behind it."""
        self.prefilled = 0
        """Prompt tokens computed for this sequence, each counted once."""
        self.recomputed = 0
        """Tokens computed again after a preemption."""
        self.restored = 0
        """Tokens that were loaded from a checkpoint for it."""
        self.unreadable = 0
        """The length of its checkpoint, if that could not be loaded."""
        self.missed: dict[Miss, int] = {}
        """Prompt tokens that it shares with earlier work and could not reuse."""

    @property
    def cached(self) -> int:
        """Prompt tokens that were not computed for it."""
        return self._prompt_length - self.prefilled

    @property
    def decoded(self) -> int:
        """Generated tokens that went through the model, each counted once."""
        return max(0, self._furthest - self._prompt_length)

    def count(self, start: int, stop: int) -> None:
        """Counts these positions as computed."""
        if start == self._furthest >= self._prompt_length:  # As for nearly every row of an answer.
            self._furthest = stop
            return
        first_new = min(stop, max(start, self._furthest))
        self.recomputed += first_new - start
        self.prefilled += max(0, min(stop, self._prompt_length) - first_new)
        self._furthest = max(stop, self._furthest)

    def note_forked(self, position: int) -> None:
        """The tokens before `position` were computed for another answer."""
        self._furthest = position

    def note_restored(self, tokens: int) -> None:
        self.restored = tokens

    def note_unreadable(self, length: int) -> None:
        self.unreadable = max(self.unreadable, length)

    def note_admitted(self, cursor: Cursor, computed_before: int) -> None:
        """At its first start, finds why it cannot skip all the `computed_before` tokens that earlier work had."""
        if self._furthest:
            return
        lost = max(cursor.position, cursor.last_lost_snapshot())
        checkpoint_length = min(self.unreadable, self._prompt_length - 1)
        tokens = {
            Miss.OVER_BUDGET: lost - cursor.position,
            Miss.NO_SNAPSHOT: cursor.shared - lost,
            Miss.EVICTED: computed_before - cursor.shared,
            Miss.CHECKPOINT_FAILED: checkpoint_length - max(computed_before, cursor.shared),
        }
        self.missed = {reason: count for reason, count in tokens.items() if count > 0}
