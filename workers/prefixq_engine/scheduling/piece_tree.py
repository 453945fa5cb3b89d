"""Which of a step's pieces have which keys in common, so that attention reads those once for all of them."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate, pairwise

from prefixq_engine.cache.prefix_tree import Ancestor
from prefixq_engine.scheduling.piece import Piece


class PieceTree:
    """A group is a range of neighbouring pieces. In tree order, the pieces below any node are a group."""

    def __init__(self, pieces: Sequence[Piece]) -> None:
        self._starts = [piece.start for piece in pieces]
        self._paths = [piece.shared_path() for piece in pieces]
        self._depths = [_common_depth(left, right) for left, right in pairwise(self._paths)]
        """How many ancestors each piece has in common with the next."""
        self._stops = [
            path[depth - 1].stop if depth else 0 for path, depth in zip(self._paths, self._depths, strict=False)
        ]
        """Likewise, the position at which the last of those ends."""
        self.first_rows = [0, *accumulate(piece.stop - piece.start for piece in pieces)]
        """Each piece's, and then the number of rows."""

    def shared_stop(self, group: range) -> int:
        """The keys before this position are the same for the whole group, and precede all of its rows."""
        stop = min(self._starts[group.start : group.stop])
        if len(group) == 1:
            return stop
        depth = self._depth(group)
        return min(stop, self._paths[group.start][depth - 1].stop) if depth else 0

    def deepest_stop(self, group: range) -> int:
        """No two of the group's several pieces share a key from this position on."""
        return max(self._stops[group.start : group.stop - 1])

    def branches(self, group: range) -> list[range]:
        """Cuts a group of several pieces where they first part."""
        depth = self._depth(group)
        cuts = [index + 1 for index in group[:-1] if self._depths[index] == depth]
        return [range(start, stop) for start, stop in pairwise([group.start, *cuts, group.stop])]

    def _depth(self, group: range) -> int:
        return min(self._depths[group.start : group.stop - 1])


def oldest_key(position: int, window: int | None) -> int:
    """The position of the first key that a query at `position` sees."""
    return max(0, position - window + 1) if window else 0


def _common_depth(left: tuple[Ancestor, ...], right: tuple[Ancestor, ...]) -> int:
    """Paths that have parted never meet again, so the place is found by bisection."""
    return bisect_left(range(min(len(left), len(right))), True, key=lambda depth: left[depth] != right[depth])
