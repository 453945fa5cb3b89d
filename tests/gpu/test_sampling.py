"""Sampling where the logits are."""

import random

import torch

from prefixq_engine.backends.cuda import checks as gpu_checks
from prefixq_engine.backends.reference.backend import ReferenceBackend
from prefixq_engine.request import Sampling
from prefixq_engine.sampling.sampler import Sampler, choose


def test_sampling_draws_what_the_cpu_draws(usual):
    gpu_checks.check_sampling(usual)
    logits = torch.randn(60, 700, generator=torch.Generator().manual_seed(0)) * 2
    logits[:, ::3], logits[0, 5], logits[1, 7], logits[2] = -torch.inf, torch.nan, torch.inf, -torch.inf
    rng = random.Random(0)
    options = [
        Sampling(*map(rng.choice, ([0, 0.3, 2], [0, -1, 1, 40, 10**9], [1, 1e-9, 0.9], [0, 0.1, 1])), seed=row)
        for row in range(60)
    ]
    given, same = ([Sampler(each) for each in options] for _ in range(2))
    for rows in (range(60), [row for row, each in enumerate(options) if each.top_k in (1, 40)], range(60)):
        drawn = usual.choose(logits[rows], [given[row] for row in rows])
        assert torch.equal(drawn, choose(ReferenceBackend(), logits[rows], [same[row] for row in rows]))
