"""Pooled recurrent state, and its use in one step."""

from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor

from prefixq_engine.backends.reference.delta_rule import SingleRows, chunked_delta_rule
from prefixq_engine.scheduling.sequence import Piece
from prefixq_engine.state.kinds import Recurrent
from prefixq_engine.state.memory import Memory


class RecurrentPool:
    """One layer's slots. An extra one holds the zeros from which every sequence starts."""

    def __init__(self, kind: Recurrent, slots: int, memory: Memory | None = None) -> None:
        memory = memory or Memory()
        self.tails = memory.unwritten(slots + 1, kind.taps - 1, kind.channels)
        self.matrices = memory.unwritten(slots + 1, kind.heads, kind.key_size, kind.value_size)
        self.tails[slots], self.matrices[slots] = 0, 0
        self.views = {"tails": memory.view(self.tails, 0, True), "matrices": memory.view(self.matrices, 0, True)}


def stages_of(pieces: Iterable[tuple[Piece, int]], slots: int) -> list[tuple[slice, int, int]]:
    """Each stage's rows, source and target."""
    stages = []
    for piece, row in pieces:
        for stage in piece.stages:
            source = int(stage.source[0]) if len(stage.source) else slots
            stages.append((slice(row, row + stage.rows), source, int(stage.target[0])))
            row += stage.rows
    return stages


class RecurrentStep:
    """Runs the stages in the order of their planning, in which a stage comes after the one whose state it takes."""

    def __init__(
        self, kind: Recurrent, slots: int, pieces: Iterable[tuple[Piece, int]], device: torch.device | None = None
    ) -> None:
        """Takes each piece with its first row."""
        self._stages = stages_of(pieces, slots)
        indices = partial(torch.tensor, dtype=torch.long, device=device)
        self._single_rows = indices([rows.start for rows, _, _ in self._stages if _single(rows)])

        # A stage's first rows need inputs from before it. They read a table of the tails that earlier steps left
        # (numbered below zero for now) and of this step's rows near the edges of stages.
        tail = kind.taps - 1
        read: list[int] = []
        written: dict[int, list[int]] = {}
        edges: list[list[int]] = []
        for rows, source, target in self._stages:
            if (line := written.get(source)) is None:
                read.insert(0, source)
                line = [tap - tail * len(read) for tap in range(tail)]
            own = range(rows.start, rows.stop)
            edges += [[*line, *own[:tail]][at : at + kind.taps] for at in range(min(tail, len(own)))]
            written[target] = [*line, *own[-tail:]][-tail:]
        near = sorted({row for line in [*edges, *written.values()] for row in line if row >= 0})
        numbers = indices([*range(-tail * len(read), 0), *near])
        self._read, self._near, self._written = indices(read), indices(near), indices(list(written))
        self._edge_rows = indices([line[-1] for line in edges])
        self._edge_inputs = torch.searchsorted(numbers, indices(edges).T.contiguous())
        self._new_tails = torch.searchsorted(numbers, indices(list(written.values())).flatten())

    def convolve(self, pool: RecurrentPool, x: Tensor, taps: Tensor) -> Tensor:
        """A causal convolution of each channel of x, [rows, channels], with its own `taps`, [taps, channels]."""
        table = torch.cat([pool.tails.index_select(0, self._read).flatten(0, 1), x.index_select(0, self._near)])
        pool.tails.index_copy_(0, self._written, table.index_select(0, self._new_tails).view(-1, *pool.tails.shape[1:]))
        edges = table.index_select(0, self._edge_inputs[0]).mul_(taps[0])
        for inputs, tap in zip(self._edge_inputs[1:], taps[1:], strict=True):
            edges.addcmul_(table.index_select(0, inputs), tap)
        result = x * taps[-1]
        if len(edges) < len(x):
            for back in range(1, len(taps)):
                result[back:].addcmul_(x[:-back], taps[-1 - back])
        return result.index_copy_(0, self._edge_rows, edges.to(x.dtype))

    def delta_rule(self, pool: RecurrentPool, *inputs: Tensor) -> Tensor:
        """Takes queries, keys, values, decay and strength."""
        outputs, inputs = inputs[2].new_empty(inputs[2].shape), tuple(each.float() for each in inputs)
        single, index = SingleRows(*(tensor[self._single_rows] for tensor in inputs)), 0
        for rows, source, target in self._stages:
            before, after = pool.matrices[source], pool.matrices[target]
            if _single(rows):
                outputs[rows], index = single(index, before, after), index + 1
            else:
                queries, keys, values, decay, strength = (tensor[rows] for tensor in inputs)
                outputs[rows] = chunked_delta_rule(queries, keys, values, decay, strength, before, after)
        return outputs


def _single(rows: slice) -> bool:
    return bool(rows.stop - rows.start == 1)
