"""Continuous batching with chunked prefill: which pieces of which sequences run in the next step."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, field

from prefixq_engine.cache.cursor import Cursor, Extent
from prefixq_engine.cache.prefix_cache import PrefixCache
from prefixq_engine.cache.prompt_trie import Entry
from prefixq_engine.scheduling.history import History
from prefixq_engine.scheduling.piece import PENDING, Piece, Scoring
from prefixq_engine.scheduling.preemption import held_slots, owing_a_start, owing_growth
from prefixq_engine.scheduling.sequence import Sequence
from prefixq_engine.scheduling.shares import Party, Shares
from prefixq_engine.scheduling.step_size import StepSize
from prefixq_engine.settings import StepLimits
from prefixq_engine.tokens import Tokens


@dataclass
class _Draft:
    """A step while it is planned, and the room that is left in it."""

    seats: int
    admissions: int
    extents: dict[Sequence, Extent] = field(default_factory=dict)
    scorings: dict[Sequence, Scoring | None] = field(default_factory=dict)
    decoded: int = 0
    prefilled: int = 0
    lacks_memory: bool = False
    """Whether a sequence that was to start found none."""


class Scheduler:
    """In each step, the party whose turn it is takes all that it can use, and the next ones take the rest.

    A party's answers get one token each, and its prompts fill the step up, one after another. A running sequence that
    finds no room pauses, and keeps its state.

    A sequence is admitted only when all of its party's prompts before it are planned to their ends. So it finds in the
    tree all that it shares with them, and requests that arrive together compute their prefix once without waiting.
    """

    def __init__(self, cache: PrefixCache, limits: StepLimits) -> None:
        self.cache = cache
        self.step_size = StepSize(limits)
        self.waiting: list[Sequence] = []
        """In the order in which they will start."""
        self.running: dict[Sequence, Cursor] = {}
        """The oldest first."""
        self._shares = Shares()
        self._just_preempted: set[Sequence] = set()
        """Since the last plan. They may still lack their last token, so they are in no piece of the next."""
        self._backfilled: set[Sequence] = set()
        """Running ones that started while a party before theirs lacked memory."""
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

    def tokens_left(self) -> int:
        """A rough estimate of the tokens that its sequences have yet to compute."""
        left = self.cache.expected.size
        if self.running:  # The waiting prompts need not compute what they share with the one that started last.
            youngest = next(reversed(self.running))
            forks = self.cache.expected.forks(youngest.salt, youngest.tokens)
            left -= max((fork.position for fork in forks), default=0)
        left += sum(max(0, sequence.prompt_length - cursor.position) for sequence, cursor in self.running.items())
        return left + sum(sequence.likely_further_tokens for sequence in [*self.running, *self.waiting])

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
        self._sort_waiting([*self.running, *self.waiting])
        self.running = {}
        self._backfilled.clear()
        for sequence in self.waiting:
            if sequence.scored:
                sequence.scored.note_step_lost()

    def forget_history(self) -> None:
        """What was computed so far no longer counts as a miss when it is computed again."""
        self._history = History()

    def plan(self, may_start: Callable[[Sequence], bool] = lambda _: True) -> tuple[Piece, ...]:
        """The pieces must be launched before the next plan. Waiting sequences that may not start let others pass.

        A sequence that sampled in the last plan need not have its token yet. Its piece is then `PENDING`, and it must
        get that token, or be removed, before the next plan.
        """
        self.cache.settle()
        running = _by_party(self.running)
        waiting = self._waiting_by_party()
        parties = sorted(running.keys() | waiting.keys(), key=self._shares.rank)
        draft = _Draft(self.step_size.sequences, self.step_size.admissions)
        tokens = {}
        held_back = []
        for party in parties:
            rows_before = draft.decoded + draft.prefilled
            if not self._plan_party(draft, running[party], waiting[party], may_start):
                held_back.append(party)
            tokens[party] = draft.decoded + draft.prefilled - rows_before
        self._shares.count_step(tokens, held_back)
        self._just_preempted.clear()
        if len(parties) > 1:
            self._sort_waiting(self.waiting)

        for sequence, extent in draft.extents.items():
            sequence.usage.count(extent.start, extent.stop)
        # Only now does the tree have its shape for this step.
        return tuple([_piece(sequence, self.running[sequence], draft) for sequence in draft.extents])

    def make_way(self, newcomer: Sequence, slots: int, planned: Container[Sequence] = ()) -> bool:
        """Preempts one sequence for a waiting one that lacks so many `slots`, and returns whether it did.

        It does not if even all that owe it their memory would leave too little.
        """
        owing = owing_a_start(newcomer, self.running, self._shares, self._backfilled)
        candidates = dict.fromkeys(sequence for sequence in owing if sequence not in planned)
        if not candidates:
            return False
        staying = [cursor for sequence, cursor in self.running.items() if sequence not in candidates]
        return held_slots(staying) + slots <= self.cache.pool.capacity and self._preempt_one(list(candidates))

    def preempt_all(self) -> None:
        """Call between steps. They go on in their order, from the next plan but one."""
        while self._preempt_one(list(self.running)):
            pass

    def _plan_party(
        self, draft: _Draft, running: list[Sequence], waiting: list[Sequence], may_start: Callable[[Sequence], bool]
    ) -> bool:
        """Returns whether the party got all that it could use."""
        prefilling = []
        satisfied = True
        for sequence in running:
            cursor = self.running.get(sequence)
            if cursor is None:  # It was preempted.
                satisfied = False
            elif cursor.position < sequence.prompt_length or cursor.position < len(sequence.tokens) - 1:
                prefilling.append(sequence)
            elif cursor.position < sequence.most_slots:  # Otherwise it only waits for its last token.
                satisfied &= self._plan_decode(draft, sequence, cursor)

        for sequence in prefilling:
            if not (sequence in self.running and self._plan_prefill(draft, sequence)):
                return False
        if not satisfied:
            return False
        for sequence in waiting:
            if not (draft.admissions and draft.seats and self._prefill_room(draft) > 0):
                return False
            if not may_start(sequence):
                satisfied = False
            elif not (self._admit(draft, sequence) and self._plan_prefill(draft, sequence)):
                return False
        return satisfied

    def _plan_decode(self, draft: _Draft, sequence: Sequence, cursor: Cursor) -> bool:
        """Gives an answer its next row, and returns whether that was possible."""
        if not draft.seats:
            return False
        while (extent := cursor.decode(sequence.tokens)) is None:
            if not self._free_memory_for(draft, sequence):
                return False
        draft.extents[sequence] = extent
        draft.seats -= 1
        draft.decoded += 1
        return True

    def _plan_prefill(self, draft: _Draft, sequence: Sequence) -> bool:
        """Gives a prompt the rows that there is room for, and returns whether it has reached its end."""
        room = self._prefill_room(draft)
        if not draft.seats or room <= 0:
            return False
        cursor = self.running[sequence]
        skippable = sequence.skippable(self.cache.scores)
        while (extent := cursor.prefill(sequence.tokens, room, skippable, alone=not draft.extents)) is None:
            if draft.extents or not self._free_memory_for(draft, sequence):
                return False
        draft.extents[sequence] = extent
        if sequence.scored:
            draft.scorings[sequence] = sequence.scored.plan(self.cache.scores, extent.stop)
        draft.seats -= 1
        draft.prefilled += extent.stop - extent.start
        return extent.stop == len(sequence.tokens)

    def _prefill_room(self, draft: _Draft) -> int:
        return self.step_size.prefill_tokens(draft.decoded) - draft.prefilled

    def _free_memory_for(self, draft: _Draft, sequence: Sequence) -> bool:
        """Preempts one sequence for a running one, which may be that itself. Returns whether it may try again."""
        draft.admissions = 0
        candidates = [each for each in owing_growth(sequence, self.running) if each not in draft.extents]
        return self._preempt_one(candidates) and sequence in self.running

    def _preempt_one(self, candidates: list[Sequence]) -> bool:
        """Takes the youngest of the party whose turn is last. Returns False if there is no candidate."""
        if not candidates:
            return False
        sequence = max(reversed(candidates), key=lambda each: self._shares.rank(each.party))
        self._release(sequence)
        self._wait([sequence], first=True)
        self._just_preempted.add(sequence)
        return True

    def _admit(self, draft: _Draft, sequence: Sequence) -> bool:
        """Starts a waiting sequence, and returns whether there was memory for it."""
        cursor = None if sequence in self._just_preempted else self._reserve(draft, sequence)
        if cursor is None:
            draft.lacks_memory = True
            return False
        draft.admissions -= 1
        if draft.lacks_memory:
            self._backfilled.add(sequence)

        past_forks = self._history.forks(sequence.salt, sequence.tokens[:-1])
        computed_before = past_forks[-1].position if past_forks else 0
        sequence.usage.note_admitted(cursor, min(computed_before, sequence.skippable(self.cache.scores)))
        likely_forks = sorted({*sequence.message_starts, sequence.usage.unreadable})
        cursor.plan_snapshots(sequence.prompt_length, likely_forks, past_forks, scored=sequence.scored is not None)
        self.waiting.remove(sequence)
        self._stop_expecting(sequence)
        self.running[sequence] = cursor
        return True

    def _reserve(self, draft: _Draft, sequence: Sequence) -> Cursor | None:
        skippable = sequence.skippable(self.cache.scores)
        while True:
            cursor = Cursor(self.cache, sequence.salt, sequence.tokens, sequence.most_slots, skippable)
            if cursor.reserve(len(sequence.tokens), self.running.values()):
                return cursor
            missing = cursor.missing_slots(len(sequence.tokens))
            cursor.withdraw()
            if not self.make_way(sequence, missing, draft.extents):
                return None

    def _release(self, sequence: Sequence) -> None:
        cursor = self.running.pop(sequence)
        self._backfilled.discard(sequence)
        if cursor.position > len(sequence.tokens):  # Its last row was computed from a token that it never got.
            cursor.withdraw()
            return
        cursor.release(sequence.tokens)
        if sequence.salt is not None:
            self._history.add(sequence.salt, sequence.tokens[: cursor.position])

    def _wait(self, sequences: list[Sequence], *, first: bool) -> None:
        """Puts them first or last among those of their party."""
        for sequence in sequences:
            self._expect(sequence)
        self._sort_waiting(sequences + self.waiting if first else self.waiting + sequences)

    def _waiting_by_party(self) -> defaultdict[Party, list[Sequence]]:
        if self.waiting and self.waiting[0].party == self.waiting[-1].party:  # Then all between have it too.
            return defaultdict(list, {self.waiting[0].party: self.waiting.copy()})
        return _by_party(self.waiting)

    def _sort_waiting(self, in_line: list[Sequence]) -> None:
        by_party = _by_party(in_line)
        self.waiting = [sequence for party in sorted(by_party, key=self._shares.rank) for sequence in by_party[party]]

    def _expect(self, sequence: Sequence) -> None:
        if sequence.salt is not None:
            self._expected[sequence] = self.cache.expected.add(sequence.salt, sequence.tokens[:-1])

    def _stop_expecting(self, sequence: Sequence) -> None:
        if sequence in self._expected:
            self.cache.expected.remove(self._expected.pop(sequence))


def _by_party(sequences: Iterable[Sequence]) -> defaultdict[Party, list[Sequence]]:
    by_party = defaultdict(list)
    for sequence in sequences:
        by_party[sequence.party].append(sequence)
    return by_party


def _piece(sequence: Sequence, cursor: Cursor, draft: _Draft) -> Piece:
    start, stop, slots, stored, stages = draft.extents[sequence]
    known = len(sequence.tokens)
    tokens = sequence.tokens[start:stop] if start < known else PENDING
    samples = stop >= known
    decodes = stop - start == 1 and start >= sequence.prompt_length
    scoring = draft.scorings.get(sequence)
    ancestors = cursor.path.node.ancestors()
    return Piece(sequence.key, tokens, start, stop, slots, stored, stages, ancestors, samples, decodes, scoring)
