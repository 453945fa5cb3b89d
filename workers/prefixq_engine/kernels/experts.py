"""Rows through the experts that were chosen for them."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Mixture = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Takes rows, and for each its experts and their shares, both [rows, used]."""


class ExpertsInTurn:
    """Rows are grouped by expert, so each expert's weights are read once a step."""

    def __init__(self, experts: Sequence[Callable[[Tensor], Tensor]]) -> None:
        self._experts = experts

    def __call__(self, x: Tensor, experts: Tensor, shares: Tensor) -> Tensor:
        in_order, order = experts.flatten().sort(stable=True)
        chosen, counts = torch.unique_consecutive(in_order, return_counts=True)
        groups = torch.split(x.index_select(0, order // experts.shape[1]), counts.tolist())
        outputs = torch.cat([self._experts[n](group) for n, group in zip(chosen.tolist(), groups, strict=True)])
        return (
            (outputs.index_select(0, order.argsort()).view(*experts.shape, -1) * shares[..., None]).sum(1).to(x.dtype)
        )
