"""Render a conversation with the model's own Jinja template, in a sandbox, as transformers does."""

import json
import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property, partial
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from prefixq_engine.errors import PromptError
from prefixq_engine.text.call_formats import SYNTAXES
from prefixq_engine.text.chat.call_history import WRITTEN_FORMATS, with_short_ids, with_written_calls
from prefixq_engine.text.chat.escaping import Escaper, TemplateText
from prefixq_engine.text.chat.harmony_history import harmony_messages, harmony_variables
from prefixq_engine.text.chat.roles import DroppedMessages, Messages, arrangements
from prefixq_engine.text.chat.tool_calls import call_format
from prefixq_engine.text.tokenizers.special_tokens import SpecialTokens


class ChatTemplate:
    def __init__(
        self, source: str | None, marker_texts: Mapping[str, str], special_tokens: SpecialTokens | None = None
    ) -> None:
        """Without the vocabulary's `special_tokens`, nothing is escaped."""
        self._source = source or ""
        self._variables = {"bos_token": "", "eos_token": "", **marker_texts, "tools": None, "documents": None}
        self._special_tokens = special_tokens or SpecialTokens({}, ())
        self._cut = str(secrets.randbits(96))
        """Shows where a continued message ends in the rendered text."""
        style = call_format(self._source)
        self._wants_short_ids = style is not None and SYNTAXES[style].short_ids
        self._written_format = style if style in WRITTEN_FORMATS and "tool_calls" not in self._source else None
        self._is_harmony = "<|channel|>" in self._source
        self._dropped = DroppedMessages()

    def syntax_error(self) -> str | None:
        """Returns why the source is no Jinja template, if it is none."""
        try:
            _environment().from_string(self._source)
        except jinja2.TemplateSyntaxError as error:
            return f"line {error.lineno}: {error.message}"
        return None

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        now: datetime,
        variables: Mapping[str, Any],
        *,
        parse_special: bool = False,
        continue_final_message: bool = False,
        most_escapes: int = 1 << 20,
    ) -> str:
        """The prompt's text. Raises PromptError if the model has no template, or if the template fails.

        `now` is the submission's time, so that a template that prints the date gives the same prompt tomorrow.
        Markers in the messages and variables are escaped, unless `parse_special`. More than `most_escapes` are refused.
        With `continue_final_message`, the text ends where the last message's content does.
        Messages that the template refuses or drops are rearranged. If it still drops one, that is a PromptError too.
        """
        if not self._source:
            fix = "Start the model with --chat-template FILE, or use /v1/completions with a prompt."
            raise PromptError(f"This model file has no chat template. {fix}")
        try:
            adapted = [self._adapt(message) for message in messages]
            if self._is_harmony:
                adapted = harmony_messages(adapted)
                variables = harmony_variables(variables)
            if not parse_special:
                escaper = Escaper(self._special_tokens, self._own_text, most_escapes)
                adapted = [escaper.message(message) for message in adapted]
                variables = {name: escaper.value(value) for name, value in variables.items()}
            if self._written_format:
                adapted = [with_written_calls(message, self._written_format) for message in adapted]
            return self._render_all(adapted, now, variables, continue_final_message)
        except PromptError:
            raise
        except Exception as error:  # A template is a program, and may fail in any way on odd input.
            cause = str(error).replace(self._special_tokens.escape, "").replace(self._cut, "")
            raise PromptError(f"The model's chat template failed: {cause}", "chat_template_error") from None

    def _render_all(self, messages: Messages, now: datetime, variables: Mapping[str, Any], unfinished: bool) -> str:
        """Renders the first arrangement that the template takes whole. Otherwise raises the last one's error."""
        render = self._render_unfinished if unfinished else self._render
        failure: Exception = PromptError("There are no messages.")
        for arranged in arrangements(messages):
            try:
                text = render(arranged, now, variables)
                self._dropped.check(arranged, variables, partial(self._render, now=now, variables=variables))
            except Exception as error:
                failure = error
            else:
                return text
        raise failure

    def _render(self, messages: Messages, now: datetime, variables: Mapping[str, Any]) -> str:
        return self._template.render(
            {
                **self._variables,
                "add_generation_prompt": True,
                **variables,
                "messages": messages,
                "strftime_now": now.strftime,
                "raise_exception": _raise_exception,
            }
        )

    def _render_unfinished(self, messages: Messages, now: datetime, variables: Mapping[str, Any]) -> str:
        *earlier, final = messages
        marked = final | {"content": f"{final['content']}{self._cut} "}  # The space shows whether the template trims.
        text = self._render([*earlier, marked], now, {**variables, "add_generation_prompt": False})
        before, found, after = text.rpartition(self._cut)
        if not found:
            message = "The model's chat template leaves out the end of the last message, so it cannot be continued."
            raise PromptError(f"{message} Use /v1/completions with a prompt.", "chat_template_error")
        before = before.replace(self._cut, "")  # A template may print the message twice.
        is_trimmed = not after.startswith(" ")
        return before.rstrip() if is_trimmed and final["content"].strip() else before

    @cached_property
    def _template(self) -> jinja2.Template:
        template = _environment().from_string(self._source)
        template.globals = dict(template.globals)  # Each rendering copies them, which is slow for Jinja's ChainMap.
        return template

    @cached_property
    def _own_text(self) -> TemplateText:
        return TemplateText.of(_environment().parse(self._source), self._special_tokens)

    def _adapt(self, message: Mapping[str, Any]) -> dict[str, Any]:
        """Templates expect content as a string and tool arguments as an object; OpenAI's wire format has neither."""
        adapted = dict(message)
        content = message.get("content") or ""
        adapted["content"] = content if isinstance(content, str) else "\n".join(part["text"] for part in content)
        if message["role"] == "developer" and "developer" not in self._own_text.words:
            adapted["role"] = "system"
        calls = adapted.pop("tool_calls", None)
        if calls:
            adapted["tool_calls"] = [{**call, "function": _parse_arguments(call["function"])} for call in calls]
        return with_short_ids(adapted) if self._wants_short_ids else adapted


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and renders as its body."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _environment() -> jinja2.Environment:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    return environment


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
