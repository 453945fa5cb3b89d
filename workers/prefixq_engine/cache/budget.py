"""How `--cache-memory` is divided between the pool of full-attention keys and values and the pool of rolling state."""

from dataclasses import dataclass

TOKENS_PER_SNAPSHOT = 256
"""The pools are sized to fill at the same time if there is a snapshot or a running sequence for so many tokens."""
MOST_ROLLING_SHARE = 2 / 3
LEAST_CHUNK = 64
"""A window model has room to prefill so many tokens in a step, if there is memory for that at all."""
LEAST_TOKEN_BYTES = 32
"""What the tree's own arrays take, which bounds a model that has no full-attention layer."""


@dataclass(frozen=True)
class MemoryNeeds:
    """Summed over a model's layers."""

    token_bytes: int
    """One token's keys and values in the full-attention layers."""
    rolling_bytes: int = 0
    """One slot of rolling state: a token in the window layers, or the whole state of the recurrent ones."""
    window: int | None = None

    @property
    def reach(self) -> int:
        """The rolling slots that it takes to go on from a position, and so the size of a snapshot."""
        return self.window - 1 if self.window else 1

    def share_of(self, whole: "MemoryNeeds") -> float:
        """The most that these layers take of the `whole` model's cache, however that is divided."""
        return max(self.token_bytes / (whole.token_bytes or 1), self.rolling_bytes / (whole.rolling_bytes or 1))


@dataclass(frozen=True)
class PoolSizes:
    """In slots."""

    tokens: int
    rolling: int = 0


class Budget:
    def __init__(self, memory: int, needs: MemoryNeeds, most_states: int) -> None:
        """`most_states` is the number of running sequences and snapshots beyond which memory is of no use."""
        self._memory = memory
        self._needs = needs
        self._most_states = most_states
        self._token_bytes = max(needs.token_bytes, LEAST_TOKEN_BYTES)
        self._least_rolling = 1 if needs.rolling_bytes else 0
        if needs.window:  # A request that is shorter than the window needs no more of it than its own length.
            self._least_rolling = min(needs.reach + LEAST_CHUNK, memory // (self._token_bytes + needs.rolling_bytes))
        self.capacity = max(0, self._sizes(self._least_rolling).tokens)
        """The most tokens that one request may have."""
        if needs.window and self._least_rolling < needs.window:
            self.capacity = self._least_rolling

    def divide(self, longest_request: int = 0) -> PoolSizes:
        """Rolling state gives up half of its share, again and again, until the longest request fits."""
        needs = self._needs
        if not needs.rolling_bytes:
            return self._sizes(0)
        snapshot = needs.reach * needs.rolling_bytes
        share = min(snapshot / (snapshot + TOKENS_PER_SNAPSHOT * self._token_bytes), MOST_ROLLING_SHARE)
        rolling = min(int(self._memory * share) // needs.rolling_bytes, self._most_states * needs.reach)
        while rolling > self._least_rolling and self._sizes(rolling).tokens < longest_request:
            rolling //= 2
        return self._sizes(max(rolling, self._least_rolling))

    def _sizes(self, rolling: int) -> PoolSizes:
        return PoolSizes((self._memory - rolling * self._needs.rolling_bytes) // self._token_bytes, rolling)
