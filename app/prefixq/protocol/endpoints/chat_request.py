"""The body of a request to /v1/chat/completions."""

from typing import Any, Literal, Self

from pydantic import Field, ValidationError, field_validator, model_validator

from prefixq.protocol.endpoints.chat_messages import Message
from prefixq.protocol.endpoints.truncation import TruncatableRequest
from prefixq.protocol.errors import quoted
from prefixq.protocol.formats import MAX_TOOLS, AllowedTools, Function, FunctionName, NamedTool, Tool, ToolUse
from prefixq.protocol.json_text import MAX_OBJECTS, measure
from prefixq.protocol.requests import Options

MAX_MESSAGES = 50_000
MAX_TOOL_CALLS = 50_000
"""Of all messages together."""
TOOL_OPTIONS = ("tools", "tool_choice", "functions", "function_call")
ENDING_OPTIONS = ("continue_final_message", "add_generation_prompt")
"""They say how the prompt ends, and may also stand in `chat_template_kwargs`."""

ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class ChatRequest(TruncatableRequest):
    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    logprobs: bool = False
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    parse_special: bool = False
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    """By default, there is one unless the final message is continued."""
    reasoning_effort: ReasoningEffort | None = None
    verbosity: Literal["low", "medium", "high"] | None = None
    tools: list[Tool] = Field(default_factory=list, max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: Literal["none", "auto", "required"] | NamedTool | AllowedTools = "auto"
    parallel_tool_calls: bool = True
    functions: list[Function] = Field(default_factory=list, max_length=MAX_TOOLS, fail_fast=True)
    """OpenAI's earlier spelling of `tools`. The answer's call is then a `function_call`."""
    function_call: Literal["none", "auto"] | FunctionName | None = None

    @model_validator(mode="before")
    @classmethod
    def _lift_ending_options(cls, data: Any) -> Any:
        if not isinstance(data, dict) or not isinstance(data.get("chat_template_kwargs"), dict):
            return data
        for name in ENDING_OPTIONS:
            value = data["chat_template_kwargs"].get(name)
            if value is None:
                continue
            if data.get(name) not in (None, value):
                raise ValueError(f"'{name}' has another value in 'chat_template_kwargs'; give it once")
            data = data | {name: value}
        return data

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
        is_subset = isinstance(choice, dict) and choice.get("type") == "allowed_tools"
        try:
            return AllowedTools.model_validate(choice) if is_subset else NamedTool.model_validate(choice)
        except ValidationError:
            named = '{"type": "function", "function": {"name": NAME}}'
            if is_subset:
                wanted = f"a 'mode' of 'auto' or 'required', and up to {MAX_TOOLS} 'tools' like {named}"
                raise ValueError(f"'allowed_tools' needs {wanted}") from None
            raise ValueError(f"write 'none', 'auto', 'required' or {named}") from None

    @field_validator("function_call", mode="before")
    @classmethod
    def _known_function_call(cls, choice: Any) -> Any:
        try:
            return choice if choice in ("none", "auto") else FunctionName.model_validate(choice)
        except ValidationError:
            raise ValueError("write 'none', 'auto' or {\"name\": NAME}") from None

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("'top_logprobs' needs 'logprobs': true")
        if self.max_tokens == 0:
            raise ValueError("'max_tokens' must be at least 1")
        if self.continue_final_message and self.add_generation_prompt:
            raise ValueError("only one of 'continue_final_message' and 'add_generation_prompt' can be true")
        if self.continue_final_message and self.messages[-1].tool_calls:
            raise ValueError("'continue_final_message' needs a last message without 'tool_calls'")
        return self

    @model_validator(mode="after")
    def _tools_fit_together(self) -> Self:
        if self.model_fields_set.isdisjoint(TOOL_OPTIONS):
            return self
        if (self.functions or self.function_call) and (self.tools or self.tool_choice != "auto"):
            raise ValueError("give 'tools' and 'tool_choice', or 'functions' and 'function_call', not both")
        listing, choosing = ("functions", "function_call") if self.function_call else ("tools", "tool_choice")
        tools = self.all_tools()
        names = {tool.function.name for tool in tools}
        mode, chosen = self._choice()
        if len(names) < len(tools):
            raise ValueError(f"two '{'functions' if self.functions else 'tools'}' have the same name")
        if mode == "required" and not (names if chosen is None else chosen):
            raise ValueError("'tool_choice': 'required' needs 'tools'")
        for name in chosen or ():
            if name not in names:
                raise ValueError(f"'{choosing}' names {quoted(name)}, which is not in '{listing}'")
        return self

    @property
    def continued_text(self) -> str:
        """The start of the message that the answer goes on with. It is empty if the answer begins a message."""
        return self.messages[-1].text if self.continue_final_message else ""

    @property
    def forbids_thinking(self) -> bool:
        """Whether the answer must not think, even if the template has no switch for that."""
        return self.reasoning_effort == "none" and not self.chat_template_kwargs.get("enable_thinking")

    def texts(self) -> dict[int, str]:
        return {index: each.content for index, each in enumerate(self.messages) if isinstance(each.content, str)}

    def with_texts(self, texts: dict[int, str]) -> Self:
        messages = list(self.messages)
        for index, text in texts.items():
            messages[index] = messages[index].model_copy(update={"content": text})
        return self.model_copy(update={"messages": messages})

    def template_variables(self) -> dict[str, Any]:
        """Return `chat_template_kwargs`, with the options that a template may read."""
        variables: dict[str, Any] = {}
        if self.reasoning_effort:
            variables["reasoning_effort"] = self.reasoning_effort
            variables["enable_thinking"] = self.reasoning_effort != "none"
        if self.verbosity:
            variables["verbosity"] = self.verbosity
        variables |= self.chat_template_kwargs
        variables["add_generation_prompt"] = self.add_generation_prompt is not False
        return variables

    def options(self) -> Options:
        alternatives = self.top_logprobs or 0
        for_response = {}
        if self.continued_text:
            for_response["continues_message"] = True
        if self.functions:
            for_response["function_call"] = True
        return self._options(top_logprobs=alternatives if self.logprobs else None, for_response=for_response)

    def all_tools(self) -> list[Tool]:
        """Return the tools that the prompt shows."""
        return self.tools or [Tool(type="function", function=function) for function in self.functions]

    def tool_use(self) -> ToolUse | None:
        functions = [tool.function for tool in self.all_tools()]
        if not functions:
            return None
        mode, chosen = self._choice()
        allowed = [function for function in functions if chosen is None or function.name in chosen]
        is_one_call = bool(self.functions) or isinstance(self.tool_choice, NamedTool)
        return ToolUse(
            functions=allowed,
            choice=mode if allowed else "none",
            parallel=self.parallel_tool_calls and not is_one_call,
            restricted=len(allowed) < len(functions),
        )

    def _choice(self) -> tuple[Literal["none", "auto", "required"], list[str] | None]:
        """Return whether the answer must call a tool, and the names of those that it may call, or None for all."""
        choice = self.function_call or self.tool_choice
        if isinstance(choice, str):
            return choice, None
        if isinstance(choice, FunctionName):
            return "required", [choice.name]
        if isinstance(choice, NamedTool):
            return "required", [choice.function.name]
        return choice.allowed_tools.mode, [tool.function.name for tool in choice.allowed_tools.tools]
