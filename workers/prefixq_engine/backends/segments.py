"""Cut a step's attention into segments, for kernels that read the pool by slot and mask by position.

A segment is some neighbouring rows and the keys of consecutive positions. Keys that several pieces share are one
segment for all of their rows, and so are read once. A row's segments hold each key that it sees exactly once.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from prefixq_engine.cache.slots import NO_SLOTS, Slots
from prefixq_engine.scheduling.layout import Column, Layout
from prefixq_engine.scheduling.piece_tree import PieceTree, oldest_key

Table = NDArray[np.int64]
ROW, ROWS, SLOT, KEYS, POSITION = range(5)
"""The columns of a segment: its first row, its rows, where its keys' slots start among those of all segments, its
keys, and the position of its first key."""
OWN_SEGMENTS = 2
"""A piece has at most so many that it does not share: one behind the shared keys and, in a window, one before."""


class Sharing(NamedTuple):
    """When pieces share a segment."""

    worth: int
    """It must spare reading so many keys."""
    most_a_row: int | None = None
    """It must hold at least 1 / `most_a_row` of the keys that its rows see on average.

    All shared segments together then have at most `most_a_row` times the step's rows, however deep the tree is.
    """


class _Shared(NamedTuple):
    spans: Table
    """A line for each shared segment: one of its pieces, its first row, its rows, and its positions' start and stop."""
    starts: Column
    stops: Column
    """For each piece: the positions that they cover."""


def plan_segments(layout: Layout, window: int | None, sharing: Sharing) -> tuple[Table, Slots]:
    """Returns a line for each segment, in the order of their positions, and their slots end to end."""
    lasting = {} if window else layout.lasting  # A window moves on, so what its pieces share lasts for one step only.
    if sharing not in lasting:
        lasting[sharing] = _find_shared(layout, window, sharing)
    shared: _Shared = lasting[sharing]

    own = (np.arange(len(layout.pieces)), layout.first_rows, layout.stops - layout.starts)
    before = np.column_stack([*own, _oldest_keys(layout, window), shared.starts])
    behind = np.column_stack([*own, shared.stops, layout.stops])
    spans = np.concatenate([shared.spans, before, behind])
    spans = spans[spans[:, 3] < spans[:, 4]]
    spans = spans[spans[:, 3].argsort(kind="stable")]  # So that each row meets its keys oldest first.
    pieces, first_rows, rows, starts, stops = spans.T

    # Each piece's slots end at its stop, so positions are counted back from there.
    piece_slots = [piece.window_slots() if window else piece.slots for piece in layout.pieces]
    first_positions = layout.stops - np.array([len(slots) for slots in piece_slots], np.int64)
    cuts = np.column_stack([pieces, starts - first_positions[pieces], stops - first_positions[pieces]])
    slots = np.concatenate([NO_SLOTS, *(piece_slots[piece][start:stop] for piece, start, stop in cuts.tolist())])
    keys = stops - starts
    return np.column_stack([first_rows, rows, keys.cumsum() - keys, keys, starts]), slots


def _find_shared(layout: Layout, window: int | None, sharing: Sharing) -> _Shared:
    """Walks the pieces' tree from its root. A stretch that is too short for a group is left to its branches."""
    tree = PieceTree(layout.pieces)
    oldest = _oldest_keys(layout, window)
    covered_starts = oldest.copy()
    covered_stops = oldest.copy()
    seen: list[int] = (layout.stops - oldest).tolist()
    keys_seen = np.concatenate([[0], ((layout.stops - oldest) * (layout.stops - layout.starts)).cumsum()])
    """By piece: the keys that the rows of all pieces before it see, added up."""

    spans = []
    # Each entry: several neighbouring pieces, and the positions that segments cover for them already.
    groups = [(range(len(layout.pieces)), range(0))] if len(layout.pieces) > 1 else []
    while groups:
        members, covered = groups.pop()
        group = slice(members.start, members.stop)
        first_row = tree.first_rows[members.start]
        rows = tree.first_rows[members.stop] - first_row
        least = sharing.worth / (len(members) - 1)
        least_in_a_branch = max(least, min(seen[group]) / sharing.most_a_row) if sharing.most_a_row else least
        if tree.deepest_stop(members) < least_in_a_branch:  # As for most prompts, which share a few tokens by chance.
            continue
        if sharing.most_a_row:
            mean_seen = (keys_seen[members.stop] - keys_seen[members.start]) / rows
            least = max(least, mean_seen / sharing.most_a_row)

        start = oldest_key(int(layout.starts[group].max()), window)
        stop = tree.shared_stop(members)
        uncovered = [range(start, covered.start), range(covered.stop, stop)] if covered else [range(start, stop)]
        for keys in uncovered:
            if len(keys) >= least:
                spans.append((members.start, first_row, rows, keys.start, keys.stop))
                covered = range(min(keys.start, covered.start), max(keys.stop, covered.stop)) if covered else keys
                covered_starts[group] = covered.start
                covered_stops[group] = covered.stop
        groups += [(branch, covered) for branch in tree.branches(members) if len(branch) > 1]
    return _Shared(np.array(spans, np.int64).reshape(-1, 5), covered_starts, covered_stops)


def _oldest_keys(layout: Layout, window: int | None) -> Column:
    """For each piece, the position of the first key that its first row sees."""
    return np.maximum(0, layout.starts - window + 1) if window else np.zeros_like(layout.starts)
