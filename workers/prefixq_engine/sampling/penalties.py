"""One answer's logit bias, and its repetition, presence and frequency penalties."""

from collections import Counter
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from prefixq_engine.request import Sampling
from prefixq_engine.tokens import Tokens


class Penalties:
    def __init__(self, sampling: Sampling, prompt: Tokens) -> None:
        self._sampling = sampling
        self._counts: Counter[int] = Counter()
        """Of the answer's tokens."""
        self._seen = np.unique(prompt) if sampling.repetition_penalty != 1 else None
        """The tokens of prompt and answer."""
        self._penalises_counts = bool(sampling.presence_penalty or sampling.frequency_penalty)
        self.active = bool(sampling.logit_bias) or self._penalises_counts or self._seen is not None
        """Whether `apply_` does anything."""

    def apply_(self, logits: Tensor) -> None:
        """Changes one row of logits in place."""
        sampling = self._sampling
        if sampling.logit_bias:
            _add_(logits, sampling.logit_bias)
        if self._seen is not None:
            seen = torch.from_numpy(self._seen).to(logits.device, torch.long)
            penalty = sampling.repetition_penalty
            logits[seen] = torch.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
        if self._penalises_counts:
            presence, frequency = sampling.presence_penalty, sampling.frequency_penalty
            _add_(logits, {token: -presence - frequency * count for token, count in self._counts.items()})

    def count(self, token: int) -> None:
        """Call for each token of the answer."""
        if self._seen is not None and token not in self._counts:
            self._seen = np.union1d(self._seen, np.int32(token))
        self._counts[token] += 1


def _add_(logits: Tensor, amounts: Mapping[int, float]) -> None:
    tokens = torch.tensor(list(amounts), dtype=torch.long, device=logits.device)
    logits[tokens] += torch.tensor(list(amounts.values()), dtype=logits.dtype, device=logits.device)
