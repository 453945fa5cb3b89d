"""Rows through the experts that were chosen for them."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from prefixq_engine.backends.operations import SharedExpert


class GroupedByExpert:
    """A `Mixture`. Rows are grouped by expert, so each expert's weights are read once a step."""

    def __init__(
        self, experts: Sequence[Callable[[Tensor], Tensor]], sigmoid: Callable[[Tensor], Tensor] = torch.sigmoid
    ) -> None:
        self._experts = experts
        self._sigmoid = sigmoid

    def __call__(
        self,
        x: Tensor,
        experts: Tensor,
        shares: Tensor,
        shared: SharedExpert | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        in_order, order = experts.flatten().sort(stable=True)
        chosen, counts = torch.unique_consecutive(in_order, return_counts=True)
        groups = torch.split(x.index_select(0, order // experts.shape[1]), counts.tolist())
        outputs = torch.cat([self._experts[n](group) for n, group in zip(chosen.tolist(), groups, strict=True)])
        out = self.mix(outputs, order.argsort().view(experts.shape), shares).to(x.dtype)
        if shared is not None:
            out += shared.result * self._sigmoid(shared.gate)
        if residual is not None:
            out += residual
        return out

    def mix(self, outputs: Tensor, places: Tensor, shares: Tensor) -> Tensor:
        """For each row, the sum of the `outputs` at its `places`, each times its share."""
        return (outputs[places] * shares[..., None]).sum(1)
