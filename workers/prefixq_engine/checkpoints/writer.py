"""Decides which prefixes of a computed prompt become checkpoints, and writes them in the background."""

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait

from prefixq_engine.backends.step import ModelState
from prefixq_engine.cache.placement import MARGIN, MARGIN_FROM
from prefixq_engine.cache.prefix_cache import PrefixCache
from prefixq_engine.checkpoints.reader import Known
from prefixq_engine.checkpoints.stats import TransferStats
from prefixq_engine.checkpoints.store import Part, Store, StoreFull
from prefixq_engine.checkpoints.transfer import Write
from prefixq_engine.scheduling.sequence import Sequence
from prefixq_engine.state.memory import Overwritten

MOST_PENDING = 64
REST_SECONDS = 1
"""After a store has refused a write."""
CONVERSATION = 3
"""A chat with so many message starts has had an answer already, and is likely to go on."""


class Persisting:
    def __init__(
        self,
        store: Store,
        cache: PrefixCache,
        known: dict[Sequence, Known],
        stats: TransferStats,
        least_tokens: int,
        after_index: Callable[[], Future[None]],
    ) -> None:
        self._after_index = after_index
        self._store, self._cache, self._known, self._stats = store, cache, known, stats
        self._least_tokens = least_tokens
        self._thread = ThreadPoolExecutor(1)
        self._pending: deque[tuple[Write, Future[bool]]] = deque()
        self._resting_until = 0.0

    def introduce(self, known: Known) -> None:
        """A lookup will not find what is still being written."""
        for write, _ in self._unfinished():
            _note(known, write.parts[-1])

    def consider(self, state: ModelState, sequence: Sequence) -> None:
        """Call when a sequence's prompt has just been computed."""
        self._unfinished()
        if (known := self._known.get(sequence)) is None or sequence.inexact or time.monotonic() < self._resting_until:
            return
        messages = sequence.messages
        system_prompt = messages[:1] if len(messages) > 1 else []
        forks = self._cache.forks(sequence)
        # If others share all but its last message, it is a ticket behind worked examples, and no conversation.
        conversation = messages[-1:] if len(messages) >= CONVERSATION and messages[-2] > max(forks) else []
        likely = {*forks, *system_prompt, *conversation, sequence.unreadable}
        for position in sorted({min(position, sequence.prompt_length - 1) for position in likely}):
            # One token's slack, since a prompt that is itself a checkpoint can use it only up to its last token.
            nearest = max((each for each in known.checkpoints if each <= position + 1), default=0)
            least = 1 if position == sequence.unreadable else self._least_tokens
            if position - nearest >= least:
                spare = position - nearest >= MARGIN_FROM and position not in messages
                for stop in (position - MARGIN, position) if spare else (position,):
                    prefix = self._cache.state_before(sequence, stop)
                    if (stop := len(prefix.slots)) - nearest >= least and stop not in known.checkpoints:
                        parts = [*known.chain.blocks(stop), known.chain.resume(stop)]
                        self._start(Write(self._store, state, prefix, parts, known.chain.numerics))

    def flush(self, alive: Callable[[], None]) -> None:
        """Wait for the pending writes, as long as they get on. Calls `alive` every second."""
        while pending := self._unfinished():
            if pending[0][0].stalled and pending[0][1].running():
                self._stats.count("write", "failed", "the store does not answer")
                return
            alive()
            wait([future for _, future in pending], 1)

    def _unfinished(self) -> deque[tuple[Write, Future[bool]]]:
        while self._pending and self._pending[0][1].done():
            write, written = self._pending.popleft()
            for known in () if written.result() else self._known.values():
                if known.chain.passes(write.parts[-1]):  # So that the next job with this prefix tries again.
                    known.checkpoints.discard(write.parts[-1].stop)
        return self._pending

    def _start(self, write: Write) -> None:
        if len(self._unfinished()) < MOST_PENDING:
            for known in self._known.values():
                _note(known, write.parts[-1])
            self._pending.append((write, self._thread.submit(self._run, write, self._after_index())))
        else:
            self._stats.count("write", "dropped", "the store is too slow")

    def _run(self, write: Write, rejections: Future[None]) -> bool:
        outcome, cause = "ok", None
        try:
            rejections.result()  # Or a damaged part could still pass for stored, and not be replaced.
            write.run()
        except Overwritten:
            outcome, cause = "dropped", "its memory was needed first; a larger --cache-memory would help"
        except Exception as error:  # A store may fail in the ways of any library behind it.
            outcome, cause = "full" if isinstance(error, StoreFull) else "failed", str(error) or repr(error)
            self._resting_until = time.monotonic() + REST_SECONDS
        self._stats.count("write", outcome, cause, write.bytes, time.monotonic() - write.started)
        return cause is None


def _note(known: Known, resume: Part) -> None:
    if known.chain.passes(resume):
        known.checkpoints.add(resume.stop)
