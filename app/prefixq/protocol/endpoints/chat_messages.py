"""A chat's messages, as a request gives them."""

from typing import Any, Literal, Self

from pydantic import ConfigDict, Field, field_validator, model_validator

from prefixq.protocol.errors import quoted
from prefixq.protocol.objects import Json
from prefixq.protocol.shape import Shape

MAX_PARTS = 50_000
"""Of one message."""


class ToolCall(Shape):
    model_config = ConfigDict(extra="allow")

    function: dict[str, Any]


class Message(Shape):
    model_config = ConfigDict(extra="allow")  # Templates read `name`, `tool_call_id`, `reasoning_content` and more.

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[dict[str, Any]] | None = None
    tool_calls: list[ToolCall] | None = Field(None, fail_fast=True)

    @model_validator(mode="before")
    @classmethod
    def _other_spellings(cls, data: Any) -> Any:
        """Templates know neither refusals nor the function calls that came before tools."""
        if not isinstance(data, dict):
            return data
        if data.get("role") == "function":
            data = data | {"role": "tool", "content": data.get("content") or ""}
        if data.get("function_call") and not data.get("tool_calls"):
            call = {"type": "function", "function": data["function_call"]}
            data = data | {"tool_calls": [call]}
            del data["function_call"]
        if data.get("refusal") and not data.get("content"):
            data = data | {"content": data["refusal"]}
        return data

    @field_validator("content", mode="before")
    @classmethod
    def _only_text(cls, content: Any) -> Any:
        if isinstance(content, str):
            return content
        if not isinstance(content, list) or not all(isinstance(part, dict) for part in content):
            raise ValueError("content must be a string or a list of text parts")
        if len(content) > MAX_PARTS:
            raise ValueError(f"give at most {MAX_PARTS:,} parts")
        return [_text_part(part) for part in content]

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        if self.content is None and self.role != "assistant":
            raise ValueError(f"a {self.role} message needs 'content'")
        return self

    @property
    def text(self) -> str:
        if isinstance(self.content, list):
            return "\n".join(part["text"] for part in self.content)
        return self.content or ""


def _text_part(part: Json) -> Json:
    if part.get("type") == "refusal":
        part = {"type": "text", "text": part.get("refusal")}
    if part.get("type") != "text":
        raise ValueError(f"content of type {quoted(part.get('type'))} is not supported, only text")
    if not isinstance(part.get("text"), str):
        raise ValueError("a text part needs a string under 'text'")
    return part
