"""One step's convolution, delta rule and selective scan, in torch on any device."""

import torch
from torch import Tensor

from prefixq_engine.backends.operations import DeltaInputs
from prefixq_engine.backends.reference.delta_rule import SingleRows, chunked_delta_rule
from prefixq_engine.backends.reference.selective_scan import chunked_scan
from prefixq_engine.scheduling.piece import RecurrentStage
from prefixq_engine.state.kinds import Recurrent
from prefixq_engine.state.pools import RecurrentPool


class TorchRecurrentStep:
    """A `RecurrentStep`."""

    def __init__(self, kind: Recurrent, stages: list[RecurrentStage], device: torch.device | None = None) -> None:
        self._stages = stages
        self._tail = kind.taps - 1
        single_rows = [stage.first_row for stage in stages if stage.rows == 1]
        self._single_rows = torch.tensor(single_rows, dtype=torch.long, device=device)

    def convolve(self, pool: RecurrentPool, x: Tensor, taps: Tensor) -> Tensor:
        out = x.new_empty(x.shape)
        for first_row, rows, source, target in self._stages:
            own = slice(first_row, first_row + rows)
            inputs = torch.cat([pool.tails[source], x[own]])  # [tail + rows, channels]
            windows = inputs.unfold(0, rows, 1).mT  # [taps, rows, channels]
            out[own] = (windows * taps[:, None]).sum(0)
            pool.tails[target] = inputs[-self._tail :]
        return out

    def delta_rule(
        self, pool: RecurrentPool, queries: Tensor, keys: Tensor, values: Tensor, decay: Tensor, strength: Tensor
    ) -> Tensor:
        out = values.new_empty(values.shape)
        inputs = DeltaInputs(queries.float(), keys.float(), values.float(), decay.float(), strength.float())
        single_rows = SingleRows(inputs.rows(self._single_rows))
        singles_done = 0
        for first_row, rows, source, target in self._stages:
            own = slice(first_row, first_row + rows)
            if rows == 1:
                out[own] = single_rows(singles_done, pool.matrices[source], pool.matrices[target])
                singles_done += 1
            else:
                out[own] = chunked_delta_rule(inputs.rows(own), pool.matrices[source], pool.matrices[target])
        return out

    def selective_scan(
        self, pool: RecurrentPool, queries: Tensor, keys: Tensor, values: Tensor, decay: Tensor, strength: Tensor
    ) -> Tensor:
        out = values.new_empty(values.shape)
        inputs = DeltaInputs(queries.float(), keys.float(), values.float(), decay.float(), strength.float())
        for first_row, rows, source, target in self._stages:
            own = slice(first_row, first_row + rows)
            out[own] = chunked_scan(inputs.rows(own), pool.matrices[source], pool.matrices[target])
        return out
