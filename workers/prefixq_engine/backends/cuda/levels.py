"""Which of a step's recurrent stages may run side by side."""

from collections.abc import Iterable

Stage = tuple[slice, int, int]
"""Its rows, its source and its target."""


def in_levels(stages: Iterable[Stage]) -> list[list[Stage]]:
    """Levels in turn give what stages in turn do: within one, no stage writes a slot that another uses."""
    levels: list[list[Stage]] = []
    written: dict[int, int] = {}
    used: dict[int, int] = {}
    for stage in stages:
        _, source, target = stage
        level = 1 + max(written.get(source, -1), used.get(target, -1))
        if level == len(levels):
            levels.append([])
        levels[level].append(stage)
        used[source] = max(level, used.get(source, -1))
        written[target] = used[target] = level
    return levels
