"""Which of a step's recurrent stages may run side by side."""

from collections.abc import Iterable

from prefixq_engine.scheduling.piece import RecurrentStage


def in_levels(stages: Iterable[RecurrentStage]) -> list[list[RecurrentStage]]:
    """Levels in turn give what stages in turn do: within one, no stage writes a slot that another uses."""
    levels: list[list[RecurrentStage]] = []
    written: dict[int, int] = {}
    used: dict[int, int] = {}
    for stage in stages:
        source = stage.source
        target = stage.target
        level = 1 + max(written.get(source, -1), used.get(target, -1))
        if level == len(levels):
            levels.append([])
        levels[level].append(stage)
        used[source] = max(level, used.get(source, -1))
        written[target] = used[target] = level
    return levels
