"""Cut the segments of `segments.py` into items of even size, which a GPU runs side by side.

An item is a few rows and some keys. It leaves a *part* for each row, and a row's parts are merged by log-sum-exp.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Table = NDArray[np.int64]
KEYS_TOGETHER = 256
"""Keys are split only at multiples of this."""


@dataclass(frozen=True)
class WorkItems:
    narrow: Table
    wide: Table
    """A line for each item: first row, rows, first slot, keys, first position, first part."""
    parts: Table
    """Sorted by row."""
    spans: Table
    """For each row: where its parts start in `parts`, and how many they are."""


def plan_items(segments: Table, narrow_rows: int, wide_rows: int, wanted: int) -> WorkItems:
    """Long segments are split so that there are about `wanted` items, and at most so many more than without."""
    work = int((-(-segments[:, 1] // wide_rows) * segments[:, 3]).sum())
    length = max(1, -(-work // (wanted * KEYS_TOGETHER))) * KEYS_TOGETHER
    items, skipped = _cut(segments, 3, length)
    items[:, [2, 4]] += skipped[:, None]
    items, skipped = _cut(items, 1, wide_rows)
    items[:, 0] += skipped
    items = items[np.argsort(-items[:, 3], kind="stable")]  # The longest start first.

    rows = items[:, 1]
    first_parts = rows.cumsum() - rows
    owners = np.arange(rows.sum()) + np.repeat(items[:, 0] - first_parts, rows)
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
