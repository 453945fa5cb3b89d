"""The `input` of /v1/responses and /v1/decisions, and the chat messages that it stands for."""

import json
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, field_validator

from prefixq.protocol.errors import quoted
from prefixq.protocol.json_text import MAX_OBJECTS, measure
from prefixq.protocol.objects import Json
from prefixq.protocol.shape import Shape
from prefixq.protocol.variants import by_type, string_or_list

MAX_ITEMS = 50_000
MAX_PARTS = 50_000
"""Of one item."""

Ignored = Annotated[Any, Field(description="Ignored.")]
"""A field that comes along when earlier output is sent back, or that steers only OpenAI's own service."""


class TextPart(Shape):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text"]
    text: str
    prompt_cache_breakpoint: Ignored = None
    annotations: Ignored = None
    logprobs: Ignored = None
    parsed: Ignored = None


class RefusalPart(Shape):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


class JsonPart(Shape):
    type: Literal["input_json"]
    data: Any

    @field_validator("data")
    @classmethod
    def _is_container(cls, data: Any) -> Any:
        if not isinstance(data, dict | list):
            raise ValueError("give an object or a list")
        return data

    @property
    def text(self) -> str:
        return json.dumps(self.data, ensure_ascii=False)


_PARTS: dict[str, type[Shape]] = {
    "input_text": TextPart,
    "output_text": TextPart,
    "reasoning_text": TextPart,
    "summary_text": TextPart,
    "refusal": RefusalPart,
    "input_json": JsonPart,
}
Part = Annotated[TextPart | RefusalPart | JsonPart, by_type(_PARTS, "send text, as 'input_text'")]

Text = Annotated[str | list[Part], string_or_list(Part, max_length=MAX_PARTS)]
"""A string, or a list of parts that hold text. `as_text` reads it."""


class _Item(Shape):
    id: Ignored = None
    status: Ignored = None


class MessageItem(_Item):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Text
    phase: Ignored = None


class ReasoningItem(_Item):
    type: Literal["reasoning"]
    content: Text = ""
    summary: Text = ""
    encrypted_content: Ignored = None


class _Call(_Item):
    call_id: str
    name: str
    namespace: Ignored = None
    caller: Ignored = None
    async_: Ignored = Field(None, alias="async")


class FunctionCall(_Call):
    type: Literal["function_call"]
    arguments: str
    parsed_arguments: Ignored = None


class CustomToolCall(_Call):
    type: Literal["custom_tool_call"]
    input: str

    @property
    def arguments(self) -> str:
        """Chat templates know only functions, so the free text becomes a function's one argument."""
        return json.dumps({"input": self.input}, ensure_ascii=False)


class CallOutput(_Item):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: Text
    name: Ignored = None
    namespace: Ignored = None
    caller: Ignored = None


_ITEMS: dict[str, type[Shape]] = {
    "message": MessageItem,
    "reasoning": ReasoningItem,
    "function_call": FunctionCall,
    "custom_tool_call": CustomToolCall,
    "function_call_output": CallOutput,
    "custom_tool_call_output": CallOutput,
}
_ITEM_ADVICE = "there are no stored items or hosted tools here, so send messages, reasoning, calls and their outputs"
Item = Annotated[
    MessageItem | ReasoningItem | FunctionCall | CustomToolCall | CallOutput,
    by_type(_ITEMS, _ITEM_ADVICE, default="message"),
]


def _check_calls(items: str | list[Item]) -> str | list[Item]:
    """Each output needs its call. A call's arguments are JSON in a string, which is parsed for the chat template."""
    if isinstance(items, str):
        return items
    call_ids = set()
    values = 0
    for index, item in enumerate(items):
        if isinstance(item, FunctionCall | CustomToolCall):
            call_ids.add(item.call_id)
            values += measure(item.arguments).values
        if isinstance(item, CallOutput) and item.call_id not in call_ids:
            raise ValueError(f"item {index} is the output of the call {quoted(item.call_id)}; send that call before it")
    if values > MAX_OBJECTS:
        raise ValueError(f"the calls' arguments hold more than {MAX_OBJECTS:,} values; shorten them")
    return items


Input = Annotated[
    str | list[Item], string_or_list(Item, min_length=1, max_length=MAX_ITEMS), AfterValidator(_check_calls)
]
"""What a user says, or a conversation. `as_messages` reads it."""


def as_text(text: Text) -> str:
    """Return the text, with each part on a line of its own, as in a chat's message."""
    return text if isinstance(text, str) else "\n".join(part.text for part in text)


def as_messages(items: Input) -> list[Json]:
    """Return the conversation as /v1/chat/completions would be given it, with each content as one string."""
    if isinstance(items, str):
        return [{"role": "user", "content": items}]
    messages: list[Json | _AssistantTurn] = []
    for item in items:
        if isinstance(item, CallOutput):
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": as_text(item.output)})
        elif isinstance(item, MessageItem) and item.role != "assistant":
            messages.append({"role": item.role, "content": as_text(item.content)})
        elif isinstance(item, ReasoningItem) and not (item.content or item.summary):
            continue  # Another service's reasoning, which only that service can decrypt.
        elif messages and isinstance(messages[-1], _AssistantTurn) and messages[-1].has_room_for(item):
            messages[-1].add(item)
        else:
            turn = _AssistantTurn()
            turn.add(item)
            messages.append(turn)
    return [message.as_message() if isinstance(message, _AssistantTurn) else message for message in messages]


_AssistantItem = MessageItem | ReasoningItem | FunctionCall | CustomToolCall


@dataclass
class _AssistantTurn:
    """One message of a chat holds what is several items here: reasoning, text and calls."""

    reasoning: list[str] = field(default_factory=list)
    text: str | None = None
    calls: list[Json] = field(default_factory=list)

    def has_room_for(self, item: _AssistantItem) -> bool:
        if isinstance(item, ReasoningItem):
            return self.text is None or bool(self.calls)
        if isinstance(item, MessageItem):
            return self.text is None
        return True

    def add(self, item: _AssistantItem) -> None:
        if isinstance(item, ReasoningItem):
            self.reasoning.append(as_text(item.content or item.summary))
        elif isinstance(item, MessageItem):
            self.text = as_text(item.content)
        else:
            function = {"name": item.name, "arguments": item.arguments}
            self.calls.append({"id": item.call_id, "type": "function", "function": function})

    def as_message(self) -> Json:
        message: Json = {"role": "assistant", "content": self.text or ""}
        if self.reasoning:
            message["reasoning_content"] = "\n".join(self.reasoning)
        if self.calls:
            message["tool_calls"] = self.calls
        return message
