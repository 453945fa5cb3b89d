"""What the engine is asked, and what it answers. Imports no torch."""

from dataclasses import dataclass, field

from prefixq_engine.planning.history import Miss
from prefixq_engine.text.answer import FinishReason
from prefixq_engine.tokens import Tokens


@dataclass(frozen=True)
class Sampling:
    """The filters apply in the order temperature, top_k, top_p, min_p."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None


@dataclass(frozen=True)
class Request:
    key: int
    """The caller's name for the request, unique among those in the engine."""
    prompt: Tokens
    max_tokens: int
    sampling: Sampling = field(default_factory=Sampling)
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False
    logprobs: int | None = None
    """How many alternatives to report beside each token's logprob. None reports nothing."""
    priority: int = 0
    salt: str | None = ""
    """Only requests with the same salt share prefixes. None shares nothing."""


@dataclass(frozen=True)
class TokenLogprobs:
    """From the model's own distribution, before temperature and filters."""

    chosen: float
    top: list[tuple[int, float]]


@dataclass(frozen=True)
class Completion:
    key: int
    tokens: list[int]
    """With the token that ended the answer."""
    text: str
    finish_reason: FinishReason
    logprobs: list[TokenLogprobs]
    cached_tokens: int
    """Prompt tokens that were not computed for this request."""
    restored_tokens: int
    """Those of them that were read from a checkpoint for it."""
    missed: dict[Miss, int]
    """Prompt tokens that were computed for it although earlier work had computed them too."""
    started_at: float
    first_token_at: float
    """Both by `time.monotonic`."""


@dataclass(frozen=True)
class Failure:
    key: int
    message: str
