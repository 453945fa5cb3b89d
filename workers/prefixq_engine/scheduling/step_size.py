"""How much the next step may hold: less for a while after memory ran out, and what fills a CUDA graph."""

from bisect import bisect_right
from collections.abc import Sequence

from prefixq_engine.settings import StepLimits

FIRST_WAIT = 256
"""After running out of memory, so many steps stay small. Each further time doubles that, as it costs the cache."""


class StepSize:
    def __init__(self, limits: StepLimits) -> None:
        self._full = limits
        self._halvings = 0
        self._wait = FIRST_WAIT // 2
        self._steps_to_growth = 0
        self._padded_rows: Sequence[int] = ()

    @property
    def sequences(self) -> int:
        return max(1, self._full.sequences >> self._halvings)

    @property
    def admissions(self) -> int:
        return self._full.admissions or self.sequences

    def prefill_tokens(self, decoding: int) -> int:
        """The prompt tokens beside so many decoding rows. Where steps are padded, they leave no padding."""
        most = max(1, self._full.prefill_tokens >> self._halvings)
        fitting = bisect_right(self._padded_rows, decoding + most)
        rows = self._padded_rows[fitting - 1] if fitting else 0
        return rows - decoding if rows > decoding else most

    def pad_to(self, rows: Sequence[int]) -> None:
        """From now on, steps are padded to the next of these sizes, which ascend."""
        self._padded_rows = rows

    def shrink(self) -> bool:
        """Call when a step has run out of memory. Halves the steps, or returns False if they cannot be smaller."""
        if max(self._full.prefill_tokens, self._full.sequences) >> self._halvings <= 1:
            return False
        self._halvings += 1
        self._wait *= 2
        self._steps_to_growth = self._wait
        return True

    def count_step(self) -> None:
        """Call for each step that had the memory it needed."""
        if self._halvings:
            self._steps_to_growth -= 1
            if self._steps_to_growth == 0:
                self._halvings -= 1
                self._steps_to_growth = self._wait
