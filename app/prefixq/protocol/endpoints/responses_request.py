"""The body of a request to /v1/responses, and the chat request that it stands for."""

from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationError, field_validator, model_validator

from prefixq.protocol.endpoints.chat_request import ChatRequest, ReasoningEffort
from prefixq.protocol.endpoints.input_items import Ignored, Input, as_messages
from prefixq.protocol.errors import quoted
from prefixq.protocol.formats import MAX_TOOLS, AnswerFormat, Function, NamedSchema, ToolName
from prefixq.protocol.metadata import Metadata
from prefixq.protocol.objects import Json
from prefixq.protocol.requests import GenerationRequest, Options, TokenCount
from prefixq.protocol.shape import Shape
from prefixq.protocol.variants import by_type

Includable = Literal[
    "message.output_text.logprobs",
    # The others ask for parts of items that no response here has.
    "reasoning.encrypted_content",
    "message.input_image.image_url",
    "file_search_call.results",
    "web_search_call.results",
    "web_search_call.action.sources",
    "computer_call_output.output.image_url",
    "code_interpreter_call.outputs",
]
SummaryLength = Literal["auto", "concise", "detailed"]


class PlainFormat(Shape):
    type: Literal["text", "json_object"]

    def for_chat(self) -> Json:
        return {"type": self.type}


class SchemaFormat(NamedSchema):
    type: Literal["json_schema"]

    def for_chat(self) -> Json:
        return {"type": self.type, "json_schema": {"schema": self.schema_}}


TextFormat = Annotated[
    PlainFormat | SchemaFormat,
    by_type(
        {"text": PlainFormat, "json_object": PlainFormat, "json_schema": SchemaFormat},
        "write 'text', 'json_object' or 'json_schema'",
    ),
]


class TextOptions(Shape):
    format: TextFormat | None = None
    verbosity: Literal["low", "medium", "high"] | None = None


class ReasoningOptions(Shape):
    effort: ReasoningEffort | None = None
    summary: SummaryLength | None = None
    """No summary is written. Each value puts the whole reasoning into the item's `summary` too."""
    generate_summary: SummaryLength | None = None
    context: Literal["auto"] = "auto"
    mode: Literal["standard"] = "standard"


class FunctionTool(Function):
    type: Literal["function"]
    allowed_callers: Ignored = None
    output_schema: Ignored = None
    defer_loading: Literal[False] = False
    async_: Literal[False] = Field(False, alias="async")

    def for_chat(self) -> Json:
        given = self.model_fields_set & Function.model_fields.keys()
        return {"type": "function", "function": {name: getattr(self, name) for name in given}}


class NamedFunction(Shape):
    type: Literal["function"]
    name: ToolName

    def for_chat(self) -> Json:
        return {"type": "function", "function": {"name": self.name}}


class AllowedFunctions(Shape):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: list[NamedFunction] = Field(max_length=MAX_TOOLS, fail_fast=True)

    def for_chat(self) -> Json:
        subset = {"mode": self.mode, "tools": [tool.for_chat() for tool in self.tools]}
        return {"type": "allowed_tools", "allowed_tools": subset}


AnyTool = Annotated[FunctionTool, by_type({"function": FunctionTool}, "there are only tools of the type 'function'")]


class ResponseRequest(GenerationRequest):
    input: Input
    instructions: str = ""
    max_output_tokens: TokenCount | None = None
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    tools: list[AnyTool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: Literal["none", "auto", "required"] | NamedFunction | AllowedFunctions = "auto"
    include: list[Includable] = Field([], max_length=64, fail_fast=True)
    metadata: Metadata = {}
    truncation: Literal["disabled", "auto"] = "disabled"
    """Nothing is dropped either way. An input that is too long is refused."""
    max_tool_calls: Ignored = None
    """It limits only the calls of hosted tools."""

    # These, and those of the base class, go to the chat request as they are.
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    parse_special: bool = False
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None

    @field_validator("n")
    @classmethod
    def _one_answer(cls, n: int) -> int:
        if n != 1:
            raise ValueError("a response holds one answer; use /v1/chat/completions for several")
        return n

    @field_validator("tool_choice", mode="before")
    @classmethod
    def _known_choice(cls, choice: Any) -> Any:
        """Refuse a wrong value with one message, where pydantic would give one for each member of the union."""
        if choice in ("none", "auto", "required"):
            return choice
        kind = choice.get("type") if isinstance(choice, dict) else choice
        if kind == "allowed_tools":
            return AllowedFunctions.model_validate(choice)
        try:
            return NamedFunction.model_validate(choice)
        except ValidationError:
            refusal = "" if kind == "function" else f"{quoted(kind)} is not supported; "
            named = '{"type": "function", "name": NAME}'
            raise ValueError(f"{refusal}write 'none', 'auto', 'required' or {named}") from None

    @model_validator(mode="after")
    def _is_a_valid_chat(self) -> Self:
        if self._has_text_format and (other := super().answer_format()):
            raise ValueError(f"give 'text.format' or '{other.param}', not both")
        _ = self.as_chat  # Building it checks that the options fit together.
        return self

    @cached_property
    def as_chat(self) -> ChatRequest:
        """The request to /v1/chat/completions that has the same prompt and answer."""
        messages = as_messages(self.input)
        if not messages:
            raise ValueError("'input' has no message")
        if self.instructions:
            messages.insert(0, {"role": "system", "content": self.instructions})

        shared = self.model_fields_set & ChatRequest.model_fields.keys()
        body: Json = {name: getattr(self, name) for name in shared}
        body |= {
            "messages": messages,
            "max_completion_tokens": self.max_output_tokens or self.max_completion_tokens,
            "logprobs": "message.output_text.logprobs" in self.include or bool(self.top_logprobs),
            "reasoning_effort": self.reasoning.effort,
            "verbosity": self.text.verbosity,
            "tools": [tool.for_chat() for tool in self.tools],
            "tool_choice": self.tool_choice if isinstance(self.tool_choice, str) else self.tool_choice.for_chat(),
        }
        if self.text.format and self._has_text_format:
            return _ChatWithTextFormat.model_validate(body | {"response_format": self.text.format.for_chat()})
        return ChatRequest.model_validate(body)

    def options(self) -> Options:
        options = self.as_chat.options()
        own: Json = {"repeated": self._repeated()}
        if self.reasoning.summary or self.reasoning.generate_summary:
            own["summary"] = True
        return options.model_copy(update={"for_response": options.for_response | own})

    @property
    def _has_text_format(self) -> bool:
        return self.text.format is not None and self.text.format.type != "text"

    def _repeated(self) -> Json:
        """Return what the response repeats of this request.

        Instructions and schemas are left out. A batch's lines share them, and each job would store a copy.
        """
        repeated = self.model_dump(include={"parallel_tool_calls", "tool_choice", "metadata"}, exclude_defaults=True)
        if self.tools:
            repeated["tools"] = [{"type": "function", "name": tool.name, "strict": tool.strict} for tool in self.tools]
        if self.reasoning.effort:
            repeated["reasoning"] = {"effort": self.reasoning.effort}
        return repeated


class _ChatWithTextFormat(ChatRequest):
    """An error in its format names the option that the user wrote."""

    def answer_format(self) -> AnswerFormat | None:
        answer_format = super().answer_format()
        return answer_format and replace(answer_format, param="text.format")
