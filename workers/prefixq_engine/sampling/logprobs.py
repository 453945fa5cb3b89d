"""Logprobs of the model's own distribution, before temperature and filters."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from prefixq_engine.request import TokenLogprobs
from prefixq_engine.sampling.sampler import SamplingBackend
from prefixq_engine.tokens import Tokens

LEAST_LOGPROB = -9999.0
"""JSON has no infinity, and OpenAI writes this."""


@dataclass(frozen=True)
class RowLogprobs:
    """For each of some rows, on the device. Computing them does not wait for it, and `read` does."""

    chosen: Tensor
    top_tokens: Tensor
    top_logprobs: Tensor

    @classmethod
    def of(cls, backend: SamplingBackend, logits: Tensor, tokens: Tokens, alternatives: int) -> "RowLogprobs":
        """The logprob of each row's token, and those of its likeliest `alternatives`."""
        logprobs = backend.log_softmax(logits).clamp_(min=LEAST_LOGPROB)
        chosen = logprobs.gather(1, backend.upload(tokens.astype(np.int64))[:, None])[:, 0]
        top_logprobs, top_tokens = backend.top_k(logprobs, min(alternatives, logprobs.shape[1]))
        return cls(chosen, top_tokens, top_logprobs)

    def read(self) -> list[TokenLogprobs]:
        rows = zip(self.chosen.tolist(), self.top_tokens.tolist(), self.top_logprobs.tolist(), strict=True)
        return [TokenLogprobs(own, list(zip(tokens, logprobs, strict=True))) for own, tokens, logprobs in rows]
