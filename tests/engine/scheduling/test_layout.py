import random

import numpy as np
import pytest

from prefixq_engine.backends.segments import Sharing, plan_segments
from prefixq_engine.scheduling.layout import Layout
from prefixq_engine.scheduling.sequence import Sequence
from prefixq_engine.tokens import as_tokens
from tests.support.engines import random_prompts
from tests.support.planning import Simulation, sampled


def keys_of_rows(layout):
    """For each row, the slots that its segments give it."""
    segments, slots = plan_segments(layout, None, Sharing(worth=4, most_a_row=8))
    seen = [[] for _ in range(layout.rows)]
    for first_row, rows, first_slot, keys, _ in segments.tolist():
        for row in range(first_row, first_row + rows):
            seen[row] += slots[first_slot : first_slot + keys].tolist()
    return [own[: position + 1] for own, position in zip(seen, layout.positions, strict=True)]


@pytest.mark.parametrize("seed", range(5))
def test_a_layout_that_extends_the_last_gives_each_row_its_own_keys(seed):
    rng, scheduler = random.Random(seed), Simulation(2000, prefill_tokens=40, sequences=6).scheduler
    prompts = random_prompts(rng, 15, vocabulary=3, longest_branch=30)
    scheduler.add([Sequence(key, as_tokens(prompt), rng.choice([2, 30])) for key, prompt in enumerate(prompts)])
    last, extended = None, 0
    while pieces := scheduler.plan():
        layout = Layout(pieces, last)
        extended += last is not None and layout.lasting is last.lasting
        expected = [
            piece.slots[: stop + 1].tolist() for piece in layout.pieces for stop in range(piece.start, piece.stop)
        ]
        assert keys_of_rows(layout) == expected
        assert np.array_equal(layout.tokens, Layout(pieces).tokens)
        for sequence in sampled(scheduler, pieces):
            if len(sequence.tokens) == sequence.most_slots:
                scheduler.remove(sequence)
            else:
                sequence.append(rng.randrange(3))
        last = layout
    assert extended > 20
