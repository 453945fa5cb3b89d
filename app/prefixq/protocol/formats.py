"""How a request asks for the form of its answer: a schema, a list of choices, or calls of tools."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from prefixq.protocol.json_text import parse_json
from prefixq.protocol.shape import Shape

Schema = dict[str, Any]
ToolName = Annotated[str, Field(pattern=r"^[\w.:-]{1,128}$")]
MAX_TOOLS = 128
ANY_OBJECT: Schema = {"type": "object"}

Choices = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=4096)]], Field(min_length=1, max_length=10_000, fail_fast=True)
]
Regex = Annotated[str, Field(min_length=1, max_length=4096)]
SchemaOrItsText = Annotated[Schema, BeforeValidator(lambda value: parse_json(value) if type(value) is str else value)]


class NamedSchema(Shape):
    name: str = ""
    description: str = ""
    schema_: Schema = Field(ANY_OBJECT, alias="schema")
    strict: bool = True
    """The schema is enforced either way."""


class ResponseFormat(Shape):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    schema_: Schema | None = Field(None, alias="schema")
    """llama.cpp's place for the schema."""

    @model_validator(mode="after")
    def _has_its_schema(self) -> "ResponseFormat":
        if self.schema_ is not None:
            if self.type == "text" or self.json_schema:
                raise ValueError("'schema' goes with the type 'json_object', and without 'json_schema'")
        elif (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("the type 'json_schema' and the field 'json_schema' go together")
        return self

    def answer_format(self) -> "AnswerFormat | None":
        if self.type == "text":
            return None
        schema = self.json_schema.schema_ if self.json_schema else self.schema_ or ANY_OBJECT
        return AnswerFormat(StructuredOutputs.model_validate({"json": schema}), param="response_format")


class StructuredOutputs(Shape):
    """vLLM's spelling."""

    choice: Choices | None = None
    regex: Regex | None = None
    json_: SchemaOrItsText | None = Field(None, alias="json")

    @model_validator(mode="before")
    @classmethod
    def _other_spellings(cls, data: Any) -> Any:
        if isinstance(data, dict) and data.get("json_object") is True and data.get("json") is None:
            return {key: value for key, value in data.items() if key != "json_object"} | {"json": ANY_OBJECT}
        return data

    @model_validator(mode="after")
    def _exactly_one(self) -> "StructuredOutputs":
        if sum(value is not None for value in (self.choice, self.regex, self.json_)) != 1:
            raise ValueError("give exactly one of 'choice', 'regex' and 'json'")
        return self


@dataclass(frozen=True)
class AnswerFormat:
    structure: StructuredOutputs
    param: str
    """The option that asked for it, which an error names."""

    @property
    def choices(self) -> list[str]:
        """The distinct choices, or none for another format."""
        return list(dict.fromkeys(self.structure.choice or ()))


class Function(Shape):
    name: ToolName
    description: str = ""
    parameters: Schema = {}
    strict: bool = False


class Tool(Shape):
    type: Literal["function"]
    function: Function


class FunctionName(Shape):
    name: ToolName


class NamedTool(Shape):
    type: Literal["function"]
    function: FunctionName


class ToolSubset(Shape):
    mode: Literal["auto", "required"]
    tools: list[NamedTool] = Field(max_length=MAX_TOOLS, fail_fast=True)


class AllowedTools(Shape):
    type: Literal["allowed_tools"]
    allowed_tools: ToolSubset


@dataclass(frozen=True)
class ToolUse:
    """Which functions an answer may call, and whether it must."""

    functions: list[Function]
    choice: Literal["none", "auto", "required"]
    parallel: bool
    """Whether it may make more than one call."""
    restricted: bool = False
    """Whether the prompt shows other functions too, which the answer must not call."""
