"""Logprobs of the model's own distribution, before temperature and filters."""

from dataclasses import dataclass

from torch import Tensor

from prefixq_engine.cache.scores import TokenScore
from prefixq_engine.request import TokenLogprobs
from prefixq_engine.sampling.sampler import SamplingBackend

LEAST_LOGPROB = -9999.0
"""JSON has no infinity, and OpenAI writes this."""


@dataclass(frozen=True)
class RowLogprobs:
    """For each of some rows. Computing them does not wait for the device, so `read` only once that is done."""

    chosen: Tensor
    top_tokens: Tensor
    top_logprobs: Tensor

    @classmethod
    def of(cls, backend: SamplingBackend, logits: Tensor, tokens: Tensor, alternatives: int) -> "RowLogprobs":
        """The logprob of each row's token, and those of its likeliest `alternatives`."""
        logprobs = backend.log_softmax(logits).clamp_(min=LEAST_LOGPROB)
        chosen = logprobs.gather(1, tokens[:, None])[:, 0]
        top_logprobs, top_tokens = backend.top_k(logprobs, min(alternatives, logprobs.shape[1]))
        return cls(*map(backend.download, (chosen, top_tokens, top_logprobs)))

    def read(self) -> list[TokenLogprobs]:
        rows = zip(self.chosen.tolist(), self.top_tokens.tolist(), self.top_logprobs.tolist(), strict=True)
        return [TokenLogprobs(own, list(zip(tokens, logprobs, strict=True))) for own, tokens, logprobs in rows]


@dataclass(frozen=True)
class PromptLogprobs:
    """The logprobs of some prompt tokens, and the scores that wait for them."""

    rows: RowLogprobs
    scores: list[TokenScore]

    def deliver(self) -> None:
        """Call once the device has computed them."""
        for score, logprobs in zip(self.scores, self.rows.read(), strict=True):
            score.fill(logprobs)
