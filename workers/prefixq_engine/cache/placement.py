"""Where along a sequence snapshots are taken. Which of them stay is decided in `snapshots`."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise

from prefixq_engine.cache.prompt_trie import Fork

CHANCE_MATCH = 2
FORK_PAYS = 8
"""A fork gets a snapshot if that saves its prompts so many tokens together. So none of them loses that many."""
LADDER = 512
"""No position is further than this from a snapshot, while memory lasts."""

MARGIN = 48
MARGIN_FROM = 2048
"""Today's prompts may share their first words behind a long prefix by chance, and tomorrow's not. So a fork that ends
so long a stretch also gets a snapshot, and a checkpoint, a little before it."""

RUBRIC = 128
TICKET = 256
CROWD = 16
"""Where a crowd of prompts parts behind a rubric, what follows for the length of a ticket is hardly asked for again."""


@dataclass(frozen=True)
class Place:
    position: int
    end: bool = False
    """The end of a prompt or of an answer, where a repeat or a next turn would go on."""


class Placement:
    """The plan for one sequence, from its admission on."""

    def __init__(self, prompt_length: int, messages: list[int], earlier: list[Fork], shared: int, last: int) -> None:
        """`messages` are the positions at which one starts, and `shared` is where the sequence leaves the tree."""
        # One before the end, because a prompt's last token always runs.
        self._prompt_end = prompt_length - 1
        self._messages = messages
        self._earlier = earlier
        self._shared = shared
        self._last = last
        self._expected: list[Fork] = []

    def expect(self, forks: Iterable[Fork]) -> None:
        """Learn where the prompts that now wait part from this one."""
        self._expected = list(forks)

    def next(self, start: int, stop: int) -> Place | None:
        """The first place from `start` to `stop`, both included. Report it with `taken`."""
        start = max(start, self._last + 1)
        # A fork that this sequence found in the tree may well be used again.
        forks = Counter({fork.position: fork.prompts for fork in self._expected}) + Counter([self._shared])
        messages = self._messages[bisect_left(self._messages, start) : bisect_right(self._messages, stop)]
        sure = {after - MARGIN for before, after in pairwise([0, *sorted(forks)]) if after - before >= MARGIN_FROM}
        sure.add(max(start, self._last + LADDER))
        for position in sorted(at for at in {*forks, *messages, self._prompt_end, *sure} if start <= at <= stop):
            saved = position - self._last
            end = position == self._prompt_end
            guessed = end or (position in messages and position < self._prompt_end)
            pays = saved > CHANCE_MATCH and saved * forks[position] >= FORK_PAYS
            if pays or position in sure or (guessed and not self.in_ticket(position)):
                return Place(position, end)
        return None

    def rung_at(self, position: int) -> bool:
        return position >= self._last + LADDER

    def taken(self, position: int) -> None:
        self._last = position

    def in_ticket(self, position: int) -> bool:
        near = range(max(RUBRIC, position - TICKET), position)
        return sum(fork.diverging for fork in self._earlier + self._expected if fork.position in near) >= CROWD
