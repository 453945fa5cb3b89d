"""The options that the endpoints' requests have in common, and the form in which a job stores them."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from prefixq.protocol.formats import AnswerFormat, Choices, Regex, ResponseFormat, SchemaOrItsText, StructuredOutputs
from prefixq.protocol.shape import Shape, at_most

MAX_N = 128
MAX_BIASES = 4096
MAX_WEIGHED_CHOICES = 255
"""More choices get no probabilities, since each place where they part takes a pass through the model."""

TokenCount = Annotated[int, Field(ge=1, lt=2**31)]
TokenId = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]
Bias = Annotated[float, Field(ge=-100, le=100)]
Biases = Annotated[dict[TokenId, Bias], Field(max_length=MAX_BIASES), at_most(MAX_BIASES)]
Alternatives = Annotated[int, Field(ge=0, le=20)]

FORMAT_OPTIONS = {"guided_choice": "choice", "guided_regex": "regex", "guided_json": "json", "json_schema": "json"}
"""vLLM's earlier options and llama.cpp's, each with the field of `structured_outputs` that it stands for."""
Pooling = Literal["last", "mean"]


class _CacheOptions(Shape):
    """What every request says about reuse. A job stores them under the same names."""

    cache_prompt: bool = True
    cache_salt: str = Field("", max_length=256)
    reuse_answers: bool = False


class _GenerationOptions(_CacheOptions):
    """What a request for text says about it. A job stores them under the same names."""

    max_tokens: int | None = Field(None, ge=0, lt=2**31)
    n: int = Field(1, ge=1, le=MAX_N)
    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=-1)
    min_p: float = Field(0.0, ge=0, le=1)
    seed: int | None = None
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    repetition_penalty: float = Field(1.0, ge=0.01, le=100)
    logit_bias: Biases = Field(default_factory=dict)
    stop: list[Annotated[str, Field(max_length=1024)]] = Field(default_factory=list, max_length=64, fail_fast=True)
    ignore_eos: bool = False
    return_token_ids: bool = False
    top_logprobs: Alternatives | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _one_stop(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value


class Calling(Shape):
    """How to read tool calls from an answer."""

    format: str
    tools: dict[str, dict[str, bool]]
    """For each tool: its parameters that can be strings, and whether each can be null too."""
    several: bool
    """Whether an answer may have more than one call."""
    enforced: bool = False
    """Whether a grammar made the calls well-formed."""


class Options(_GenerationOptions):
    """All of a request but its prompts' tokens. A tokenised job stores it as JSON, so its field names must stay."""

    prompt_lengths: list[int] = Field(default_factory=list)
    """The length of each prompt, if there are several."""
    shared_length: int = 0
    """So many tokens begin all of those, and are stored only with the first."""
    echo: list[str | None] = Field(default_factory=list)
    """If prompts are echoed: the text of each, or None where it came as tokens."""
    grammar: str | None = None
    choices: list[list[list[int]]] = Field(default_factory=list)
    """In place of a grammar: the tokens of each allowed answer. One list holds for all prompts, or each has one."""
    weigh_choices: bool = False
    """Whether the choices' probabilities are wanted. With `max_tokens` 0, nothing else is."""
    weighed_by_mean: list[int] = Field(default_factory=list)
    """The indices of the prompts whose choices are weighed by the mean of all their tokens."""
    thinking: str | None = None
    """How the prompt leaves the thinking: a value of the engine's `Thinking`. None leaves thinking in the text."""
    calling: Calling | None = None
    banned: list[int] = Field(default_factory=list)
    """Tokens that are never sampled."""
    pooling: Pooling | None = None
    """With this, each prompt gets an embedding in place of an answer."""
    dimensions: int | None = None
    truncated_characters: int = 0
    for_response: dict[str, Any] = Field(default_factory=dict)
    """What only the job's own endpoint reads, to write the response."""

    @property
    def scores_prompt(self) -> bool:
        return bool(self.echo) and (self.top_logprobs is not None or self.max_tokens == 0)

    @property
    def answer_count(self) -> int:
        return self.n * max(1, len(self.prompt_lengths))

    @property
    def reuses_answers(self) -> bool:
        """Whether it asks for the stored answer of an identical request, and nothing in it is left to chance."""
        return self.reuse_answers and self.cache_prompt and (self.temperature == 0 or self.seed is not None)

    def choices_of(self, prompt_index: int) -> list[list[int]]:
        if not self.choices:
            return []
        return self.choices[prompt_index if len(self.choices) > 1 else 0]

    def input_length(self, prompt_index: int, prompt_length: int) -> int:
        """Return the most tokens that the model may be given for this prompt, apart from those that it generates."""
        if self.weigh_choices and self.max_tokens == 0:
            return prompt_length + max(map(len, self.choices_of(prompt_index)))
        return prompt_length

    def salt(self, tenant: str) -> str | None:
        """Return the salt that prompts must have in common to share prefixes, or None if they share nothing."""
        if not self.cache_prompt or self.pooling == "mean":  # A mean needs every row of its prompt.
            return None
        return f"{tenant}:{self.cache_salt}"  # No tenant's name has a colon.


class ModelRequest(_CacheOptions):
    """The base of each endpoint's request."""

    model: str | None = None

    def options(self) -> Options:
        """Return the options as far as they are known without a model."""
        return self._options()

    def _options(self, **overrides: Any) -> Options:
        fields = {name: getattr(self, name) for name in _CacheOptions.model_fields}
        return Options.model_validate(fields | overrides)


class GenerationRequest(_GenerationOptions, ModelRequest):
    """The base of the requests for text."""

    max_completion_tokens: TokenCount | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_choice: Choices | None = None
    guided_regex: Regex | None = None
    guided_json: SchemaOrItsText | None = None
    json_schema: SchemaOrItsText | None = None

    @model_validator(mode="after")
    def _one_format(self) -> Self:
        given = [name for name in ("structured_outputs", *FORMAT_OPTIONS) if getattr(self, name) is not None]
        if self.response_format and self.response_format.type != "text":
            given.insert(0, "response_format")
        if len(given) > 1:
            raise ValueError(f"give '{given[0]}' or '{given[1]}', not both")
        return self

    def answer_format(self) -> AnswerFormat | None:
        """Return the format that answers must have, in whichever spelling it came."""
        if self.structured_outputs:
            return AnswerFormat(self.structured_outputs, param="structured_outputs")
        for name, field in FORMAT_OPTIONS.items():
            value = getattr(self, name)
            if value is not None:
                return AnswerFormat(StructuredOutputs.model_validate({field: value}), param=name)
        return self.response_format.answer_format() if self.response_format else None

    def _options(self, **overrides: Any) -> Options:
        fields = {name: getattr(self, name) for name in _GenerationOptions.model_fields}
        fields["max_tokens"] = self.max_completion_tokens or self.max_tokens
        fields |= overrides
        if fields["top_logprobs"] is not None and fields["max_tokens"] != 0 and (choices := self._weighable_choices()):
            fields["weigh_choices"] = True
            fields["for_response"] = fields.get("for_response", {}) | {"choices": choices}
        return Options.model_validate(fields)

    def _weighable_choices(self) -> list[str]:
        answer_format = self.answer_format()
        choices = answer_format.choices if answer_format else []
        return choices if len(choices) <= MAX_WEIGHED_CHOICES else []
