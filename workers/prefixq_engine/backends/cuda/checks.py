"""What a GPU must get through before it takes a job, beside `checks`. Each check meets every shape of its kernel."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from prefixq_engine.backends.cuda.gpu import Gpu
from prefixq_engine.backends.cuda.graphs import DecodeGraphs
from prefixq_engine.backends.cuda.linear import FEW_ROWS, GroupedExperts, QuantisedLinear
from prefixq_engine.backends.cuda.matmul import LOW_TILE
from prefixq_engine.backends.reference.backend import Backend
from prefixq_engine.backends.reference.checks import Disagreement, agree, made_up
from prefixq_engine.backends.step import ModelState, Step
from prefixq_engine.cache.budget import PoolSizes
from prefixq_engine.cache.prefix_cache import PrefixCache
from prefixq_engine.request import Sampling
from prefixq_engine.sampling.sampler import Sampler, choose
from prefixq_engine.scheduling.scheduler import Scheduler
from prefixq_engine.scheduling.sequence import Piece, Sequence
from prefixq_engine.settings import StepLimits
from prefixq_engine.state.kinds import total_needs
from prefixq_engine.tokens import as_tokens

if TYPE_CHECKING:
    from prefixq_engine.models.decoder import Decoder

MOST_OUTPUTS = 1 << 15
"""The output layer is checked on so many of its rows, since its twin may not fit beside it."""


def check_product(backend: Backend, linear: QuantisedLinear) -> None:
    linear = linear.shortened(MOST_OUTPUTS)
    twin = linear.twin()
    for rows in (3, LOW_TILE + 1, FEW_ROWS + 1):
        x = made_up(backend, rows, linear.shape[1])[0]
        if not (expected := twin(x)).isfinite().all():  # Damaged weights are no fault of a kernel.
            return
        agree(linear(x), expected)
        if rows <= FEW_ROWS:
            other = expected.flip(1)
            agree(linear.plus(x, other), twin.plus(x, other))
            agree(linear.times(x, other), twin.times(x, other))
            agree(linear.activated(x, "silu"), twin.activated(x, "silu"))
            agree(linear.activated(x, "gelu"), twin.activated(x, "gelu"))


def check_embedding(backend: Backend, table: QuantisedLinear) -> None:
    rows = backend.staging(np.linspace(table.shape[0] - 1, 0, 37).astype(np.int64))
    agree(table.rows(rows), table.parts[0].expand(rows, backend.dtype))


def check_experts(backend: Backend, experts: GroupedExperts) -> None:
    for rows in (3, LOW_TILE * experts.count // 2 + 1):
        x, scores = (made_up(backend, rows, size)[0] for size in (experts.width, experts.count))
        top = scores.float().softmax(1).topk(min(2, experts.count))
        shares = top.values / top.values.sum(1, keepdim=True)
        agree(experts(x, top.indices, shares), experts.twin(x, top.indices, shares))


def check_sampling(backend: Backend) -> None:
    logits = torch.from_numpy(np.random.default_rng(0).standard_normal((12, 1000), np.float32) * 3)
    options = [Sampling(row % 3 / 2, row % 4 * 9, 1 - row % 2 / 4, row % 5 / 50, seed=row) for row in range(12)]
    given, same = ([Sampler(each) for each in options] for _ in range(2))
    if backend.choose(logits.to(backend.device), given) != choose(Backend(), logits, same):
        raise Disagreement("it draws other tokens than its twin")


def check_graphs(gpu: Gpu, model: "Decoder") -> None:
    """Two steps in a row, so that a graph that has kept anything of an earlier one shows."""

    def logits(*, replayed: bool) -> Iterator[Tensor]:
        state, steps = made_up_steps(model, [[1] * 5 + [key] * key for key in range(2, 6)], StepLimits())
        graphs = DecodeGraphs(gpu, model, state, [4]) if replayed else None
        model(Step(state, next(steps)))
        for _ in range(2):
            pieces = next(steps)
            step, found = (graphs.run(pieces) if graphs else None) or (plain := Step(state, pieces), model(plain))
            yield found[np.argsort([sequence.key for sequence in step.sampled_sequences]).tolist()]

    agree(torch.cat(list(logits(replayed=True))), torch.cat(list(logits(replayed=False))))


@torch.inference_mode()
def warm_up(gpu: Gpu, model: "Decoder", limits: StepLimits) -> int:
    """Returns the memory that a step of the largest size takes, with the dearest sampling."""
    rows = limits.prefill_tokens + limits.sequences
    state, steps = made_up_steps(model, [[token % 7 for token in range(rows)]], StepLimits(rows))

    def run() -> None:
        logits = model.logits(model.hidden(Step(state, next(steps))).repeat(limits.sequences, 1))
        model.backend.choose(logits.clone(), [Sampler(Sampling(1.0, top_p=0.9))] * len(logits))

    return gpu.working_bytes(run)


def made_up_steps(
    model: "Decoder", prompts: list[list[int]], limits: StepLimits
) -> tuple[ModelState, Iterator[list[Piece]]]:
    needs, tokens = total_needs(model.state_kinds.values()), sum(map(len, prompts)) + 3 * len(prompts)
    sizes = PoolSizes(tokens, 2 * tokens if needs.window else 2 * len(prompts) * (needs.rolling_bytes > 0))
    scheduler = Scheduler(PrefixCache(needs, sizes), limits)
    scheduler.add(Sequence(key, as_tokens(prompt), 3, salt=None) for key, prompt in enumerate(prompts))

    def steps() -> Iterator[list[Piece]]:
        while True:
            yield (pieces := scheduler.plan())
            for piece in pieces:
                piece.sequence.append(piece.sequence.key + piece.stop % 3)

    return ModelState(model.state_kinds, sizes, model.backend), steps()
