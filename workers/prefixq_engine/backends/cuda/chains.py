"""Which of a step's recurrent stages may run side by side, as the one table that the kernels read.

A chain is a set of stages that depend on one another through slots that the step writes. They must run in their
order, and no other stage cares when. A single is a stage of one row that depends on no other.

The table has four numbers to a line, and these parts, one after the other:

    header    the singles, chains and chunks that there are, and the first chunk's line
    singles   a stage each: first row, rows, source slot, target slot
    chains    the line of its first stage, and the line after its last
    stages    those of the chains
    chunks    of the chains' stages: first row, and the rows that its stage has from there on
"""

import itertools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from prefixq_engine.scheduling.piece import RecurrentStage

LINE = 4


def most_lines(rows: int) -> int:
    """Of a step with so many rows. Each stage and each chunk has a row or more, and each chain has two or more."""
    return 1 + 2 * rows + rows // 2


def plan_table(stages: Sequence[RecurrentStage], chunk_rows: int) -> NDArray[np.int64]:
    """[lines, LINE]. Running its singles and chains in any order gives what running `stages` in turn gives."""
    numbers = itertools.chain.from_iterable(stages)
    lines = np.fromiter(numbers, np.int64, LINE * len(stages)).reshape(-1, LINE)
    is_single = _is_single(lines)
    singles = lines[is_single]
    chains = _in_chains([stages[index] for index in np.flatnonzero(~is_single).tolist()])
    chained = [stage for chain in chains for stage in chain]

    first_stage_line = 1 + len(singles) + len(chains)
    edges = itertools.accumulate(map(len, chains), initial=first_stage_line)
    spans = [(start, stop, 0, 0) for start, stop in itertools.pairwise(edges)]
    chunks = [
        (stage.first_row + done, stage.rows - done, 0, 0)
        for stage in chained
        for done in range(0, stage.rows, chunk_rows)
    ]
    header = [(len(singles), len(chains), len(chunks), first_stage_line + len(chained))]
    rest = np.array([*spans, *chained, *chunks], np.int64).reshape(-1, LINE)
    return np.concatenate([np.array(header, np.int64), singles, rest])


def _is_single(lines: NDArray[np.int64]) -> NDArray[np.bool_]:
    """It is in numpy because a decoding step has hundreds of stages, nearly all of them singles."""
    _, rows, sources, targets = lines.T
    slots = lines[:, 2:].max(initial=0) + 1
    moves = sources != targets
    writers = np.bincount(targets, minlength=slots)
    other_readers = np.bincount(sources[moves], minlength=slots)
    links = (writers > 0) & (writers + other_readers > 1)  # For each slot.
    is_single: NDArray[np.bool_] = (rows == 1) & ~links[sources] & ~links[targets]
    return is_single


def _in_chains(stages: Sequence[RecurrentStage]) -> list[list[RecurrentStage]]:
    """The connected sets, by union-find over the written slots. The longest comes first, so that it starts first."""
    parents = {stage.target: stage.target for stage in stages}

    def root(slot: int) -> int:
        while parents[slot] != slot:
            parents[slot] = parents[parents[slot]]
            slot = parents[slot]
        return slot

    for stage in stages:
        if stage.source in parents:
            parents[root(stage.target)] = root(stage.source)
    chains: dict[int, list[RecurrentStage]] = {}
    for stage in stages:
        chains.setdefault(root(stage.target), []).append(stage)
    return sorted(chains.values(), key=lambda chain: -sum(stage.rows for stage in chain))
