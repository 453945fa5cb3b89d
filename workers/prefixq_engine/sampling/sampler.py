"""Chooses the next token of each sequence from its logits."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Literal, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from prefixq_engine.numerics import Numerics
from prefixq_engine.request import Sampling

GREEDY_BELOW = 1e-5
BUCKET = 256
NUCLEUS_GUESS = 512
LEAST_TIME = 1e-300
"""It is added to the times of a race, which are divided by."""


class SamplingBackend(Protocol):
    """What sampling needs of a `Backend`. All else that it does is exact, or rounds in one way only."""

    numerics: Numerics

    def upload(self, array: NDArray[Any]) -> Tensor: ...

    def upload_buffer(self, shape: tuple[int, ...], dtype: type[np.generic]) -> NDArray[Any]: ...

    def download(self, tensor: Tensor) -> Tensor: ...

    def mark(self) -> Callable[[], None]: ...

    def activate(self, x: Tensor, function: Literal["exp"]) -> Tensor: ...

    def sum_rows(self, x: Tensor) -> Tensor: ...

    def log_softmax(self, x: Tensor) -> Tensor: ...

    def top_k(self, x: Tensor, k: int) -> tuple[Tensor, Tensor]: ...

    def choose(self, logits: Tensor, samplers: Sequence["Sampler"]) -> Tensor: ...


class Sampler:
    """One for each answer, with its own generator, so that a seeded answer doesn't depend on its neighbours."""

    def __init__(self, sampling: Sampling) -> None:
        self.sampling = sampling
        self.greedy = sampling.temperature < GREEDY_BELOW
        self._draws = 0
        self._last_times = np.empty(0)
        self._repeats = False

    def weights(self, backend: SamplingBackend, logits: Tensor) -> Tensor:
        """Proportional to each token's probability, after the filters. The likeliest token has the weight 1."""
        sampling = self.sampling
        shifted = (logits - logits.max()).div_(sampling.temperature)
        weights = backend.activate(shifted[None], "exp")[0]
        if 0 < sampling.top_k < len(weights):
            _keep_largest(weights.numpy(), sampling.top_k)
        least = sampling.min_p
        if sampling.top_p < 1:
            total = float(backend.sum_rows(weights[None]))
            least = max(least, _least_in_nucleus(weights.numpy(), total * sampling.top_p))
        return weights.masked_fill_(weights < least, 0) if least else weights

    def draw(self, backend: SamplingBackend, logits: Tensor) -> int:
        """Draws a token by an exponential race among buckets of tokens, and another inside the winner.

        Rounding noise in the logits changes a race's winner far less often than it moves the edges of a cumulative
        sum, and two levels need only a few hundred random numbers.
        """
        weights = self.weights(backend, logits)
        buckets = F.pad(weights, (0, -len(weights) % BUCKET)).view(-1, BUCKET)
        times = self.race_times(np.empty(len(buckets) + BUCKET)) + LEAST_TIME
        bucket = _race(backend.sum_rows(buckets), times[:-BUCKET])
        return bucket * BUCKET + _race(buckets[bucket], times[-BUCKET:])

    def race_times(self, out: NDArray[np.float64]) -> NDArray[np.float64]:
        """Fills `out` with the random numbers of the next draw, and returns it. It must not be changed afterwards."""
        if self._repeats:
            out[:] = self._last_times
        else:
            self._random.standard_exponential(out=out)
        self._last_times = out
        self._repeats = False
        self._draws += 1
        return out

    def rewind(self, draws: int) -> None:
        """Takes the last draw back if there were more than `draws`, so that the next gets its numbers again."""
        if self._draws > draws:
            self._draws = draws
            self._repeats = True

    @cached_property
    def _random(self) -> np.random.Generator:
        seed = self.sampling.seed
        return np.random.default_rng(None if seed is None else seed % 2**64)


def choose(backend: SamplingBackend, logits: Tensor, samplers: Sequence[Sampler]) -> Tensor:
    """A token for each row of logits on the host, or -1 where they are not numbers."""
    tokens = logits.numpy().argmax(1)  # Several times faster than torch's. A NaN wins.
    finite = np.isfinite(logits.numpy()[np.arange(len(tokens)), tokens])
    for row, sampler in enumerate(samplers):
        if not finite[row]:
            tokens[row] = -1
        elif not sampler.greedy:
            tokens[row] = sampler.draw(backend, logits[row])
    return torch.from_numpy(tokens)


def _race(weights: Tensor, times: NDArray[np.float64]) -> int:
    return int((weights.numpy() / times).argmax())


def _keep_largest(weights: NDArray[np.float32], count: int) -> None:
    """Sets the other weights to 0. Of equal weights, those of the lower tokens stay."""
    least = np.partition(weights, -count)[-count]
    tied = np.flatnonzero(weights == least)
    room = count - np.count_nonzero(weights > least)
    weights[weights < least] = 0
    weights[tied[room:]] = 0


def _least_in_nucleus(weights: NDArray[np.float32], wanted: float) -> float:
    """The least of the largest weights that add up to `wanted`. It sorts the vocabulary only if it must."""
    for count in (min(NUCLEUS_GUESS, len(weights)), len(weights)):
        ranked = np.sort(np.partition(weights, -count)[-count:])[::-1]
        needed = int(np.searchsorted(ranked.cumsum(dtype=np.float64), wanted))
        if needed < count:
            return float(ranked[needed])
    return 0.0
