"""The bodies of /v1/chat/completions and /v1/completions."""

from typing import Annotated, Any, Literal, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from prefixq.protocol.errors import RequestError, invalid, quoted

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
        "parallel_tool_calls",
    }
)
"""Options that cannot change an answer here."""
NEUTRAL: dict[str, Any] = {
    "stream": False,
    "n": 1,
    "best_of": 1,
    "echo": False,
    "suffix": "",
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "repetition_penalty": 1,
    "logit_bias": {},
    "tools": [],
    "tool_choice": "none",
    "modalities": ["text"],
    "response_format": {"type": "text"},
}
"""Unsupported options, with the one value at which each does nothing. Clients often send these."""

TokenCount = Annotated[int, Field(ge=1, lt=2**31)]
Alternatives = Annotated[int, Field(ge=0, le=20)]


class Shape(BaseModel):
    """Nothing is coerced or ignored, and null means the default."""

    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False, frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        return {key: value for key, value in data.items() if value is not None} if isinstance(data, dict) else data


class Options(Shape):
    """All of a request but its prompt: what a job keeps once it is tokenised."""

    max_tokens: TokenCount | None = None
    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=-1)
    min_p: float = Field(0.0, ge=0, le=1)
    seed: int | None = None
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

    def salt(self, tenant: str) -> str | None:
        """Only prompts with the same salt share prefixes. None shares nothing. No tenant's name has a colon."""
        return f"{tenant}:{self.cache_salt}" if self.cache_prompt else None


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


class ChatRequest(Options):
    model: str | None = None
    messages: list[Message] = Field(min_length=1)
    max_completion_tokens: TokenCount | None = None
    logprobs: bool = False
    chat_template_kwargs: dict[str, Any] = {}

    @model_validator(mode="after")
    def _logprobs_are_on(self) -> "ChatRequest":
        if self.top_logprobs and not self.logprobs:
            raise ValueError("'top_logprobs' needs 'logprobs': true")
        return self

    def options(self) -> Options:
        alternatives = (self.top_logprobs or 0) if self.logprobs else None
        return _options(self, max_tokens=self.max_completion_tokens or self.max_tokens, top_logprobs=alternatives)


class CompletionRequest(Options):
    model: str | None = None
    prompt: str | list[int]
    max_completion_tokens: TokenCount | None = None
    logprobs: Alternatives | None = None

    @field_validator("prompt", mode="before")
    @classmethod
    def _one_prompt(cls, prompt: Any) -> Any:
        if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str | list):
            prompt = prompt[0]
        if isinstance(prompt, str) or (isinstance(prompt, list) and all(type(token) is int for token in prompt)):
            return prompt
        raise ValueError("give one string or one list of token ids, and a request for each prompt")

    def options(self) -> Options:
        alternatives = self.logprobs if self.top_logprobs is None else self.top_logprobs
        return _options(self, max_tokens=self.max_completion_tokens or self.max_tokens, top_logprobs=alternatives)


AnyShape = TypeVar("AnyShape", bound=Shape)


def validated(shape: type[AnyShape], data: Any) -> AnyShape:
    try:
        return shape.model_validate(data)
    except ValidationError as error:
        raise invalid(error) from None


def parse_request(url: str, body: Any) -> ChatRequest | CompletionRequest:
    if not isinstance(body, dict):
        raise RequestError("The request's body must be a JSON object.", code="invalid_value", param="body")
    for name, neutral in NEUTRAL.items():
        if body.get(name) not in (None, neutral):
            fix = " This is a batch service: it returns whole answers." if name == "stream" else ""
            message = f"'{name}': {quoted(body[name])} is not supported. Remove it.{fix}"
            raise RequestError(message, code="unsupported_parameter", param=name)
    body = {name: value for name, value in body.items() if name not in HARMLESS and name not in NEUTRAL}
    return validated(ChatRequest, body) if url == CHAT else validated(CompletionRequest, body)


def _options(request: Options, **resolved: Any) -> Options:
    return Options(**{name: getattr(request, name) for name in Options.model_fields} | resolved)
