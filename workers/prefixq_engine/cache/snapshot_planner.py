"""Where along a sequence snapshots are taken. Which of them stay is decided in `snapshots`."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple

from prefixq_engine.cache.prompt_trie import Fork

CHANCE_MATCH = 2
"""Prompts share so many tokens by chance."""
LEAST_FORK_SAVING = 8
"""A fork gets a snapshot if that saves its prompts so many tokens together. So none of them loses that many."""
INTERVAL = 512
"""No position is further than this behind a snapshot, while memory lasts."""

MARGIN = 48
MARGIN_FROM = 2048
"""Today's prompts may share their first words behind a long prefix by chance, and tomorrow's not. So a fork that ends
a stretch of MARGIN_FROM tokens also gets a snapshot, and a checkpoint, MARGIN tokens before it."""

FAN_OUT = 16
FAN_OUT_PREFIX = 128
ONE_OFF_SUFFIX = 256
"""Where FAN_OUT prompts part behind a prefix of FAN_OUT_PREFIX tokens or more, as texts to label do behind their
instructions, the next ONE_OFF_SUFFIX tokens are hardly ever asked for again."""


class SnapshotPoint(NamedTuple):
    position: int
    end: bool
    """Whether it is the end of the prompt, where a repeat would go on."""


class SnapshotPlanner:
    """For one sequence, from its admission on."""

    def __init__(
        self,
        prompt_length: int,
        likely_forks: list[int],
        past_forks: list[Fork],
        *,
        shared: int,
        last_snapshot: int,
        lead: int,
    ) -> None:
        """`likely_forks` are sorted positions, such as the starts of messages. At `shared` it leaves the tree.

        Snapshots stand `lead` tokens before their forks. A prompt that is scored must start one row before its own.
        """
        self._lead = lead
        self._prompt_end = prompt_length - 1 - lead  # A prompt's last token always runs.
        self._likely_forks = [position - lead for position in likely_forks]
        self._past_forks = past_forks
        self._shared = shared
        self._last_snapshot = last_snapshot
        self._expected_forks: list[Fork] = []

    def expect(self, forks: Iterable[Fork]) -> None:
        """Learns where the prompts that now wait part from this one."""
        self._expected_forks = list(forks)

    def next_point(self, start: int, stop: int) -> SnapshotPoint | None:
        """The first place for a snapshot from `start` to `stop`, both included. Report it with `note_snapshot`."""
        start = max(start, self._last_snapshot + 1)
        prompts_at = Counter({fork.position - self._lead: fork.prompts for fork in self._expected_forks})
        prompts_at[self._shared] += 1  # A fork that this sequence found in the tree may well be used again.
        likely = self._likely_forks[bisect_left(self._likely_forks, start) : bisect_right(self._likely_forks, stop)]
        stretches = pairwise([0, *sorted(prompts_at)])
        required = {after - MARGIN for before, after in stretches if after - before >= MARGIN_FROM}
        required.add(max(start, self._last_snapshot + INTERVAL))

        candidates = {*prompts_at, *likely, *required, self._prompt_end}
        for position in sorted(each for each in candidates if start <= each <= stop):
            saved = position - self._last_snapshot
            pays = saved > CHANCE_MATCH and saved * prompts_at[position] >= LEAST_FORK_SAVING
            end = position == self._prompt_end
            guessed = end or (position in likely and position < self._prompt_end)
            if pays or position in required or (guessed and not self.in_one_off_suffix(position)):
                return SnapshotPoint(position, end)
        return None

    def interval_has_passed(self, position: int) -> bool:
        return position >= self._last_snapshot + INTERVAL

    def note_snapshot(self, position: int) -> None:
        self._last_snapshot = position

    def in_one_off_suffix(self, position: int) -> bool:
        """Whether many prompts part shortly before `position`, so that no other is likely to reach it."""
        shortly_before = range(max(FAN_OUT_PREFIX, position - ONE_OFF_SUFFIX), position)
        forks = self._past_forks + self._expected_forks
        return sum(fork.diverging for fork in forks if fork.position in shortly_before) >= FAN_OUT
