"""Pooled recurrent state, and its use in one step."""

from collections.abc import Iterable

import torch
from torch import Tensor

from prefixq_engine.kernels.delta_rule import SingleRows, chunked_delta_rule
from prefixq_engine.planning.sequence import Piece
from prefixq_engine.state.kinds import Recurrent


class RecurrentPool:
    """One layer's slots. An extra one holds the zeros from which every sequence starts."""

    def __init__(self, kind: Recurrent, slots: int) -> None:
        self.tails = torch.empty(slots + 1, kind.taps - 1, kind.channels)
        self.matrices = torch.empty(slots + 1, kind.heads, kind.key_size, kind.value_size)
        self.tails[slots], self.matrices[slots] = 0, 0


class RecurrentStep:
    """Runs the stages in the order of their planning, in which a stage comes after the one whose state it takes."""

    def __init__(self, kind: Recurrent, slots: int, pieces: Iterable[tuple[Piece, int]]) -> None:
        """Takes each piece with its first row."""
        self._stages: list[tuple[slice, int, int]] = []
        for piece, row in pieces:
            for stage in piece.stages:
                source = int(stage.source[0]) if len(stage.source) else slots
                self._stages.append((slice(row, row + stage.rows), source, int(stage.target[0])))
                row += stage.rows
        self._single_rows = torch.tensor([rows.start for rows, _, _ in self._stages if _single(rows)], dtype=torch.long)

        # The convolution reads from one table: the step's rows, then the tails that earlier steps left.
        tail, rows_in_all = kind.taps - 1, max(rows.stop for rows, _, _ in self._stages)
        read: list[int] = []
        written: dict[int, list[int]] = {}
        before: list[list[int]] = [[]] * rows_in_all
        for rows, source, target in self._stages:
            if (line := written.get(source)) is None:
                line = [rows_in_all + tail * len(read) + tap for tap in range(tail)]
                read.append(source)
            line = [*line, *range(rows.start, rows.stop)]
            before[rows] = [line[offset : offset + tail] for offset in range(len(line) - tail)]
            written[target] = line[-tail:]
        self._read, self._before = torch.tensor(read), torch.tensor(before).T.contiguous()
        self._written, self._new_tails = torch.tensor(list(written)), torch.tensor(list(written.values()))

    def convolve(self, pool: RecurrentPool, x: Tensor, taps: Tensor) -> Tensor:
        """A causal convolution of each channel of x, [rows, channels], with its own `taps`, [taps, channels]."""
        table = torch.cat([x, pool.tails.index_select(0, self._read).flatten(0, 1)])
        result, earlier = x * taps[-1], torch.empty(x.shape)
        for rows, tap in zip(self._before, taps, strict=False):
            result.addcmul_(torch.index_select(table, 0, rows, out=earlier), tap)
        pool.tails[self._written] = table[self._new_tails]
        return result

    def delta_rule(self, pool: RecurrentPool, *inputs: Tensor) -> Tensor:
        """Takes queries, keys, values, decay and strength."""
        outputs = torch.empty(inputs[2].shape)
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
