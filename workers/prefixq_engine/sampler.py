"""Choose the next token of each sequence from its logits."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from prefixq_engine.request import Sampling, TokenLogprobs

GREEDY_BELOW = 1e-5
BUCKET = 256
NUCLEUS_GUESS = 512


class Sampler:
    """One per sequence, with its own generator, so that a seeded answer doesn't depend on its neighbours."""

    def __init__(self, sampling: Sampling) -> None:
        self.sampling = sampling
        self.greedy = sampling.temperature < GREEDY_BELOW
        self._random = np.random.default_rng(None if sampling.seed is None else sampling.seed % 2**64)

    def weights(self, logits: Tensor) -> Tensor:
        """Proportional to each token's probability, after the filters."""
        sampling = self.sampling
        weights = (logits - logits.max()).div_(sampling.temperature).exp_()
        if 0 < sampling.top_k < len(weights):
            top = weights.topk(sampling.top_k)
            weights = torch.zeros_like(weights).scatter_(0, top.indices, top.values)
        floor = max(sampling.min_p, _nucleus_floor(weights, sampling.top_p) if sampling.top_p < 1 else 0.0)
        return weights.masked_fill_(weights < floor, 0) if floor else weights

    def draw(self, logits: Tensor) -> int:
        """An exponential race among buckets of tokens, then inside the winner.

        Rounding noise in the logits changes a race's winner far less often than it moves the edges of a cumulative
        sum, and two levels need only a few hundred random numbers.
        """
        weights = self.weights(logits)
        buckets = F.pad(weights, (0, -len(weights) % BUCKET)).view(-1, BUCKET)
        bucket = self._race(buckets.sum(1))
        return bucket * BUCKET + self._race(buckets[bucket])

    def race_times(self, count: int) -> NDArray[np.float64]:
        return self._random.standard_exponential(count) + 1e-300

    def _race(self, weights: Tensor) -> int:
        return int((weights.numpy() / self.race_times(len(weights))).argmax())


def choose(logits: Tensor, samplers: Sequence[Sampler]) -> list[int | None]:
    """A token for each row, or None where the logits are not numbers."""
    best = logits.numpy().argmax(1)  # Several times faster than torch's. A NaN wins.
    finite = np.isfinite(logits.numpy()[np.arange(len(best)), best])
    return [
        None if not finite[row] else int(best[row]) if sampler.greedy else sampler.draw(logits[row])
        for row, sampler in enumerate(samplers)
    ]


def token_logprobs(logits: Tensor, token: int, alternatives: int) -> TokenLogprobs:
    return rows_logprobs(logits[None], [token], alternatives)[0]


def rows_logprobs(logits: Tensor, tokens: Sequence[int], alternatives: int) -> list[TokenLogprobs]:
    logprobs = logits.log_softmax(1).clamp_(min=-9999.0)  # JSON has no infinity; OpenAI writes -9999.0.
    chosen = logprobs.gather(1, torch.tensor(tokens, device=logits.device)[:, None]).flatten().tolist()
    top = logprobs.topk(min(alternatives, logprobs.shape[1]))
    rows = zip(chosen, top.indices.tolist(), top.values.tolist(), strict=True)
    return [TokenLogprobs(own, list(zip(others, values, strict=True))) for own, others, values in rows]


def _nucleus_floor(weights: Tensor, top_p: float) -> float:
    """The weight of the least likely token needed to reach `top_p`. Sorts the vocabulary only if it must."""
    wanted = float(weights.sum()) * top_p
    ranked = weights.topk(min(NUCLEUS_GUESS, len(weights))).values.numpy()
    if ranked.sum() < wanted:
        ranked = np.sort(weights.numpy())[::-1]
    return float(ranked[min(int(np.searchsorted(ranked.cumsum(dtype=np.float64), wanted)), len(ranked) - 1)])
