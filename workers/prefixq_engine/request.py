"""What the engine is asked, and what it answers. Imports no torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from prefixq_engine.cache.history import Miss
from prefixq_engine.text.answer_text import FinishReason
from prefixq_engine.text.chat.thinking import Thinking
from prefixq_engine.tokens import Tokens


@dataclass(frozen=True)
class Sampling:
    """The order is logit_bias, the penalties, temperature, top_k, top_p, min_p."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict, hash=False)
    repetition_penalty: float = 1.0
    """For the tokens of prompt and answer. The other two count those of the answer alone."""
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0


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
    n: int = 1
    """So many answers come from one prefill. They have the keys, and the seeds, from this request's on."""
    grammar: str | None = None
    """From `text.grammar`. It binds what follows the thinking block."""
    thinking: Thinking | None = None
    """None leaves any thinking in the text."""
    score_prompt: bool = False
    """Report the prompt's logprobs too. All of it is then computed, and `max_tokens` may be 0."""

    @property
    def keys(self) -> range:
        return range(self.key, self.key + self.n)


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
    reasoning: str | None = None
    reasoning_tokens: int = 0
    prompt_logprobs: list[TokenLogprobs] = field(default_factory=list)
    """Of the prompt's tokens from the second on."""
    request_key: int = 0
    index: int = 0
    """Which of the request's `n` answers this is."""
    numerics: str = ""
    """Names what decided its bits, besides the model and the request."""


@dataclass(frozen=True)
class Failure:
    """Answers of the same request that have not begun end with it."""

    key: int
    message: str
    code: str = "model_error"
    """Any other blames the request."""
    request_key: int = 0
    index: int = 0
