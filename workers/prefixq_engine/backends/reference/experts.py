"""Rows through the experts that were chosen for them."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import torch
from torch import Tensor

from prefixq_engine.backends.composed import clamped_swiglu
from prefixq_engine.backends.interface import Backend
from prefixq_engine.backends.operations import ExpertActivation, ExpertBiases, FeedForward, SharedExpert
from prefixq_engine.weights.matrix import Matrix


def expert_networks(
    backend: Backend, experts: Iterable[Sequence[Matrix]], activation: ExpertActivation, biases: ExpertBiases | None
) -> list[FeedForward]:
    """Takes the matrices of gate, up and down of each expert."""
    networks = []
    for expert, matrices in enumerate(experts):
        own_biases = [None] * 3 if biases is None else [part[expert] for part in biases]
        if activation == "clamped_swiglu":
            networks.append(_clamped_network(backend, matrices, own_biases))
        else:
            networks.append(backend.feed_forward(matrices, own_biases, activation))
    return networks


def _clamped_network(backend: Backend, matrices: Sequence[Matrix], biases: Sequence[Tensor | None]) -> FeedForward:
    gate, up, down = map(backend.linear, matrices, biases)
    sigmoid = partial(backend.activate, function="sigmoid")
    return FeedForward(lambda x: clamped_swiglu(sigmoid, gate(x), up(x)), down)


class GroupedByExpert:
    """A `Mixture`. Rows are grouped by expert, so each expert's weights are read once a step."""

    def __init__(self, experts: Sequence[Callable[[Tensor], Tensor]]) -> None:
        self._experts = experts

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
        places = order.argsort().view(experts.shape)  # Where each row's results are in `outputs`.
        out = (outputs[places] * shares[..., None]).sum(1).to(x.dtype)
        if shared is not None:
            out += shared.result * torch.sigmoid(shared.gate)
        if residual is not None:
            out += residual
        return out
