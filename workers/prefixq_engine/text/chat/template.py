"""Render a conversation with the model's own Jinja template, in a sandbox, as transformers does."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from prefixq_engine.errors import PromptError


class ChatTemplate:
    def __init__(self, source: str | None, marker_texts: Mapping[str, str]) -> None:
        self._source = source or ""
        self._variables = {"bos_token": "", "eos_token": "", **marker_texts, "tools": None, "documents": None}

    def render(self, messages: Sequence[Mapping[str, Any]], now: datetime, variables: Mapping[str, Any]) -> str:
        """The prompt's text. Raises PromptError if the model has no template, or if the template fails.

        `now` is the submission's time, so that a template that prints the date gives the same prompt tomorrow.
        """
        if not self._source:
            raise PromptError("This model file has no chat template. Use /v1/completions with a prompt.")
        try:
            return self._template.render(
                {
                    **self._variables,
                    "add_generation_prompt": True,
                    **variables,
                    "messages": [self._adapt(message) for message in messages],
                    "strftime_now": now.strftime,
                    "raise_exception": _raise_exception,
                }
            )
        except Exception as error:  # A template is a program, and may fail in any way on odd input.
            raise PromptError(f"The model's chat template failed: {error}", "chat_template_error") from None

    @cached_property
    def _template(self) -> jinja2.Template:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        return environment.from_string(self._source)

    def _adapt(self, message: Mapping[str, Any]) -> dict[str, Any]:
        """Templates expect content as a string and tool arguments as an object; OpenAI's wire format has neither."""
        adapted = dict(message)
        content = message.get("content") or ""
        adapted["content"] = content if isinstance(content, str) else "\n".join(part["text"] for part in content)
        if message["role"] == "developer" and "developer" not in self._source:
            adapted["role"] = "system"
        calls = adapted.pop("tool_calls", None)
        if calls:
            adapted["tool_calls"] = [{**call, "function": _parse_arguments(call["function"])} for call in calls]
        return adapted


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and renders as its body."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _parse_arguments(function: Mapping[str, Any]) -> Mapping[str, Any]:
    """The function with its arguments decoded from JSON, or as it is if they cannot be."""
    with suppress(KeyError, TypeError, ValueError):
        return {**function, "arguments": json.loads(function["arguments"] or "{}")}
    return function


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Replaces Jinja's `tojson`, which escapes HTML and sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
