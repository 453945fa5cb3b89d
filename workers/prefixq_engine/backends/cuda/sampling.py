"""`sampler.choose` for all rows at once, where the logits are. Only the tokens come back to the host."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from prefixq_engine.backends.staging import Staging
from prefixq_engine.sampling.sampler import BUCKET, Sampler


def choose(logits: Tensor, samplers: Sequence[Sampler], staging: Staging) -> list[int | None]:
    highest, tokens = logits.max(1)
    if drawing := [row for row, sampler in enumerate(samplers) if not sampler.greedy]:
        rows = staging(np.array(drawing))
        shifted = logits.index_select(0, rows).sub_(highest[rows, None])
        tokens.index_copy_(0, rows, _draw(shifted, [samplers[row] for row in drawing], staging))
    return [None if token < 0 else token for token in tokens.masked_fill_(~highest.isfinite(), -1).tolist()]


def _draw(shifted: Tensor, samplers: list[Sampler], staging: Staging) -> Tensor:
    """The same races as on the CPU, with the same random numbers."""
    size = shifted.shape[1]
    options = [sampler.sampling for sampler in samplers]
    numbers = np.array([(o.temperature, o.min_p, o.top_k if 0 < o.top_k < size else size, o.top_p) for o in options])
    temperature, min_p, top_k, top_p = staging(numbers.astype(np.float32)).T[:, :, None]
    weights = shifted.div_(temperature).exp_()
    if len(cut := np.flatnonzero((numbers[:, 2] < size) | (numbers[:, 3] < 1))):
        rows = staging(cut)
        weights.index_copy_(0, rows, _best(weights[rows], top_k[rows], top_p[rows], int(numbers[cut, 2].max())))
    if numbers[:, 1].any():
        weights.masked_fill_(weights < min_p, 0)
    buckets = F.pad(weights, (0, -size % BUCKET)).view(len(weights), -1, BUCKET)
    times = staging(np.stack([sampler.race_times(buckets.shape[1] + BUCKET) for sampler in samplers]))
    bucket = (buckets.sum(2) / times[:, :-BUCKET]).argmax(1)
    inside = buckets[torch.arange(len(buckets), device=buckets.device), bucket]
    return bucket * BUCKET + (inside / times[:, -BUCKET:]).argmax(1)


def _best(weights: Tensor, top_k: Tensor, top_p: Tensor, most: int) -> Tensor:
    ranked, order = weights.topk(most) if most < weights.shape[1] else weights.sort(1, descending=True)
    ranked.masked_fill_(torch.arange(ranked.shape[1], device=ranked.device) >= top_k, 0)
    sums = ranked.cumsum(1)
    last = (sums < sums[:, -1:] * top_p).sum(1, keepdim=True).clamp_(max=ranked.shape[1] - 1)
    return weights.zero_().scatter_(1, order, ranked.masked_fill_((ranked < ranked.gather(1, last)) & (top_p < 1), 0))
