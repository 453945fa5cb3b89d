"""The scheduler alone, against a model whose "state" is the prefixes themselves."""

from itertools import accumulate

from prefixq_engine.cache.budget import MemoryNeeds, PoolSizes
from prefixq_engine.cache.prefix_cache import PrefixCache
from prefixq_engine.scheduling.scheduler import Scheduler
from prefixq_engine.scheduling.sequence import Sequence
from prefixq_engine.settings import StepLimits
from prefixq_engine.tokens import as_tokens


def needs_for(kind, window=32):
    return {"full": MemoryNeeds(1), "window": MemoryNeeds(1, 1, window), "recurrent": MemoryNeeds(1, 1)}[kind]


def sequences_of(scheduler, pieces):
    by_key = {sequence.key: sequence for sequence in scheduler.running}
    return [by_key[piece.key] for piece in pieces]


def sampled(scheduler, pieces):
    """The sequences that need a token before the next plan."""
    return sequences_of(scheduler, [piece for piece in pieces if piece.samples])


class Simulation:
    def __init__(self, tokens, kind="full", states=0, window=32, checking=True, **limits):
        """There is room for so many `states`: snapshots and running sequences."""
        self.needs = needs_for(kind, window)
        rolling = {"full": 0, "window": states * self.needs.reach + 1, "recurrent": states}[kind]
        self.cache = PrefixCache(self.needs, PoolSizes(tokens, rolling))
        self.scheduler = Scheduler(self.cache, StepLimits(**limits))
        self._checking = checking
        self._keys, self._rolling = {}, {}

    def step(self):
        """Returns the sequences that finished."""
        pieces = self.scheduler.plan()
        assert pieces or not (self.scheduler.running or self.scheduler.waiting)
        if self._checking:
            self._check(pieces)
        self.cache.settle()
        finished = []
        for sequence in sampled(self.scheduler, pieces):
            if len(sequence.tokens) == sequence.most_slots:
                self.scheduler.remove(sequence)
                finished.append(sequence)
            else:
                sequence.append(int(sequence.tokens.sum()) % 3)
        return finished

    def run(self, *prompts, max_tokens=1):
        sequences = [Sequence(key, as_tokens(prompt), max_tokens) for key, prompt in enumerate(prompts)]
        self.scheduler.add(sequences)
        while self.scheduler.running or self.scheduler.waiting:
            self.step()
        return sequences

    def _check(self, pieces):
        """Every slot that a piece reads must hold exactly its own prefix, in the order in which layers work."""
        whole = [each.tokens[: p.stop] for p, each in zip(pieces, sequences_of(self.scheduler, pieces), strict=True)]
        prefixes = [list(accumulate(tokens.tolist(), lambda *pair: hash(pair))) for tokens in whole]
        window = self.needs.window
        for piece, own in zip(pieces, prefixes, strict=True):
            self._keys.update({piece.slots[at]: own[at] for at in range(max(piece.start, piece.stored), piece.stop)})
            position = piece.start
            for stage in piece.stages:
                if window:
                    self._rolling.update(zip(stage.target, own[position : position + stage.rows], strict=True))
                else:
                    assert [self._rolling.get(slot) for slot in stage.source] == own[:position][-1:]
                    self._rolling[stage.target[0]] = own[position + stage.rows - 1]
                position += stage.rows
            assert position == piece.stop or not self.needs.rolling_bytes
        for piece, own in zip(pieces, prefixes, strict=True):
            assert [self._keys.get(slot) for slot in piece.slots] == own
            if window:
                assert [self._rolling.get(s) for s in piece.window_slots()] == own[max(0, piece.start - window + 1) :]
