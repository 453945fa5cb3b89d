"""Cut a step's attention into segments, for kernels that read the pool by slot and mask by position.

A segment is some neighbouring rows and the keys of consecutive positions. Keys that several pieces share are one
segment for all of their rows, and so are read once. A row's segments hold each key that it sees exactly once.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

from prefixq_engine.backends.reference.attention_plan import common_depth, oldest_key, path_of
from prefixq_engine.cache.slots import NO_SLOTS, Slots
from prefixq_engine.scheduling.sequence import Piece


def plan_segments(pieces: Sequence[Piece], window: int | None, worth: int) -> tuple[NDArray[np.int64], Slots]:
    """Returns a line for each segment (first row, rows, first slot, keys, first position), and their slots end to end.

    Pieces should be in tree order. They share a segment only if that spares reading `worth` keys.
    """
    paths = [path_of(piece) for piece in pieces]
    agreeing = list(map(common_depth, pairwise(paths)))
    first_rows = [0, *accumulate(piece.rows for piece in pieces)]
    lines: list[tuple[int, int, int, int, int]] = []
    slots, used = [NO_SLOTS], 0
    # Each entry: neighbouring pieces, and the positions that segments cover for them already.
    groups = [(range(len(pieces)), range(0))] if pieces else []
    while groups:
        members, covered = groups.pop()
        piece = pieces[members.start]
        if len(members) == 1:
            start, stop = oldest_key(piece.start, window), piece.stop
        else:
            depth = min(agreeing[members.start : members.stop - 1])
            start = oldest_key(max(pieces[index].start for index in members), window)
            stop = min(
                paths[members.start][depth - 1].stop if depth else 0, *(pieces[index].start for index in members)
            )
        if len(members) == 1 or (stop - start - len(covered)) * (len(members) - 1) >= worth:
            own = piece.window_slots() if window else piece.slots
            first, rows = piece.stop - len(own), first_rows[members.stop] - first_rows[members.start]
            for low, high in ((start, covered.start), (covered.stop, stop)) if covered else ((start, stop),):
                if high > low:
                    lines.append((first_rows[members.start], rows, used, high - low, low))
                    slots.append(own[low - first : high - first])
                    used += high - low
            covered = range(start, stop)
        if len(members) > 1:
            cuts = [members.start, *(index + 1 for index in members[:-1] if agreeing[index] == depth), members.stop]
            groups += [(range(*branch), covered) for branch in pairwise(cuts)]
    lines.sort(key=lambda line: line[4])  # So that each row meets its keys oldest first.
    return np.array(lines, np.int64).reshape(-1, 5), np.concatenate(slots)
