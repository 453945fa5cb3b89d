"""Plans for made-up prompts, in a cache of their own. Checks and warm-ups run them without touching the engine's."""

from collections.abc import Iterator

from prefixq_engine.cache.budget import MemoryNeeds, PoolSizes
from prefixq_engine.cache.prefix_cache import PrefixCache
from prefixq_engine.scheduling.layout import Layout
from prefixq_engine.scheduling.scheduler import Scheduler
from prefixq_engine.scheduling.sequence import Sequence
from prefixq_engine.settings import StepLimits
from prefixq_engine.tokens import as_tokens


class DryRun:
    """Iterate over it for the steps' layouts. Each sampled token is made up too."""

    def __init__(
        self,
        needs: MemoryNeeds,
        prompts: list[list[int]],
        *,
        step_tokens: int = StepLimits.prefill_tokens,
        max_tokens: int = 1,
        shared: bool = False,
        scored: bool = False,
    ) -> None:
        self._sequences = [
            Sequence(
                key,
                as_tokens(prompt),
                max_tokens,
                salt="" if shared else None,
                scored_alternatives=0 if scored else None,
            )
            for key, prompt in enumerate(prompts)
        ]
        tokens = sum(sequence.most_slots for sequence in self._sequences)
        rolling = 0
        if needs.rolling_bytes:
            rolling = 2 * tokens if needs.window else 2 * len(prompts)
        self.sizes = PoolSizes(tokens, rolling)
        """Of the pools that the steps need."""
        self._scheduler = Scheduler(PrefixCache(needs, self.sizes), StepLimits(step_tokens))
        self._scheduler.add(self._sequences)

    def __iter__(self) -> Iterator[Layout]:
        while pieces := self._scheduler.plan():
            yield Layout(pieces)
            for piece in pieces:
                sequence = self._sequences[piece.key]
                if piece.stop == sequence.most_slots:
                    self._scheduler.remove(sequence)
                elif piece.samples:
                    sequence.append(piece.key + piece.stop % 3)
