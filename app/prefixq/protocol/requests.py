"""The bodies of /v1/chat/completions and /v1/completions."""

from itertools import accumulate, pairwise
from typing import Annotated, Any, Literal, Self, TypeVar, cast, get_args

from pydantic import ConfigDict, Field, ValidationError, field_validator, model_validator

from prefixq.protocol.errors import RequestError, invalid, quoted
from prefixq.protocol.formats import NamedTool, ResponseFormat, StructuredOutputs, Tool
from prefixq.protocol.shape import Shape as Shape

Endpoint = Literal["/v1/chat/completions", "/v1/completions"]
ENDPOINTS: tuple[str, ...] = get_args(Endpoint)
CHAT, COMPLETIONS = ENDPOINTS

HARMLESS = frozenset(
    {
        "user",
        "store",
        "metadata",
        "service_tier",
        "safety_identifier",
        "prompt_cache_key",
        "prompt_cache_retention",
        "stream_options",
    }
)
"""Options that cannot change an answer here."""
NEUTRAL: dict[str, list[Any]] = {"stream": [False], "best_of": [1], "suffix": [""], "modalities": [["text"]]}
"""Unsupported options, with the values at which each does nothing. Clients often send these."""
CHAT_NEUTRAL: dict[str, list[Any]] = {"echo": [False]}
COMPLETION_NEUTRAL: dict[str, list[Any]] = {
    "tools": [[]],
    "tool_choice": ["none", "auto"],
    "parallel_tool_calls": [True, False],
}

MAX_N = 128
MAX_CHOICES = 2048
MAX_TOOLS = 128
MAX_LOGPROBS = 10_000_000

TokenCount = Annotated[int, Field(ge=1, lt=2**31)]
TokenId = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]
Alternatives = Annotated[int, Field(ge=0, le=20)]


class _Generating(Shape):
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
    logit_bias: dict[TokenId, Annotated[float, Field(ge=-100, le=100)]] = Field({}, max_length=4096)
    stop: list[Annotated[str, Field(max_length=1024)]] = Field([], max_length=64)
    ignore_eos: bool = False
    return_token_ids: bool = False
    cache_prompt: bool = True
    cache_salt: str = Field("", max_length=256)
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
    enforced: bool = False


class Options(_Generating):
    """All of a request but its prompts' tokens: what a job keeps once it is tokenised."""

    prompt_lengths: list[int] = []
    """If there are several prompts, which are stored end to end."""
    echo: list[str | None] = []
    """If prompts are echoed: the text of each, or None where it came as tokens."""
    grammar: str | None = None
    thinking: str | None = None
    calling: Calling | None = None
    banned: list[int] = []

    @property
    def scores_prompt(self) -> bool:
        return bool(self.echo) and (self.top_logprobs is not None or self.max_tokens == 0)

    def prompt_spans(self) -> list[slice]:
        return [slice(*span) for span in pairwise([0, *accumulate(self.prompt_lengths)])] or [slice(None)]

    def salt(self, tenant: str) -> str | None:
        """Only prompts with the same salt share prefixes. None shares nothing. No tenant's name has a colon."""
        return f"{tenant}:{self.cache_salt}" if self.cache_prompt and not self.scores_prompt else None


class ToolCall(Shape):
    model_config = ConfigDict(extra="allow")

    function: dict[str, Any]


class Message(Shape):
    model_config = ConfigDict(extra="allow")  # Templates read `name`, `tool_call_id`, `reasoning_content` and more.

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[dict[str, Any]] | None = None
    tool_calls: list[ToolCall] | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _only_text(cls, content: Any) -> Any:
        if isinstance(content, str):
            return content
        if not isinstance(content, list) or not all(isinstance(part, dict) for part in content):
            raise ValueError("content must be a string or a list of text parts")
        for part in content:
            if part.get("type") != "text":
                raise ValueError(f"content of type {quoted(part.get('type'))} is not supported, only text")
            if not isinstance(part.get("text"), str):
                raise ValueError("a text part needs a string under 'text'")
        return content

    @model_validator(mode="after")
    def _has_content(self) -> "Message":
        if self.content is None and self.role != "assistant":
            raise ValueError(f"a {self.role} message needs 'content'")
        return self


class _Request(_Generating):
    model: str | None = None
    max_completion_tokens: TokenCount | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None

    @model_validator(mode="after")
    def _one_structure(self) -> Self:
        if self.structured_outputs and self.response_format and self.response_format.type != "text":
            raise ValueError("give 'response_format' or 'structured_outputs', not both")
        return self

    def structure(self) -> StructuredOutputs | None:
        return self.structured_outputs or (self.response_format.structure() if self.response_format else None)

    def _options(self, **resolved: Any) -> Options:
        given = {name: getattr(self, name) for name in _Generating.model_fields}
        return Options.model_validate(given | {"max_tokens": self.max_completion_tokens or self.max_tokens} | resolved)


class ChatRequest(_Request):
    messages: list[Message] = Field(min_length=1)
    logprobs: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    tools: list[Tool] = Field([], max_length=MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True

    @field_validator("tool_choice", mode="before")
    @classmethod
    def _one_message_for_the_union(cls, choice: Any) -> Any:
        if choice in ("none", "auto", "required"):
            return choice
        try:
            return NamedTool.model_validate(choice)
        except ValidationError:
            named = '{"type": "function", "function": {"name": NAME}}'
            raise ValueError(f"write 'none', 'auto', 'required' or {named}") from None

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        names = {tool.function.name for tool in self.tools}
        if self.top_logprobs and not self.logprobs:
            raise ValueError("'top_logprobs' needs 'logprobs': true")
        if self.max_tokens == 0:
            raise ValueError("'max_tokens' must be at least 1")
        if len(names) < len(self.tools):
            raise ValueError("two 'tools' have the same name")
        if self.tool_choice == "required" and not names:
            raise ValueError("'tool_choice': 'required' needs 'tools'")
        if isinstance(self.tool_choice, NamedTool) and self.tool_choice.function.name not in names:
            raise ValueError(f"'tool_choice' names {quoted(self.tool_choice.function.name)}, which is not in 'tools'")
        return self

    def options(self) -> Options:
        return self._options(top_logprobs=(self.top_logprobs or 0) if self.logprobs else None)


class CompletionRequest(_Request):
    prompt: str | list[int] | list[str | list[int]]
    logprobs: Alternatives | None = None
    echo: bool = False

    @field_validator("prompt", mode="before")
    @classmethod
    def _texts_or_tokens(cls, prompt: Any) -> Any:
        def is_one(value: Any) -> bool:
            return isinstance(value, str) or (isinstance(value, list) and all(type(token) is int for token in value))

        if not is_one(prompt) and not (isinstance(prompt, list) and all(map(is_one, prompt))):
            raise ValueError("give a string, a list of token ids, or a list of those")
        return prompt[0] if not is_one(prompt) and len(prompt) == 1 else prompt

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if self.max_tokens == 0 and not self.echo:
            raise ValueError("'max_tokens' must be at least 1, unless 'echo' is true")
        if len(self.prompts) * self.n > MAX_CHOICES:
            raise ValueError(f"the prompts times 'n' are more than {MAX_CHOICES:,}; split the request")
        return self

    @property
    def prompts(self) -> list[str | list[int]]:
        several = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        return cast("list[str | list[int]]", self.prompt if several else [self.prompt])

    def options(self) -> Options:
        echoed = [prompt if isinstance(prompt, str) else None for prompt in self.prompts] if self.echo else []
        return self._options(
            top_logprobs=self.logprobs if self.top_logprobs is None else self.top_logprobs, echo=echoed
        )


AnyShape = TypeVar("AnyShape", bound=Shape)


def validated(shape: type[AnyShape], data: Any) -> AnyShape:
    try:
        return shape.model_validate(data)
    except ValidationError as error:
        raise invalid(error) from None


def parse_request(url: str, body: Any) -> ChatRequest | CompletionRequest:
    if not isinstance(body, dict):
        raise RequestError("The request's body must be a JSON object.", code="invalid_value", param="body")
    neutral = NEUTRAL | (CHAT_NEUTRAL if url == CHAT else COMPLETION_NEUTRAL)
    for name, values in neutral.items():
        if body.get(name) not in (None, *values) and not (name == "best_of" and body[name] == body.get("n")):
            fix = " This is a batch service: it returns whole answers." if name == "stream" else ""
            message = f"'{name}': {quoted(body[name])} is not supported here. Remove it.{fix}"
            raise RequestError(message, code="unsupported_parameter", param=name)
    body = {name: value for name, value in body.items() if name not in HARMLESS and name not in neutral}
    return validated(ChatRequest, body) if url == CHAT else validated(CompletionRequest, body)
