"""Continuous batching with chunked prefill: which pieces of which sequences run in the next step."""

from collections.abc import Iterable
from dataclasses import dataclass

from prefixq_engine.planning.prefix_cache import PrefixCache
from prefixq_engine.planning.sequence import Piece, Sequence


@dataclass(frozen=True)
class StepLimits:
    prefill_tokens: int = 512
    sequences: int = 128


class Scheduler:
    """Every answer under way gets one token a step, and prompts fill the step up, one after another.

    A sequence is admitted only when all prompts before it are planned to their ends. So it finds in the tree all
    that it shares with them, and requests that arrive together compute their prefix once without waiting.
    """

    def __init__(self, cache: PrefixCache, limits: StepLimits) -> None:
        self._cache = cache
        self._limits = limits
        self.waiting: list[Sequence] = []
        self.running: list[Sequence] = []

    def add(self, sequences: Iterable[Sequence]) -> None:
        """Sorted prompts walk their tree depth first, so a prefix is done with before the next needs memory."""
        self.waiting += sorted(sequences, key=lambda sequence: (sequence.salt or "", sequence.tokens.tobytes()))
        self.waiting.sort(key=lambda sequence: -sequence.priority)

    def remove(self, sequence: Sequence) -> None:
        """Call between steps, for a sequence that has finished or is cancelled."""
        if sequence.node is None:
            self.waiting.remove(sequence)
        else:
            self.running.remove(sequence)
            self._cache.release(sequence)

    def plan(self) -> list[Piece]:
        """The caller must run the pieces, and append a token to each sequence that samples, before it plans again."""
        running = len(self.running)
        prefilling = [sequence for sequence in self.running if not sequence.decoding]
        pieces = self._decode()
        admitting = len(self.running) == running
        prefilling = [sequence for sequence in prefilling if sequence.node is not None]
        budget = self._limits.prefill_tokens
        while budget > 0:
            sequence = prefilling.pop(0) if prefilling else self._admit() if admitting else None
            if sequence is None:
                break
            pieces.append(self._cache.prefill(sequence, budget))
            budget -= pieces[-1].rows
        return pieces

    def _decode(self) -> list[Piece]:
        """Out of memory, the youngest sequence gives way. The oldest never does, so whatever fits alone finishes."""
        pieces = []
        for sequence in self.running.copy():
            while sequence.decoding:
                if piece := self._cache.decode(sequence):
                    pieces.append(piece)
                else:
                    self._preempt()
        return pieces

    def _preempt(self) -> None:
        sequence = self.running.pop()
        self._cache.release(sequence)
        self.waiting.insert(0, sequence)
        self.waiting.sort(key=lambda sequence: -sequence.priority)

    def _admit(self) -> Sequence | None:
        if not self.waiting or len(self.running) >= self._limits.sequences or not self._cache.admit(self.waiting[0]):
            return None
        self.running.append(self.waiting.pop(0))
        return self.running[-1]
