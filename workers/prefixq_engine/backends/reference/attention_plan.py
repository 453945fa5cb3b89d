"""Cut a step's attention into work that a CPU does well.

Keys that many queries see whole form a *span*, which they attend to in one matrix product. What is left of each
piece forms *tiles*, which need a mask. The parts are merged by log-sum-exp.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from prefixq_engine.cache.slots import Slots
from prefixq_engine.scheduling.piece import Piece
from prefixq_engine.scheduling.piece_tree import PieceTree, oldest_key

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
    positions: NDArray[np.int64]
    """Of the keys. The last ones are the tile's own rows."""


class _Keys:
    """The keys that a piece's queries may see."""

    def __init__(self, piece: Piece, window: int | None) -> None:
        self._slots = piece.slots if window is None else piece.window_slots()
        self._first = piece.stop - len(self._slots)

    def outside(self, start: int, stop: int, covered: range) -> tuple[Slots, NDArray[np.int64]]:
        """The slots and positions from `start` to `stop`, less the covered ones, which lie among them."""
        if not covered or covered.start == start:
            start = covered.stop if covered else start
            return self._slots[start - self._first : stop - self._first], np.arange(start, stop)
        positions = np.concatenate([np.arange(start, covered.start), np.arange(covered.stop, stop)])
        return self._slots[positions - self._first], positions


def plan_attention(pieces: Sequence[Piece], window: int | None = None) -> AttentionPlan:
    """Only neighbours share spans, so tree order is best. A query sees `window` keys, its own among them."""
    keys = [_Keys(piece, window) for piece in pieces]
    tree = PieceTree(pieces)
    spans: list[Span] = []
    tiles: list[_Tile] = []
    # Each entry: neighbouring pieces, and the positions that spans cover for them.
    groups = [(range(len(pieces)), range(0))]
    while groups:
        members, covered = groups.pop()
        first = members.start
        start = oldest_key(max(pieces[index].stop for index in members) - 1, window)
        stop = tree.shared_stop(members)
        tile_count = sum(-(-pieces[index].rows // TILE_ROWS) for index in members)
        if (stop - start - len(covered)) * tile_count >= SPAN_WORTH:
            slots, _ = keys[first].outside(start, stop, covered)
            spans.append(Span(slice(tree.first_rows[first], tree.first_rows[members.stop]), slots))
            covered = range(start, stop)
        if len(members) == 1:
            tiles += _tiles(pieces[first], keys[first], tree.first_rows[first], covered, window)
        else:
            groups += [(branch, covered) for branch in tree.branches(members)]
    return AttentionPlan(spans, [_bundle(similar, window) for similar in _similar(tiles)])


def _tiles(piece: Piece, keys: _Keys, first_row: int, covered: range, window: int | None) -> Iterator[_Tile]:
    for start in range(piece.start, piece.stop, TILE_ROWS):
        stop = min(start + TILE_ROWS, piece.stop)
        seen = keys.outside(oldest_key(start, window), stop, covered)
        yield _Tile(first_row + start - piece.start, stop - start, *seen)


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
            bundle = []
            longest = len(tile.slots)
        bundle.append(tile)
        rows = tile.rows
        keys = longest
    if bundle:
        yield bundle


def _cost(rows: int, keys: int) -> int:
    """Fetching a key takes about as long as eight queries take to use it."""
    return (rows + 8) * keys


def _bundle(tiles: list[_Tile], window: int | None) -> Bundle:
    sizes = np.array([(tile.first_row, tile.rows, len(tile.slots)) for tile in tiles])
    first_rows, rows, keys = sizes.T[:, :, None]  # Each is [tiles, 1].
    queries = np.minimum(np.arange(rows.max()), rows - 1)  # [tiles, queries]: the row in its tile.
    columns = np.arange(keys.max())
    padded = np.minimum(columns, keys - 1) + keys.cumsum(0) - keys  # [tiles, keys]: among all tiles' keys.
    own_columns = keys - rows + queries  # [tiles, queries]: the query's own key.
    visible = columns <= own_columns[:, :, None]
    if window:
        positions = np.concatenate([tile.positions for tile in tiles])[padded]
        visible &= positions[:, None] > np.take_along_axis(positions, own_columns, 1)[:, :, None] - window
    return Bundle(first_rows + queries, np.concatenate([tile.slots for tile in tiles])[padded], visible)
