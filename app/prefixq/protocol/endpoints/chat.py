"""/v1/chat/completions: messages in, and an assistant's message out."""

import secrets
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from prefixq.protocol.endpoints.answers import (
    Answer,
    AnswerDecoder,
    Choice,
    CompletionBody,
    FinishedJob,
    completion_body,
    token_text,
)
from prefixq.protocol.endpoints.endpoint import Endpoint
from prefixq.protocol.endpoints.prompts import AnswerForm, FormCompiler, PromptEncoder, Tokens
from prefixq.protocol.errors import quoted
from prefixq.protocol.formats import NamedTool, Tool, ToolUse
from prefixq.protocol.json_text import MAX_OBJECTS, measure
from prefixq.protocol.objects import Json
from prefixq.protocol.requests import GenerationRequest, Options
from prefixq.protocol.shape import Shape, example

MAX_TOOLS = 128
MAX_MESSAGES = 50_000
MAX_PARTS = 50_000
"""Of one message."""
MAX_TOOL_CALLS = 50_000
"""Of all messages together."""


class ToolCall(Shape):
    model_config = ConfigDict(extra="allow")

    function: dict[str, Any]


class Message(Shape):
    model_config = ConfigDict(extra="allow")  # Templates read `name`, `tool_call_id`, `reasoning_content` and more.

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[dict[str, Any]] | None = None
    tool_calls: list[ToolCall] | None = Field(None, fail_fast=True)

    @field_validator("content", mode="before")
    @classmethod
    def _only_text(cls, content: Any) -> Any:
        if isinstance(content, str):
            return content
        if not isinstance(content, list) or not all(isinstance(part, dict) for part in content):
            raise ValueError("content must be a string or a list of text parts")
        if len(content) > MAX_PARTS:
            raise ValueError(f"give at most {MAX_PARTS:,} parts")
        for part in content:
            if part.get("type") != "text":
                raise ValueError(f"content of type {quoted(part.get('type'))} is not supported, only text")
            if not isinstance(part.get("text"), str):
                raise ValueError("a text part needs a string under 'text'")
        return content

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        if self.content is None and self.role != "assistant":
            raise ValueError(f"a {self.role} message needs 'content'")
        return self


class ChatRequest(GenerationRequest):
    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    logprobs: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    tools: list[Tool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: Literal["none", "auto", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    parse_special: bool = False

    @field_validator("messages", mode="before")
    @classmethod
    def _bounded_lists(cls, messages: Any) -> Any:
        if not isinstance(messages, list):
            return messages
        if len(messages) > MAX_MESSAGES:
            raise ValueError(f"give at most {MAX_MESSAGES:,} messages")
        call_lists = [message.get("tool_calls") for message in messages if isinstance(message, dict)]
        if sum(len(calls) for calls in call_lists if isinstance(calls, list)) > MAX_TOOL_CALLS:
            raise ValueError(f"give at most {MAX_TOOL_CALLS:,} tool calls")
        return messages

    @field_validator("messages")
    @classmethod
    def _bounded_arguments(cls, messages: list[Message]) -> list[Message]:
        """A call's arguments are JSON in a string, which is parsed for the chat template."""
        arguments = [call.function.get("arguments") for message in messages for call in message.tool_calls or ()]
        if sum(measure(text).values for text in arguments if isinstance(text, str)) > MAX_OBJECTS:
            raise ValueError(f"the tool calls' arguments hold more than {MAX_OBJECTS:,} values; shorten them")
        return messages

    @field_validator("tool_choice", mode="before")
    @classmethod
    def _known_choice(cls, choice: Any) -> Any:
        """Refuse a wrong value with one message, where pydantic would give one for each member of the union."""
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
        alternatives = self.top_logprobs or 0
        return self._options(top_logprobs=alternatives if self.logprobs else None)

    def tool_use(self) -> ToolUse | None:
        if not self.tools:
            return None
        functions = [tool.function for tool in self.tools]
        if isinstance(self.tool_choice, NamedTool):
            named = [function for function in functions if function.name == self.tool_choice.function.name]
            return ToolUse(functions=named, choice="required", parallel=False)
        return ToolUse(functions=functions, choice=self.tool_choice, parallel=self.parallel_tool_calls)


class CalledFunction(BaseModel):
    name: str = example("get_weather")
    arguments: str = example('{"city": "Oslo"}')


class Called(BaseModel):
    id: str = example("call_abc123")
    type: Literal["function"]
    function: CalledFunction


class Reply(BaseModel):
    role: Literal["assistant"]
    content: str | None = example("Blue.")
    refusal: None
    reasoning_content: str | None = None
    tool_calls: list[Called] = []


class Alternative(BaseModel):
    token: str
    logprob: float
    bytes: list[int]


class ChatLogprob(Alternative):
    top_logprobs: list[Alternative]


class ChatLogprobs(BaseModel):
    content: list[ChatLogprob]
    refusal: None


class ChatChoice(Choice):
    message: Reply
    logprobs: ChatLogprobs | None


class ChatCompletion(CompletionBody):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]


class Chat(Endpoint[ChatRequest]):
    url = "/v1/chat/completions"
    name = "chat_completion"
    example = {"messages": [{"role": "user", "content": "Name a colour."}], "max_tokens": 8}
    request_shape = ChatRequest
    response_shape = ChatCompletion
    neutral_values = {"echo": [False]}

    def prompts(self, request: ChatRequest, encoder: PromptEncoder, submitted_at: float) -> list[Tokens]:
        messages = [message.model_dump(exclude_unset=True) for message in request.messages]
        tools = [tool.model_dump(exclude_unset=True) for tool in request.tools]
        variables = request.chat_template_kwargs
        return [encoder.encode_chat(messages, tools, variables, submitted_at, parse_special=request.parse_special)]

    def answer_form(self, request: ChatRequest, prompts: list[Tokens], compiler: FormCompiler) -> AnswerForm:
        thinking_disabled = request.chat_template_kwargs.get("enable_thinking") is False
        return compiler.message_form(
            prompts[0], request.answer_format(), request.tool_use(), thinking_disabled=thinking_disabled
        )

    def default_max_tokens(self, model_default: int) -> int:
        return model_default

    def response(self, job: FinishedJob, decoder: AnswerDecoder) -> Json:
        choices = [_choice(answer, job.options, decoder) for answer in job.answers]
        return completion_body(job, choices, id_prefix="chatcmpl", object_name="chat.completion")


def _choice(answer: Answer, options: Options, decoder: AnswerDecoder) -> Json:
    content = decoder.message_text(answer)
    message: Json = {"role": "assistant", "content": content, "refusal": None}
    if answer.reasoning is not None:
        message["reasoning_content"] = answer.reasoning
    logprobs = None if options.top_logprobs is None else _logprobs(answer, decoder)
    choice: Json = {"logprobs": logprobs, "message": message}
    if options.calling is None:
        return choice

    whole = answer.finish_reason == "stop"
    around_calls, calls = decoder.tool_calls(content, options.calling, whole=whole)
    if calls:
        kept_calls = calls if options.calling.several else calls[:1]
        message["content"] = around_calls or None
        message["tool_calls"] = [_tool_call(name, arguments) for name, arguments in kept_calls]
        choice["finish_reason"] = "tool_calls" if whole else "length"
    return choice


def _tool_call(name: str, arguments: str) -> Json:
    return {
        "id": f"call_{secrets.token_hex(12)}",
        "type": "function",
        "function": {"name": name, "arguments": arguments},
    }


def _logprobs(answer: Answer, decoder: AnswerDecoder) -> Json:
    """Return the logprobs of the tokens that follow the thinking, as the content does."""

    def entry(token: int, logprob: float) -> Json:
        return {"token": token_text(decoder, token), "logprob": logprob, "bytes": list(decoder.spelling(token))}

    content = []
    for token, logprobs in zip(answer.tokens, answer.logprobs, strict=True):
        alternatives = [entry(other, logprob) for other, logprob in logprobs.top]
        content.append(entry(token, logprobs.chosen) | {"top_logprobs": alternatives})
    return {"content": content[answer.reasoning_tokens :], "refusal": None}
