"""What the store has of one sequence's prompt, as far as the reader and the writer know."""

from collections.abc import Iterable

from prefixq_engine.checkpoints.keys import Chain
from prefixq_engine.checkpoints.store import Part
from prefixq_engine.scheduling.sequence import Sequence


class StoredPrefixes:
    def __init__(self, sequence: Sequence, chain: Chain, foreign: list[Chain]) -> None:
        self.sequence = sequence
        self.chain = chain
        """The keys under the engine's own numerics."""
        self.foreign = foreign
        """Those under other numerics."""
        self.positions: set[int] = set()
        """Where the prompt has checkpoints of the engine's own numerics. Those that are being written count too."""
        self.looked_up = False
        self.loaded = False
        """Whether it has had its one read. With more, a tight cache could evict and read a checkpoint for ever."""
        self._candidates: list[Part] = []

    @property
    def chains(self) -> list[Chain]:
        return [self.chain, *self.foreign]

    @property
    def best(self) -> Part | None:
        """The last part of the longest stored prefix that the sequence could start behind."""
        return self._candidates[-1] if self._candidates else None

    def note_lookup(self, positions: Iterable[int], candidates: list[Part]) -> None:
        """`candidates` are the last parts of all such prefixes, the longest last."""
        self.looked_up = True
        self.positions.update(positions)
        self._candidates = candidates

    def note_loaded(self) -> None:
        self.loaded = True

    def note_damaged(self, stop: int) -> None:
        """The part that ends at `stop` is lost, and with it every prefix that needs it."""
        self._candidates = [part for part in self._candidates if part.stop < stop]
        self.positions = {position for position in self.positions if position < stop}

    def give_up_reading(self) -> None:
        self._candidates = []

    def note_writing(self, resume: Part) -> None:
        """Takes the resume object of any checkpoint, and ignores those that are no prefix of this prompt."""
        if self.chain.passes(resume):
            self.positions.add(resume.stop)

    def note_not_written(self, resume: Part) -> None:
        """Undoes `note_writing`, so that this sequence tries again."""
        if self.chain.passes(resume):
            self.positions.discard(resume.stop)
