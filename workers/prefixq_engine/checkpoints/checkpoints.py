"""The engine's use of a store: what it is told, and when."""

from collections.abc import Iterable

from prefixq_engine.cache.prefix_cache import PrefixCache
from prefixq_engine.checkpoints.keys import BLOCK, Chain
from prefixq_engine.checkpoints.reader import LEAST_GAIN, Known, Restoring
from prefixq_engine.checkpoints.stats import TransferStats
from prefixq_engine.checkpoints.store import Store
from prefixq_engine.checkpoints.writer import Persisting
from prefixq_engine.numerics import KNOWN, Numerics
from prefixq_engine.scheduling.sequence import Sequence
from prefixq_engine.tokens import Tokens


class Checkpoints:
    def __init__(
        self, store: Store, cache: PrefixCache, model: str, numerics: Numerics, least_tokens: int, inexact: bool
    ) -> None:
        """`model` is the fingerprint of its files. A checkpoint must save `least_tokens` beyond the nearest one."""
        self._model, self._numerics, self._inexact = model, numerics, inexact
        self._known: dict[Sequence, Known] = {}
        self.stats = TransferStats()
        self.restoring = Restoring(store, cache, self._known, self.stats, inexact)
        self.persisting = Persisting(store, cache, self._known, self.stats, least_tokens, self.restoring.after_index)

    def add(self, sequences: Iterable[Sequence]) -> None:
        added = []
        for sequence in sequences:
            if sequence.salt is not None and sequence.prompt_length >= LEAST_GAIN:
                own = Chain(self._model, sequence.salt, sequence.tokens, self._numerics)
                known = self._known[sequence] = Known(own, self._foreign_chains(sequence.salt, sequence.tokens))
                self.persisting.introduce(known)
                added.append(sequence)
        self.restoring.look_up(added)

    def remove(self, sequence: Sequence) -> None:
        self._known.pop(sequence, None)

    def _foreign_chains(self, salt: str, prompt: Tokens) -> list[Chain]:
        """Those of other numerics. To notice that the store has any, the first block is enough."""
        if self.restoring.passed_over:
            return []
        tokens = prompt if self._inexact else prompt[:BLOCK]
        return [Chain(self._model, salt, tokens, numerics) for numerics in KNOWN if numerics != self._numerics]
