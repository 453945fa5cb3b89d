"""The engine's use of a store: what it is told, and when."""

from collections.abc import Iterable

from prefixq_engine.checkpoints.keys import Chain
from prefixq_engine.checkpoints.persisting import Persisting
from prefixq_engine.checkpoints.restoring import LEAST_GAIN, Known, Restoring
from prefixq_engine.checkpoints.store import Store
from prefixq_engine.checkpoints.tally import Tally
from prefixq_engine.planning.prefix_cache import PrefixCache
from prefixq_engine.planning.sequence import Sequence


class Checkpoints:
    def __init__(self, store: Store, cache: PrefixCache, model: str, least_tokens: int, dtype: str = "float32") -> None:
        """`model` is the fingerprint of its files. A checkpoint must save `least_tokens` beyond the nearest one."""
        self._model, self._dtype = model, dtype
        self._known: dict[Sequence, Known] = {}
        self.tally = Tally()
        self.restoring = Restoring(store, cache, self._known, self.tally)
        self.persisting = Persisting(store, cache, self._known, self.tally, least_tokens, self.restoring.after_index)

    def add(self, sequences: Iterable[Sequence]) -> None:
        added = []
        for sequence in sequences:
            if sequence.salt is not None and sequence.prompt_length >= LEAST_GAIN:
                known = self._known[sequence] = Known(Chain(self._model, sequence.salt, sequence.tokens, self._dtype))
                if self._dtype != "float32":
                    known.exact = Chain(self._model, sequence.salt, sequence.tokens)
                self.persisting.introduce(known)
                added.append(sequence)
        self.restoring.look_up(added)

    def remove(self, sequence: Sequence) -> None:
        self._known.pop(sequence, None)
