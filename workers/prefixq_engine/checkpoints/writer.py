"""Decides which prefixes of a computed prompt become checkpoints, and writes them in the background."""

import time
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import NamedTuple

from prefixq_engine.cache.snapshot_planner import MARGIN, MARGIN_FROM
from prefixq_engine.checkpoints.payoff import Payoff
from prefixq_engine.checkpoints.prefixes import bytes_beyond, prefix_in_memory
from prefixq_engine.checkpoints.stats import TransferStats
from prefixq_engine.checkpoints.store import Part, Store, StoreFull
from prefixq_engine.checkpoints.stored import StoredPrefixes
from prefixq_engine.checkpoints.transfer import Write
from prefixq_engine.scheduling.scheduler import Scheduler
from prefixq_engine.scheduling.sequence import Sequence
from prefixq_engine.state.memory import Overwritten
from prefixq_engine.state.pools import ModelState

MOST_PENDING = 64
REMEMBERED_SKIPS = 256
"""Many prompts ask for the same checkpoint, and it counts as skipped once."""
REST_SECONDS = 1
"""After a store has refused a write, none is started for so long."""
CONVERSATION = 3
"""A chat with so many message starts has had an answer already, and is likely to go on."""


class _Pending(NamedTuple):
    write: Write
    succeeded: Future[bool]
    size: int
    """The bytes that it adds to the nearest checkpoint."""


class CheckpointWriter:
    def __init__(
        self,
        store: Store,
        scheduler: Scheduler,
        by_key: Mapping[int, StoredPrefixes],
        stats: TransferStats,
        payoff: Payoff,
        least_tokens: int,
        index_updated: Callable[[], Future[None]],
    ) -> None:
        self._store = store
        self._scheduler = scheduler
        self._by_key = by_key
        self._stats = stats
        self._payoff = payoff
        self._least_tokens = least_tokens
        self._index_updated = index_updated
        self._thread = ThreadPoolExecutor(1)
        self._pending: deque[_Pending] = deque()
        self._skipped: deque[str] = deque(maxlen=REMEMBERED_SKIPS)
        self._resting_until = 0.0

    def tell_of_pending_writes(self, stored: StoredPrefixes) -> None:
        """Call for a new sequence, since a lookup does not find what is still being written."""
        self._collect_finished()
        for pending in self._pending:
            stored.note_writing(pending.write.parts[-1])

    def consider(self, state: ModelState, stored: StoredPrefixes) -> None:
        """Call when a running sequence's prompt has just been computed."""
        self._collect_finished()
        sequence = stored.sequence
        if sequence.inexact or time.monotonic() < self._resting_until:
            return
        for position in self._likely_reused(sequence):
            # One token's slack, since a prompt that is itself a checkpoint can use it only up to its last token.
            nearest = max((each for each in stored.positions if each <= position + 1), default=0)
            repairs = position == sequence.usage.unreadable
            if not self._saves_enough(position - nearest, repairs=repairs):
                continue
            if position - nearest >= MARGIN_FROM and position not in sequence.message_starts:
                self._write_prefix(state, stored, nearest, most=position - MARGIN, repairs=repairs)
            self._write_prefix(state, stored, nearest, most=position, repairs=repairs)

    def flush(self, alive: Callable[[], None]) -> None:
        """Waits for the pending writes, as long as they get on. Calls `alive` every second."""
        self._collect_finished()
        while self._pending:
            oldest = self._pending[0]
            if oldest.write.stalled and oldest.succeeded.running():
                self._stats.count("write", "failed", "the store does not answer")
                return
            alive()
            wait([pending.succeeded for pending in self._pending], 1)
            self._collect_finished()

    def _likely_reused(self, sequence: Sequence) -> list[int]:
        """The lengths of the prompt's prefixes that later prompts are likely to begin with, in order."""
        cursor = self._scheduler.running[sequence]
        waiting_forks = self._scheduler.cache.expected.forks(sequence.salt, sequence.tokens)
        forks = {fork.position for fork in waiting_forks}
        forks |= {node.stop for node in cursor.path.node.upwards() if len(node.children) > 1}
        forks.add(0 if sequence.usage.restored else cursor.shared)

        positions = {*forks, sequence.usage.unreadable}
        starts = sequence.message_starts
        if len(starts) > 1:  # The first message is a system prompt.
            positions.add(starts[0])
        # If others share all but its last message, those are worked examples, and it is no conversation.
        if len(starts) >= CONVERSATION and starts[-2] > max(forks):
            positions.add(starts[-1])
        return sorted({min(position, sequence.prompt_length - 1) for position in positions})

    def _saves_enough(self, tokens: int, *, repairs: bool) -> bool:
        return tokens >= (1 if repairs else self._least_tokens)

    def _write_prefix(
        self, state: ModelState, stored: StoredPrefixes, nearest: int, most: int, *, repairs: bool
    ) -> None:
        """Writes the longest prefix of at most so many tokens that is in memory, if it pays and is not stored already.

        `nearest` is the length of the longest checkpoint that it begins with. A repair always pays.
        """
        prefix = prefix_in_memory(self._scheduler.cache, self._scheduler.running[stored.sequence], most)
        length = len(prefix.slots)
        if not self._saves_enough(length - nearest, repairs=repairs) or length in stored.positions:
            return
        self._collect_finished()
        resume = stored.chain.resume(length)
        size = bytes_beyond(self._scheduler.cache, nearest, length)
        if not repairs and self._skips(resume, length - nearest, size):
            return
        if len(self._pending) >= MOST_PENDING:
            self._stats.count("write", "dropped", "the store is too slow")
            return
        for other in self._by_key.values():
            other.note_writing(resume)
        write = Write(self._store, state, prefix, [*stored.chain.blocks(length), resume], stored.chain.numerics)
        self._pending.append(_Pending(write, self._thread.submit(self._run, write, self._index_updated()), size))

    def _skips(self, resume: Part, tokens: int, size: int) -> bool:
        """Whether the checkpoint with this resume object would not pay. If so, that is counted."""
        pending_bytes = sum(pending.size for pending in self._pending)
        if self._payoff.should_write(tokens, size, pending_bytes):
            return False
        if resume.key not in self._skipped:
            self._skipped.append(resume.key)
            self._stats.count_skipped("write", self._payoff.describe(tokens, size))
        return True

    def _collect_finished(self) -> None:
        while self._pending and self._pending[0].succeeded.done():
            write, succeeded, _ = self._pending.popleft()
            if succeeded.result():
                self._payoff.writes.count(write.bytes, write.store_seconds)
            else:
                for stored in self._by_key.values():
                    stored.note_not_written(write.parts[-1])

    def _run(self, write: Write, index_updated: Future[None]) -> bool:
        """Runs in the writer's thread. Returns whether the checkpoint was written."""
        outcome = "ok"
        cause = None
        try:
            index_updated.result()  # Or a damaged part could still pass for stored, and not be replaced.
            write.run()
        except Overwritten:
            outcome = "dropped"
            cause = "its memory was needed first; if that is common, raise --cache-memory"
        except Exception as error:  # A store may fail in the ways of any library behind it.
            outcome = "full" if isinstance(error, StoreFull) else "failed"
            cause = str(error) or repr(error)
            self._resting_until = time.monotonic() + REST_SECONDS
        self._stats.count("write", outcome, cause, write.bytes, time.monotonic() - write.started)
        return cause is None
