"""Cut a step's attention into work that a CPU does well.

Keys that many queries see whole form a *span*, which they attend to in one matrix product. What is left of each
piece forms *tiles*, which need a mask. The parts are merged by log-sum-exp.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby

import numpy as np
from numpy.typing import NDArray

from prefixq_engine.planning.prefix_tree import Node
from prefixq_engine.planning.sequence import Piece
from prefixq_engine.planning.slots import Slots

SPAN_WORTH = 384
"""A span costs a call and a merge, so it must spare the tiles at least this many keys."""
TILE_ROWS = 128
"""Half of a square under a causal mask is waste, so a long piece is cut into flatter tiles."""
BUNDLE_KEYS = 8192
"""Bounds the copy of keys and values that one bundle gathers."""


@dataclass(frozen=True)
class Span:
    rows: slice
    slots: Slots


@dataclass(frozen=True)
class Bundle:
    """Tiles of similar size, padded to one shape."""

    rows: NDArray[np.int64]
    """[tiles, queries]. Padding repeats the tile's last query."""
    slots: Slots
    """[tiles, keys]. Padding repeats the tile's last key."""
    visible: NDArray[np.bool_]
    """[tiles, queries, keys]"""


@dataclass(frozen=True)
class AttentionPlan:
    spans: list[Span]
    bundles: list[Bundle]
    """Every row is in exactly one tile, which holds at least its own key."""


@dataclass(frozen=True)
class _Tile:
    first_row: int
    rows: int
    slots: Slots
    """Ends with the slots of the tile's own rows."""


def in_tree_order(pieces: Sequence[Piece]) -> list[Piece]:
    """Makes the pieces below any one node neighbours, so that a span's rows are consecutive."""
    return sorted(pieces, key=lambda piece: [id(node) for node in _path(piece)])


def plan_attention(pieces: Sequence[Piece]) -> AttentionPlan:
    """Takes pieces in tree order."""
    paths = [_path(piece) for piece in pieces]
    first_rows = [0, *accumulate(piece.rows for piece in pieces)]
    spans: list[Span] = []
    tiles: list[_Tile] = []
    # Each entry: pieces whose paths agree to `depth`, and the position up to which spans cover them.
    groups = [(range(len(pieces)), 0, 0)]
    while groups:
        members, depth, covered = groups.pop()
        first, last = paths[members[0]], paths[members[-1]]
        stop = min(pieces[index].start for index in members)
        if len(members) > 1:
            while depth < min(len(first), len(last)) and first[depth] is last[depth]:
                depth += 1
            stop = min(stop, first[depth - 1].stop if depth else 0)
        if (stop - covered) * sum(-(-pieces[index].rows // TILE_ROWS) for index in members) >= SPAN_WORTH:
            rows = slice(first_rows[members.start], first_rows[members.stop])
            spans.append(Span(rows, pieces[members[0]].slots[covered:stop]))
            covered = stop
        if len(members) == 1:
            tiles += _tiles(pieces[members[0]], first_rows[members[0]], covered)
            continue
        for _, branch in groupby(members, key=lambda index: paths[index][depth : depth + 1] or index):
            indices = list(branch)
            groups.append((range(indices[0], indices[-1] + 1), depth, covered))
    return AttentionPlan(spans, [_bundle(similar) for similar in _similar(tiles)])


def _path(piece: Piece) -> list[Node]:
    """The nodes that lie wholly behind the piece's first query."""
    assert piece.sequence.node is not None
    return [node for node in piece.sequence.node.upwards() if node.stop <= piece.start + 1][::-1]


def _tiles(piece: Piece, first_row: int, covered: int) -> Iterator[_Tile]:
    for offset in range(0, piece.rows, TILE_ROWS):
        rows = min(TILE_ROWS, piece.rows - offset)
        yield _Tile(first_row + offset, rows, piece.slots[covered : piece.start + offset + rows])


def _similar(tiles: list[_Tile]) -> Iterator[list[_Tile]]:
    """Greedy: a tile joins the bundle unless the padding that this adds costs more than another call would."""
    bundle: list[_Tile] = []
    rows = keys = 0
    for tile in sorted(tiles, key=lambda tile: (tile.rows, len(tile.slots))):
        longest = max(keys, len(tile.slots))
        padded = (len(bundle) + 1) * _cost(tile.rows, longest)
        padding = padded - len(bundle) * _cost(rows, keys) - _cost(tile.rows, len(tile.slots))
        if bundle and (padding > _cost(1, SPAN_WORTH) or (len(bundle) + 1) * longest > BUNDLE_KEYS):
            yield bundle
            bundle, longest = [], len(tile.slots)
        bundle.append(tile)
        rows, keys = tile.rows, longest
    if bundle:
        yield bundle


def _cost(rows: int, keys: int) -> int:
    """Fetching a key takes about as long as eight queries take to use it."""
    return (rows + 8) * keys


def _bundle(tiles: list[_Tile]) -> Bundle:
    first_rows, rows, keys = np.array([(tile.first_row, tile.rows, len(tile.slots)) for tile in tiles]).T[:, :, None]
    queries = np.minimum(np.arange(rows.max()), rows - 1)
    columns = np.arange(keys.max())
    slots = np.concatenate([tile.slots for tile in tiles])[np.minimum(columns, keys - 1) + keys.cumsum(0) - keys]
    return Bundle(first_rows + queries, slots, columns <= (keys - rows + queries)[:, :, None])
