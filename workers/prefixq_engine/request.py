"""What the engine is asked, and what it answers. Imports no torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum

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


class Pooling(StrEnum):
    """Which rows of the last layer make a prompt's embedding."""

    LAST = "last"
    MEAN = "mean"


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
    """From `text.grammar`. It binds what follows the thinking block, or in Harmony the whole answer."""
    thinking: Thinking | None = None
    """None leaves any thinking in the text."""
    score_prompt: bool = False
    """Report the prompt's logprobs too. It then skips only what was scored before, and `max_tokens` may be 0."""
    tenant: str = ""
    """At equal priority, tenants get equal shares of the tokens that are computed."""
    choices: Sequence[Sequence[int]] = ()
    """The only answers allowed, each as its tokens: distinct, and not empty. A `grammar` binds what leads to them."""
    weigh_choices: bool = False
    """Report each choice's probability among them. With `max_tokens` 0, nothing else is done."""
    weigh_by_mean: bool = False
    """Weigh each by the mean logprob of all its tokens, and not where it parts from others. `max_tokens` must be 0."""
    pooling: Pooling | None = None
    """Report the prompt's embedding in place of an answer. `max_tokens` must then be 0, and `n` 1."""
    dimensions: int | None = None
    """Keep only the first so many of the embedding's numbers."""

    @property
    def keys(self) -> range:
        """Those of its answers. No other request in the engine may have any of them."""
        return range(self.key, self.key + self.n)

    @property
    def shares_prefixes(self) -> bool:
        """Whether other requests may serve it. A mean needs every row of its prompt, and the cache keeps none."""
        return self.salt is not None and self.pooling != Pooling.MEAN

    @property
    def uses_checkpoints(self) -> bool:
        """Checkpoints hold no logprobs, so they cannot serve a prompt that is scored."""
        return self.shares_prefixes and not self.score_prompt

    @property
    def is_constrained(self) -> bool:
        return self.max_tokens > 0 and bool(self.grammar or self.choices)

    def fits(self, capacity: int) -> bool:
        """Whether it asks for something, and for no more than `capacity` tokens in all."""
        room = capacity - len(self.prompt)
        if self.weigh_by_mean and self.max_tokens:
            return False
        if self.pooling:
            return len(self.prompt) > 0 and room >= 0 and self.max_tokens == 0 and self.n == 1 and not self.choices
        if self.max_tokens == 0 and self.weigh_choices:
            return len(self.prompt) > 0 and 0 < max(map(len, self.choices), default=0) <= room
        least = 0 if self.score_prompt else 1
        return len(self.prompt) > 0 and least <= self.max_tokens <= room


class Miss(StrEnum):
    """Why tokens that earlier work had computed were computed again."""

    EVICTED = "evicted"
    """Their keys and values had made room for newer prompts."""
    NO_SNAPSHOT = "no_snapshot"
    """They lie between the last snapshot and a fork that nothing had announced."""
    OVER_BUDGET = "over_budget"
    """A snapshot that would have saved them was given up for lack of memory."""
    CHECKPOINT_FAILED = "checkpoint_failed"
    """Their checkpoint was damaged, gone or out of reach."""


@dataclass(frozen=True)
class TokenLogprobs:
    """From the model's own distribution, before temperature and filters."""

    chosen: float
    top: list[tuple[int, float]]


@dataclass(frozen=True)
class Completion:
    """One finished answer."""

    key: int
    """One of its request's `keys`."""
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
    choice_logprobs: list[float] = field(default_factory=list)
    """With `weigh_choices`: each choice's among them. Empty if `max_tokens` ends before the last choices part.

    Without thinking they are the same for all `n` answers, and only the first has them.
    """
    choice_tokens: int = 0
    """The choices' distinct tokens, as far as weighing them goes."""
    computed_choice_tokens: int = 0
    """The rows that were computed for those, apart from the answer's own."""
    embedding: Sequence[float] = ()
    """With `pooling`: float32 numbers, cut to `dimensions` and then scaled to length 1."""


@dataclass(frozen=True)
class Failure:
    """An answer that cannot go on. Answers of the same request that have not begun end with it."""

    key: int
    message: str
    code: str = "model_error"
    """Any other blames the request."""
    request_key: int = 0
    index: int = 0
