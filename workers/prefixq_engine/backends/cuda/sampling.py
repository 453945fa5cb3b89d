"""`sampler.choose` for all rows at once, where the logits are. Nothing waits for the GPU."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from prefixq_engine.backends.staging import Staging
from prefixq_engine.sampling.sampler import BUCKET, LEAST_TIME, Sampler


def choose(logits: Tensor, samplers: Sequence[Sampler], staging: Staging) -> Tensor:
    """A token for each row of `logits`, or -1 where they are not numbers."""
    highest, tokens = logits.max(1)
    drawing = [row for row, sampler in enumerate(samplers) if not sampler.greedy]
    if drawing:
        rows = staging(np.array(drawing))
        shifted = logits.index_select(0, rows).sub_(highest[rows, None])
        tokens.index_copy_(0, rows, _draw(shifted, [samplers[row] for row in drawing], staging))
    return tokens.masked_fill_(~highest.isfinite(), -1)


def _draw(shifted: Tensor, samplers: list[Sampler], staging: Staging) -> Tensor:
    """The races of `Sampler.draw`, with the same random numbers: one among buckets, and one inside the winner."""
    weights = _weights(shifted, samplers, staging)
    rows, size = weights.shape
    buckets = F.pad(weights, (0, -size % BUCKET)).view(rows, -1, BUCKET)  # [rows, buckets, BUCKET]
    host_times = staging.empty((rows, buckets.shape[1] + BUCKET), np.float64)
    for sampler, line in zip(samplers, host_times, strict=True):
        sampler.race_times(line)
    times = staging(host_times) + LEAST_TIME
    bucket = (buckets.sum(2) / times[:, :-BUCKET]).argmax(1)
    inside = buckets[torch.arange(rows, device=buckets.device), bucket]  # [rows, BUCKET]
    return bucket * BUCKET + (inside / times[:, -BUCKET:]).argmax(1)


def _weights(shifted: Tensor, samplers: list[Sampler], staging: Staging) -> Tensor:
    """Turns logits whose maximum is 0 into `Sampler.weights`, in place."""
    size = shifted.shape[1]
    options = [sampler.sampling for sampler in samplers]
    table = np.array([(o.temperature, o.min_p, o.top_k if 0 < o.top_k < size else size, o.top_p) for o in options])
    _, host_min_p, host_top_k, host_top_p = table.T  # Decisions are made on these, so nothing waits for the GPU.
    temperature, min_p, top_k, top_p = staging(table.astype(np.float32)).T[:, :, None]  # Each [rows, 1]
    weights = shifted.div_(temperature).exp_()
    filtered = np.flatnonzero((host_top_k < size) | (host_top_p < 1))
    if len(filtered):
        rows = staging(filtered)
        most = int(host_top_k[filtered].max())
        weights.index_copy_(0, rows, _keep_top(weights[rows], top_k[rows], top_p[rows], most))
    if host_min_p.any():
        weights.masked_fill_(weights < min_p, 0)
    return weights


def _keep_top(weights: Tensor, top_k: Tensor, top_p: Tensor, most: int) -> Tensor:
    """Sets what top-k and top-p leave out to 0, in place. `most` is the largest of `top_k`."""
    ranked, order = weights.topk(most) if most < weights.shape[1] else weights.sort(1, descending=True)
    ranked.masked_fill_(torch.arange(ranked.shape[1], device=ranked.device) >= top_k, 0)
    sums = ranked.cumsum(1)
    last_kept = (sums < sums[:, -1:] * top_p).sum(1, keepdim=True).clamp_(max=ranked.shape[1] - 1)
    outside_nucleus = (ranked < ranked.gather(1, last_kept)) & (top_p < 1)
    return weights.zero_().scatter_(1, order, ranked.masked_fill_(outside_nucleus, 0))
