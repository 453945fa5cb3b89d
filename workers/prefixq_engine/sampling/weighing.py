"""Finds the probabilities of an answer's choices, from the branches that it passes and from probes of the others."""

from collections import deque
from collections.abc import Sequence

from prefixq_engine.text.grammars.choices import Branch, ChoiceWeights

MOST_PROBES = 16
"""Of one answer at a time. Each has its own copy of the prompt's tokens."""


class Weighing:
    """A probe is a sequence that has the tokens before the choice, and those that lead to one deciding branch."""

    def __init__(self, weights: ChoiceWeights) -> None:
        self.weights = weights
        self.deepest = max((branch.depth for branch in weights.deciding), default=0)
        self.start: int | None = None
        """The position at which the choice begins, once the answer has reached it."""
        self.computed_tokens = 0
        """By its probes."""
        self._unprobed: deque[Branch] = deque()
        self._probes = 0

    def note_row(self, position: int, branch: Branch, logprobs: Sequence[float]) -> None:
        """Takes a row that chooses the token at `position` at this branch, and the candidates' logprobs."""
        self.start = position - branch.depth
        if logprobs:
            self.weights.record(branch, logprobs)

    def begin_probing(self) -> None:
        """Call when the answer has ended."""
        self._unprobed = deque(self.weights.unrecorded())

    def take_branches(self) -> list[Branch]:
        """Returns those that are to be probed now."""
        count = min(len(self._unprobed), MOST_PROBES - self._probes)
        self._probes += count
        return [self._unprobed.popleft() for _ in range(count)]

    def note_probed(self, computed_tokens: int) -> None:
        self._probes -= 1
        self.computed_tokens += computed_tokens

    @property
    def is_probing(self) -> bool:
        return bool(self._probes or self._unprobed)
