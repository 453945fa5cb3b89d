"""Cut a step's attention into segments, for kernels that read the pool by slot and mask by position.

A segment is some neighbouring rows and the keys of consecutive positions. Keys that several pieces share are one
segment for all of their rows, and so are read once. A row's segments hold each key that it sees exactly once.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from prefixq_engine.cache.slots import NO_SLOTS, Slots
from prefixq_engine.scheduling.piece import Piece
from prefixq_engine.scheduling.piece_tree import PieceTree, oldest_key


class Segment(NamedTuple):
    first_row: int
    rows: int
    first_slot: int
    """Where its keys' slots start among those of all segments."""
    keys: int
    position: int
    """Of its first key."""


def plan_segments(pieces: Sequence[Piece], window: int | None, worth: int) -> tuple[NDArray[np.int64], Slots]:
    """Returns a line for each `Segment`, in the order of their positions, and their slots end to end.

    Pieces should be in tree order. They share a segment only if that spares reading `worth` keys.
    """
    tree = PieceTree(pieces)
    segments: list[Segment] = []
    slots = [NO_SLOTS]
    slot_count = 0
    # Each entry: neighbouring pieces, and the positions that segments cover for them already.
    groups = [(range(len(pieces)), range(0))] if pieces else []
    while groups:
        members, covered = groups.pop()
        piece = pieces[members.start]
        alone = len(members) == 1
        start = oldest_key(max(pieces[index].start for index in members), window)
        stop = piece.stop if alone else tree.shared_stop(members)
        if alone or (stop - start - len(covered)) * (len(members) - 1) >= worth:
            own_slots = piece.window_slots() if window else piece.slots
            own_start = piece.stop - len(own_slots)
            first_row = tree.first_rows[members.start]
            rows = tree.first_rows[members.stop] - first_row
            uncovered = [range(start, covered.start), range(covered.stop, stop)] if covered else [range(start, stop)]
            for keys in filter(None, uncovered):
                segments.append(Segment(first_row, rows, slot_count, len(keys), keys.start))
                slots.append(own_slots[keys.start - own_start : keys.stop - own_start])
                slot_count += len(keys)
            covered = range(start, stop)
        if not alone:
            groups += [(branch, covered) for branch in tree.branches(members)]
    segments.sort(key=lambda segment: segment.position)  # So that each row meets its keys oldest first.
    return np.array(segments, np.int64).reshape(-1, len(Segment._fields)), np.concatenate(slots)
