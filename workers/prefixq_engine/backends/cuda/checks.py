"""The checks at start-up that only a GPU has, and its warm-up. Each check meets every shape of its kernel."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from prefixq_engine.backends.cuda.experts import GroupedExperts
from prefixq_engine.backends.cuda.gpu import Gpu
from prefixq_engine.backends.cuda.graphs import StepGraphs
from prefixq_engine.backends.cuda.linear import FEW_ROWS, Float32Output, QuantisedLinear
from prefixq_engine.backends.cuda.matmul import LOW_TILE
from prefixq_engine.backends.interface import Backend, Model
from prefixq_engine.backends.operations import SharedExpert
from prefixq_engine.backends.reference.backend import ReferenceBackend
from prefixq_engine.backends.reference.checks import Disagreement, agree, made_up
from prefixq_engine.backends.reference.rows import FUNCTIONS
from prefixq_engine.backends.step import Step
from prefixq_engine.request import Sampling
from prefixq_engine.sampling.sampler import Sampler, choose
from prefixq_engine.scheduling.dry_run import DryRun
from prefixq_engine.settings import StepLimits
from prefixq_engine.state.pools import ModelState

MOST_OUTPUTS = 1 << 15
"""A long matrix is checked on so many of its rows, since its twin may not fit beside it."""


def check_product(backend: Backend, linear: QuantisedLinear) -> None:
    linear = linear.shortened(MOST_OUTPUTS)
    twin = linear.twin()
    for rows in (3, LOW_TILE + 1, FEW_ROWS + 1):
        x = backend.place(made_up(rows, linear.shape[1]))
        expected = twin(x)
        if not expected.isfinite().all():  # Damaged weights are no fault of a kernel.
            return
        agree(linear(x), expected)
        if rows <= FEW_ROWS:
            other = expected.flip(1)
            agree(linear.plus(x, other), twin.plus(x, other))
            agree(linear.times(x, other), twin.times(x, other))
            agree(linear.activated(x, "silu"), twin.activated(x, "silu"))
            agree(linear.activated(x, "gelu"), twin.activated(x, "gelu"))


def check_gated_product(backend: Backend, both: QuantisedLinear) -> None:
    both = both.shortened(MOST_OUTPUTS)
    twin = both.twin()
    for rows in (3, LOW_TILE + 1):
        x = backend.place(made_up(rows, both.shape[1]))
        gates, ups = twin(x).float().chunk(2, 1)
        if both.can_gate(x) and (gates * ups).isfinite().all():
            agree(both.gated(x, "silu"), FUNCTIONS["silu"](gates) * ups)
            agree(both.gated(x, "gelu"), FUNCTIONS["gelu"](gates) * ups)


def check_logits(backend: Backend, layer: Float32Output) -> None:
    for rows in (3, LOW_TILE + 1):
        x = backend.place(made_up(rows, layer.planes.inputs))
        expected = layer.twin(x)
        if expected.isfinite().all():
            agree(layer(x), expected)


def check_embedding(backend: Backend, table: QuantisedLinear) -> None:
    rows = backend.staging(np.linspace(table.shape[0] - 1, 0, 37).astype(np.int64))
    agree(table.rows(rows), table.parts[0].expand(rows, backend.dtype))


def check_experts(backend: Backend, experts: GroupedExperts) -> None:
    for rows in (3, LOW_TILE * experts.count // 2 + 1):
        x = backend.place(made_up(rows, experts.width))
        scores = backend.place(made_up(rows, experts.count))
        top = scores.float().softmax(1).topk(min(2, experts.count))
        shares = top.values / top.values.sum(1, keepdim=True)
        expected = experts.twin(x, top.indices, shares)
        agree(experts(x, top.indices, shares), expected)
        if rows == 3:  # What is added is as large as the experts' sum, so that neither hides a fault in the other.
            shared = SharedExpert(expected.flip(1), backend.place(made_up(rows, 1)))
            given = (x, top.indices, shares, shared, expected.flip(0))
            agree(experts(*given), experts.twin(*given))


def check_sampling(backend: Backend) -> None:
    logits = torch.from_numpy(np.random.default_rng(0).standard_normal((12, 1000), np.float32) * 3)
    options = [
        Sampling(temperature=row % 3 / 2, top_k=row % 4 * 9, top_p=1 - row % 2 / 4, min_p=row % 5 / 50, seed=row)
        for row in range(12)
    ]
    given = [Sampler(each) for each in options]
    same = [Sampler(each) for each in options]
    if not torch.equal(
        backend.choose(logits.to(backend.device), given).cpu(), choose(ReferenceBackend(), logits, same)
    ):
        raise Disagreement("it draws other tokens than its twin")


def check_graphs(gpus: Sequence[Gpu], backend: Backend, model: Model) -> None:
    agree(_sampled_logits(backend, model, replay_on=gpus), _sampled_logits(backend, model, replay_on=()))


def _sampled_logits(backend: Backend, model: Model, replay_on: Sequence[Gpu]) -> Tensor:
    """Those of steps that prefill, do both and decode, so that a graph that keeps anything of an earlier one shows."""
    prompts = [[1] * 5 + [token] * token for token in range(2, 6)]
    run = DryRun(model.needs, prompts, step_tokens=20, max_tokens=3)
    state = ModelState(model.state_kinds, run.sizes, backend.memory)
    graphs = StepGraphs(replay_on, model, state, sizes=[4, 32], sequences=4) if replay_on else None
    by_step = []
    for layout in run:
        hidden = graphs.run(layout, None) if graphs else None
        if hidden is None:
            hidden = model.hidden(Step(backend, state, layout))
        by_step.append(model.logits(hidden)[np.argsort(layout.sampled_keys).tolist()])
    return torch.cat(by_step)


@torch.inference_mode()
def warm_up(gpus: Sequence[Gpu], backend: Backend, model: Model, limits: StepLimits) -> list[int]:
    """Returns the memory that a step of the largest size takes on each GPU, with the dearest sampling."""
    rows = limits.prefill_tokens + limits.sequences
    run = DryRun(model.needs, [[position % 7 for position in range(rows)]], step_tokens=rows)
    state = ModelState(model.state_kinds, run.sizes, backend.memory)
    layout = next(iter(run))

    def largest_step() -> None:
        hidden = model.hidden(Step(backend, state, layout))
        logits = model.logits(hidden.repeat(limits.sequences, 1))
        backend.choose(logits.clone(), [Sampler(Sampling(1.0, top_p=0.9))] * len(logits))

    return [gpu.working_bytes(largest_step) for gpu in gpus]
