"""Continuous batching with chunked prefill: which pieces of which sequences run in the next step."""

from collections.abc import Callable, Iterable

from prefixq_engine.cache.prefix_cache import PrefixCache
from prefixq_engine.cache.prompt_trie import Entry
from prefixq_engine.scheduling.sequence import Piece, Sequence
from prefixq_engine.settings import StepLimits
from prefixq_engine.tokens import Tokens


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
        self.admitting = True
        self.ready: Callable[[Sequence], bool] = lambda _: True
        """Waiting sequences that are not ready let others pass."""
        self._announced: list[tuple[list[Entry], set[Sequence]]] = []

    def add(self, sequences: Iterable[Sequence]) -> None:
        """Sorted prompts walk their tree depth first, so a prefix is done with before the next needs memory."""
        for sequence in sorted(sequences, key=lambda sequence: (sequence.salt or "", sequence.tokens.tobytes())):
            self._expect(sequence)
            self.waiting.append(sequence)
        self.waiting.sort(key=lambda sequence: -sequence.priority)

    def add_forks(self, forks: list[Sequence]) -> None:
        """They start next, while their prompt is still in memory."""
        for sequence in forks:
            self._expect(sequence)
        self.waiting = sorted(forks + self.waiting, key=lambda sequence: -sequence.priority)

    def announce(self, prompts: Iterable[tuple[str, Tokens]], until: Iterable[Sequence]) -> None:
        """Prompts that are still queued elsewhere, with their salts. They count as waiting until those have ended."""
        entries = [self._cache.expected.add(salt, tokens[:-1]) for salt, tokens in prompts]
        self._announced.append((entries, set(until)))

    def remove(self, sequence: Sequence) -> None:
        """Call between steps, for a sequence that has finished or is cancelled."""
        if sequence.node is None:
            if sequence in self.waiting:  # A fork may end with its first token, before it is added.
                self.waiting.remove(sequence)
            self._forget(sequence)
        else:
            self.running.remove(sequence)
            self._cache.release(sequence)
        for entries, sequences in self._announced:
            sequences.discard(sequence)
            while entries and not sequences:
                self._cache.expected.remove(entries.pop())
        self._announced = [announced for announced in self._announced if announced[0]]

    def shrink(self) -> bool:
        """Halve the steps from now on. Returns False if they cannot be smaller."""
        before = self._limits
        self._limits = StepLimits(max(1, before.prefill_tokens // 2), max(1, before.sequences // 2))
        return self._limits != before

    def rewind(self) -> None:
        """After a step that was planned and did not run: all running sequences wait again, and publish nothing."""
        for sequence in self.running:
            self._cache.withdraw(sequence)
            self._expect(sequence)
        self.waiting, self.running = self.running + self.waiting, []

    def plan(self) -> list[Piece]:
        """The caller must run the pieces, and append a token to each sequence that samples, before it plans again."""
        self._cache.settle()
        running = len(self.running)
        prefilling = [sequence for sequence in self.running if not sequence.decoding]
        pieces = self._decode()
        admitting = self.admitting and len(self.running) == running
        prefilling = [sequence for sequence in prefilling if sequence.node is not None]
        budget = self._limits.prefill_tokens
        while budget > 0:
            sequence = prefilling.pop(0) if prefilling else self._admit() if admitting else None
            piece = self._cache.prefill(sequence, budget, alone=len(self.running) == 1) if sequence else None
            if piece is None:
                break
            pieces.append(piece)
            budget = budget - piece.rows if piece.samples else 0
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
        self._expect(sequence)
        self.waiting.insert(0, sequence)
        self.waiting.sort(key=lambda sequence: -sequence.priority)

    def _admit(self) -> Sequence | None:
        sequence = next(filter(self.ready, self.waiting), None) if len(self.running) < self._limits.sequences else None
        if sequence is None or not self._cache.admit(sequence, self.running):
            return None
        self.waiting.remove(sequence)
        self._forget(sequence)
        self.running.append(sequence)
        return sequence

    def _expect(self, sequence: Sequence) -> None:
        if sequence.salt is not None:
            sequence.entry = self._cache.expected.add(sequence.salt, sequence.tokens[:-1])

    def _forget(self, sequence: Sequence) -> None:
        if sequence.entry is not None:
            self._cache.expected.remove(sequence.entry)
            sequence.entry = None
