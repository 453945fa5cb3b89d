"""The engine's use of a store. Its methods belong to the engine's thread, and only `flush` waits long."""

from collections.abc import Callable, Iterable
from functools import lru_cache

import numpy as np

from prefixq_engine.checkpoints.keys import BLOCK, Chain
from prefixq_engine.checkpoints.payoff import Payoff
from prefixq_engine.checkpoints.reader import LEAST_GAIN, CheckpointReader
from prefixq_engine.checkpoints.stats import TransferStats
from prefixq_engine.checkpoints.store import Store
from prefixq_engine.checkpoints.stored import StoredPrefixes
from prefixq_engine.checkpoints.writer import CheckpointWriter
from prefixq_engine.numerics import KNOWN, Numerics
from prefixq_engine.scheduling.scheduler import Scheduler
from prefixq_engine.scheduling.sequence import Sequence
from prefixq_engine.state.pools import ModelState
from prefixq_engine.tokens import Tokens

IDLE_WAIT_SECONDS = 0.05
REMEMBERED_BLOCKS = 64


class Checkpoints:
    def __init__(
        self, store: Store, scheduler: Scheduler, model: str, numerics: Numerics, least_tokens: int, inexact: bool
    ) -> None:
        """`model` is the fingerprint of its files. A checkpoint must save `least_tokens` beyond the nearest one."""
        self._model = model
        self._numerics = numerics
        self._inexact = inexact
        self._by_key: dict[int, StoredPrefixes] = {}
        self.stats = TransferStats()
        self.payoff = Payoff()
        self._may_skip = True
        self._of_first_block = lru_cache(REMEMBERED_BLOCKS)(
            lambda salt, block: self._chains_of_others(salt, np.frombuffer(block, np.int32))
        )
        self._reader = CheckpointReader(store, scheduler, self._by_key, self.stats, self.payoff, inexact)
        self._writer = CheckpointWriter(
            store, scheduler, self._by_key, self.stats, self.payoff, least_tokens, self._reader.index_updated
        )

    def add(self, sequences: Iterable[Sequence]) -> None:
        """Starts looking for the checkpoints of new, waiting sequences."""
        added = []
        for sequence in sequences:
            if sequence.salt is not None and sequence.prompt_length >= LEAST_GAIN:
                chain = Chain(self._model, sequence.salt, sequence.tokens, self._numerics)
                stored = StoredPrefixes(sequence, chain, self._foreign_chains(sequence.salt, sequence.tokens))
                self._by_key[sequence.key] = stored
                self._writer.tell_of_pending_writes(stored)
                added.append(stored)
        self._reader.look_up(added)

    def remove(self, keys: Iterable[int]) -> None:
        """Forgets sequences that have ended. Unknown keys are ignored."""
        for key in keys:
            self._by_key.pop(key, None)

    def restore(self, state: ModelState) -> Callable[[Sequence], bool]:
        """Call before each plan, to move reads on. Returns the test of whether a waiting sequence may start."""
        if self._reader.advance(state):
            return self._reader.is_ready
        return lambda _: False  # Those that run must first leave room for the next checkpoint.

    def wait_for_store(self) -> None:
        """Waits a moment for a lookup or a read. It is for an engine that has nothing else to do."""
        self._reader.wait(IDLE_WAIT_SECONDS)

    def abandon_read(self) -> None:
        """Call before the pools are replaced."""
        self._reader.abandon()

    def persist(self, state: ModelState, sampled_keys: Iterable[int]) -> None:
        """Call when a step has been launched. Starts writing what pays, of the prompts that it completes."""
        for key in sampled_keys:
            stored = self._by_key.get(key)
            if stored and len(stored.sequence.tokens) == stored.sequence.prompt_length:
                self._writer.consider(state, stored)

    def count_step(self, rows: int, seconds: float) -> None:
        """Takes the device's time for a step. From then on, only what is faster than prefill is written and read.

        An engine that never calls this writes and reads everything, whatever the timing.
        """
        if self._may_skip:
            self.payoff.count_step(rows, seconds)

    def skip_nothing(self) -> None:
        """Call before the first step, to test or time checkpoints that may not pay."""
        self._may_skip = False

    def flush(self, alive: Callable[[], None]) -> None:
        """Waits for the pending writes, as long as they get on. Calls `alive` every second."""
        self._writer.flush(alive)

    def _foreign_chains(self, salt: str, prompt: Tokens) -> list[Chain]:
        """Those of other numerics. To notice that the store has any, the first block is enough."""
        if self._reader.passed_over:
            return []
        if self._inexact:
            return self._chains_of_others(salt, prompt)
        return self._of_first_block(salt, prompt[:BLOCK].tobytes())

    def _chains_of_others(self, salt: str, tokens: Tokens) -> list[Chain]:
        return [Chain(self._model, salt, tokens, numerics) for numerics in KNOWN if numerics != self._numerics]
