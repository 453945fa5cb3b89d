"""Removes a model's bias towards some choices, without any known answer (batch calibration, Zhou et al., 2023)."""

import math
from collections.abc import Sequence

UNIT = 1 << 40
"""Logprobs are summed as whole multiples of its inverse, so that the order of the rows changes no bit."""


class Calibration:
    """A choice's bias is its mean logprob over the rows. That assumes that each choice is right for some of them."""

    def __init__(self, choices: int) -> None:
        self._sums = [0] * choices
        self._rows = 0

    def add(self, logprobs: Sequence[float]) -> None:
        self._sums = [total + round(logprob * UNIT) for total, logprob in zip(self._sums, logprobs, strict=True)]
        self._rows += 1

    def probabilities(self, logprobs: Sequence[float]) -> list[float]:
        """Takes those of a row that was added. One row alone shows no bias, so it keeps its probabilities."""
        scores = list(logprobs)
        if self._rows > 1:
            scores = [score - total / (self._rows * UNIT) for score, total in zip(scores, self._sums, strict=True)]
        largest = max(scores)
        weights = [math.exp(score - largest) for score in scores]
        total_weight = math.fsum(weights)
        return [weight / total_weight for weight in weights]
