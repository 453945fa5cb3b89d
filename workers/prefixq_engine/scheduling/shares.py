"""Whose turn it is: the highest priority's, and there the tenant's that has had the fewest tokens."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

MOST_LEAD = 1 << 17
"""A party that has lacked memory for long is owed no more tokens than this, so that it cannot shut the others out."""


class Party(NamedTuple):
    """The sequences of one tenant at one priority."""

    priority: int
    tenant: str


class Shares:
    """A party is owed tokens only for steps in which it wanted more than it got. So idle time earns no credit."""

    def __init__(self) -> None:
        self._leads: dict[Party, int] = {}
        """How many more tokens each has had than the least served at its priority."""
        self._last_tokens: Mapping[Party, int] = {}

    def lead(self, party: Party) -> int:
        return self._leads.get(party, 0)

    def rank(self, party: Party) -> tuple[int, int, int, str]:
        """The lowest goes first. Of those that are even, that is the one that took least in the last step."""
        return -party.priority, self.lead(party), self._last_tokens.get(party, 0), party.tenant

    def count_step(self, tokens: Mapping[Party, int], held_back: Collection[Party]) -> None:
        """Takes a step's tokens for every party that is there, and those parties that could have used more."""
        self._last_tokens = tokens
        served = {party: self.lead(party) + count for party, count in tokens.items()}
        least: dict[int, int] = {}
        """By priority."""
        for party in held_back:
            least[party.priority] = min(served[party], least.get(party.priority, served[party]))
        leads = {party: own - least.get(party.priority, own) for party, own in served.items()}
        self._leads = {party: min(max(0, lead), MOST_LEAD) for party, lead in leads.items()}
