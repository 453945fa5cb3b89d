"""Cut the segments of `segments.py` into items of even size, which a GPU runs side by side.

An item is a few rows and some keys. It leaves a *part* for each row, and a row's parts are merged by log-sum-exp.
"""

from dataclasses import dataclass

import numpy as np

from prefixq_engine.backends.segments import KEYS, OWN_SEGMENTS, POSITION, ROW, ROWS, SLOT, Table

KEYS_TOGETHER = 256
"""Keys are split only at multiples of this."""
SHARED_A_ROW = 8
"""A row is in at most so many shared segments on average. See `Sharing`."""


@dataclass(frozen=True)
class WorkItems:
    narrow: Table
    wide: Table
    """A line for each item: the columns of a segment, and then its first part."""
    parts: Table
    """Sorted by row."""
    spans: Table
    """For each row: where its parts start in `parts`, and how many they are."""


def most_parts(rows: int, wide_rows: int, wanted: int) -> int:
    """The parts that `plan_items` makes of a step with so many rows, at most."""
    return (SHARED_A_ROW + OWN_SEGMENTS) * rows + wanted * min(rows, wide_rows)


def plan_items(segments: Table, narrow_rows: int, wide_rows: int, wanted: int) -> WorkItems:
    """Long segments are split so that there are about `wanted` items, and at most so many more than without."""
    work = int((-(-segments[:, ROWS] // wide_rows) * segments[:, KEYS]).sum())
    length = max(1, -(-work // (wanted * KEYS_TOGETHER))) * KEYS_TOGETHER
    items, skipped = _cut(segments, KEYS, length)
    items[:, SLOT] += skipped
    items[:, POSITION] += skipped
    items, skipped = _cut(items, ROWS, wide_rows)
    items[:, ROW] += skipped
    items = items[np.argsort(-items[:, KEYS], kind="stable")]  # The longest start first.

    rows = items[:, ROWS]
    first_parts = rows.cumsum() - rows
    owners = np.arange(rows.sum()) + np.repeat(items[:, ROW] - first_parts, rows)  # Each part's row.
    counts = np.bincount(owners)
    items = np.column_stack([items, first_parts])
    spans = np.column_stack([counts.cumsum() - counts, counts])
    return WorkItems(items[rows <= narrow_rows], items[rows > narrow_rows], np.argsort(owners, kind="stable"), spans)


def _cut(lines: Table, column: int, most: int) -> tuple[Table, Table]:
    """Repeats each line until none has more than `most` in the column. Also returns what its repeats before it have."""
    repeats = -(-lines[:, column] // most)
    skipped = (np.arange(repeats.sum()) - np.repeat(repeats.cumsum() - repeats, repeats)) * most
    lines = np.repeat(lines, repeats, 0)
    lines[:, column] = np.minimum(lines[:, column] - skipped, most)
    return lines, skipped
