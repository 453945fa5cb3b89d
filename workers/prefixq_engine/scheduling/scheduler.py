"""Continuous batching with chunked prefill: which pieces of which sequences run in the next step."""

from collections.abc import Callable, Iterable

from prefixq_engine.cache.cursor import Cursor, Extent
from prefixq_engine.cache.prefix_cache import PrefixCache
from prefixq_engine.cache.prompt_trie import Entry
from prefixq_engine.scheduling.history import History
from prefixq_engine.scheduling.piece import PENDING, Piece, Scoring
from prefixq_engine.scheduling.sequence import Sequence
from prefixq_engine.scheduling.step_size import StepSize
from prefixq_engine.settings import StepLimits
from prefixq_engine.tokens import Tokens


class Scheduler:
    """Every answer under way gets one token a step, and prompts fill the step up, one after another.

    A sequence is admitted only when all prompts before it are planned to their ends. So it finds in the tree all
    that it shares with them, and requests that arrive together compute their prefix once without waiting.
    """

    def __init__(self, cache: PrefixCache, limits: StepLimits) -> None:
        self.cache = cache
        self.step_size = StepSize(limits)
        self.waiting: list[Sequence] = []
        """In the order in which they will start."""
        self.running: dict[Sequence, Cursor] = {}
        """The oldest first."""
        self._history = History()
        self._expected: dict[Sequence, Entry] = {}
        """Each waiting sequence's place in `cache.expected`."""
        self._announced: list[tuple[list[Entry], set[Sequence]]] = []

    def add(self, sequences: Iterable[Sequence]) -> None:
        """They wait in sorted order, which walks their tree depth first: a prefix is done with before the next."""
        in_order = sorted(sequences, key=lambda sequence: (sequence.salt or "", sequence.tokens.tobytes()))
        self._wait(in_order, first=False)

    def add_forks(self, forks: list[Sequence]) -> None:
        """They start next, while their prompt is still in memory."""
        self._wait(forks, first=True)

    def announce(self, prompts: Iterable[tuple[str, Tokens]], until: Iterable[Sequence]) -> None:
        """Takes prompts that are queued elsewhere, with their salts. They count as waiting until those have ended."""
        entries = [self.cache.expected.add(salt, tokens[:-1]) for salt, tokens in prompts]
        self._announced.append((entries, set(until)))

    def make_inexact(self, sequence: Sequence) -> None:
        """Lets a waiting sequence go on from state of other numerics, apart from all exact sequences."""
        self._stop_expecting(sequence)
        sequence.make_inexact()
        self._expect(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Call between steps, for a sequence that has finished or is cancelled."""
        if sequence in self.running:
            self._release(sequence)
        elif sequence in self.waiting:  # A fork may end with its first token, before it is added.
            self.waiting.remove(sequence)
            self._stop_expecting(sequence)
        for entries, sequences in self._announced:
            sequences.discard(sequence)
            while entries and not sequences:
                self.cache.expected.remove(entries.pop())
        self._announced = [(entries, sequences) for entries, sequences in self._announced if entries]

    def rewind(self) -> None:
        """Call after a step that was planned and did not run. All sequences wait again, and publish nothing."""
        for sequence, cursor in self.running.items():
            cursor.withdraw()
            self._expect(sequence)
        self.waiting = [*self.running, *self.waiting]
        self.running = {}

    def forget_history(self) -> None:
        """What was computed so far no longer counts as a miss when it is computed again."""
        self._history = History()

    def plan(self, may_start: Callable[[Sequence], bool] = lambda _: True) -> tuple[Piece, ...]:
        """The pieces must be launched before the next plan. Waiting sequences that may not start let others pass.

        A sequence that sampled in the last plan need not have its token yet. Its piece is then `PENDING`, and it must
        get that token, or be removed, before the next plan.
        """
        self.cache.settle()
        running_before = len(self.running)
        planned, prefilling = self._plan_decode()
        preempted = len(self.running) < running_before

        seats = self.step_size.admissions(running=len(planned) + len(prefilling))
        budget = self.step_size.prefill_tokens(decoding=len(planned))
        while budget > 0:
            if prefilling:
                sequence = prefilling.pop(0)
            elif seats > 0 and not preempted and (admitted := self._admit(may_start)):
                sequence = admitted
                seats -= 1
            else:
                break
            extent = self.running[sequence].prefill(sequence.tokens, budget, alone=len(self.running) == 1)
            if extent is None:
                break
            planned[sequence] = extent
            if extent.stop < len(sequence.tokens):
                break
            budget -= extent.stop - extent.start

        for sequence, extent in planned.items():
            sequence.usage.count(extent.start, extent.stop)
        # Only now does the tree have its shape for this step.
        return tuple([_piece(sequence, self.running[sequence], extent) for sequence, extent in planned.items()])

    def _plan_decode(self) -> tuple[dict[Sequence, Extent], list[Sequence]]:
        """Gives each answer its next row. Also returns the sequences that still prefill.

        Out of memory, the youngest sequence gives way. The oldest never does, so whatever fits alone finishes.
        """
        planned = {}
        prefilling = []
        for sequence, cursor in list(self.running.items()):
            if cursor.position < sequence.prompt_length or cursor.position < len(sequence.tokens) - 1:
                prefilling.append(sequence)
            elif cursor.position < sequence.most_slots:  # Otherwise it only waits for its last token.
                while sequence in self.running:
                    if extent := cursor.decode(sequence.tokens):
                        planned[sequence] = extent
                        break
                    self._preempt(next(reversed(self.running)))
        return planned, [sequence for sequence in prefilling if sequence in self.running]

    def _preempt(self, sequence: Sequence) -> None:
        self._release(sequence)
        self._wait([sequence], first=True)

    def _admit(self, may_start: Callable[[Sequence], bool]) -> Sequence | None:
        """Starts the first waiting sequence that may start, if there is memory for it."""
        sequence = next(filter(may_start, self.waiting), None)
        if sequence is None:
            return None
        cursor = Cursor(self.cache, sequence.salt, sequence.tokens, sequence.most_slots)
        if not cursor.reserve(len(sequence.tokens), self.running.values()):
            cursor.withdraw()
            return None

        past_forks = self._history.forks(sequence.salt, sequence.tokens[:-1])
        sequence.usage.note_admitted(cursor, computed_before=past_forks[-1].position if past_forks else 0)
        likely_forks = sorted({*sequence.message_starts, sequence.usage.unreadable})
        cursor.plan_snapshots(sequence.prompt_length, likely_forks, past_forks)
        self.waiting.remove(sequence)
        self._stop_expecting(sequence)
        self.running[sequence] = cursor
        return sequence

    def _release(self, sequence: Sequence) -> None:
        cursor = self.running.pop(sequence)
        if cursor.position > len(sequence.tokens):  # Its last row was computed from a token that it never got.
            cursor.withdraw()
            return
        cursor.release(sequence.tokens)
        if sequence.salt is not None:
            self._history.add(sequence.salt, sequence.tokens[: cursor.position])

    def _wait(self, sequences: list[Sequence], *, first: bool) -> None:
        """Puts them first or last among those of their priority."""
        for sequence in sequences:
            self._expect(sequence)
        in_line = sequences + self.waiting if first else self.waiting + sequences
        self.waiting = sorted(in_line, key=lambda sequence: -sequence.priority)

    def _expect(self, sequence: Sequence) -> None:
        if sequence.salt is not None:
            self._expected[sequence] = self.cache.expected.add(sequence.salt, sequence.tokens[:-1])

    def _stop_expecting(self, sequence: Sequence) -> None:
        if sequence in self._expected:
            self.cache.expected.remove(self._expected.pop(sequence))


def _piece(sequence: Sequence, cursor: Cursor, extent: Extent) -> Piece:
    start, stop, slots, stored, stages = extent
    known = len(sequence.tokens)
    tokens = sequence.tokens[start:stop] if start < known else PENDING
    samples = stop >= known
    decodes = stop - start == 1 and start >= sequence.prompt_length
    scoring = None
    if not decodes and (positions := sequence.unscored(start, stop)):
        next_tokens = sequence.tokens[positions.start + 1 : positions.stop + 1]
        scoring = Scoring(positions, next_tokens, sequence.scored_alternatives or 0)
    ancestors = cursor.path.node.ancestors()
    return Piece(sequence.key, tokens, start, stop, slots, stored, stages, ancestors, samples, decodes, scoring)
