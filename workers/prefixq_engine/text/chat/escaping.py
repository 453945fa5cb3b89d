"""Keeps users' text as text on its way through a chat template, so that only the template's markers become ids."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from jinja2 import nodes

from prefixq_engine.errors import PromptError
from prefixq_engine.text.chat.thinking import SPELLINGS
from prefixq_engine.text.chat.tool_calls import CLOSING, OPENING
from prefixq_engine.text.tokenizers.special_tokens import SpecialTokens

WRITTEN_CALL = re.compile(rf"({OPENING})(?=\s*(?:[{{<]|\Z)).*?({CLOSING}|\Z)", re.DOTALL)
"""A tool call in an assistant's content. A message that is to be continued may end inside it."""


@dataclass(frozen=True)
class TemplateText:
    """What a template spells itself, as far as that decides what must be escaped."""

    words: frozenset[str]
    """Its strings, and the names of the attributes that it reads."""
    unfinished_markers: frozenset[str]
    """What it writes before a value to make a tag of it, such as `<|`."""
    thinking_ends: frozenset[str]
    """The markers that it knows for the end of a thinking block."""

    @classmethod
    def of(cls, template: nodes.Template, special: SpecialTokens) -> "TemplateText":
        strings = {node.value for node in template.find_all(nodes.Const) if isinstance(node.value, str)}
        strings |= {node.data for node in template.find_all(nodes.TemplateData)}
        attributes = {node.attr for node in template.find_all(nodes.Getattr)}
        unfinished = {text[start:] for text in strings for start in special.unfinished_markers(text)}
        thinking_ends = {end for _, end, _ in SPELLINGS if any(end in text for text in strings)}
        return cls(frozenset(strings | attributes), frozenset(unfinished), frozenset(thinking_ends))


class Escaper:
    """Escapes the markers in one chat. Its methods raise PromptError once they have found more than `most`."""

    def __init__(self, special: SpecialTokens, template: TemplateText, most: int) -> None:
        self._special = special
        self._template = template
        self._most = most
        self._count = 0

    def message(self, message: Mapping[str, Any]) -> dict[str, Any]:
        """Takes a message whose content is a string. Templates may make a marker of its role, so that stays."""
        escaped = {}
        for key, value in message.items():
            if key == "role":
                escaped[key] = value
            elif key == "content":
                escaped[key] = self._assistants_text(value) if message["role"] == "assistant" else self._text(value)
            else:
                escaped[self._text(key)] = self.value(value)
        return escaped

    def value(self, value: Any) -> Any:
        """Returns a JSON value with all its strings escaped, keys included."""
        if isinstance(value, str):
            return self._text(value)
        if isinstance(value, dict):
            return {self.value(key): self.value(inner) for key, inner in value.items()}
        if isinstance(value, list | tuple):
            return [self.value(inner) for inner in value]
        return value

    def _text(self, text: str) -> str:
        escaped, count = self._special.escaped(text, self._most + 1)
        if self._template.unfinished_markers and self._finishes_marker(text):
            spaces = len(escaped) - len(escaped.lstrip())  # The template may trim them.
            escaped = escaped[:spaces] + self._special.escape + escaped[spaces:]
            count += 1
        self._count += count
        if self._count > self._most:
            message = f"The messages spell more than {self._most:,} special tokens, which exceeds the model's context."
            raise PromptError(f"{message} Shorten them.", "context_length_exceeded")
        return escaped

    def _finishes_marker(self, text: str) -> bool:
        """Whether the text would go on with a marker that the template begins."""
        start = text.lstrip()[: self._special.longest_marker].rstrip()
        if not start or text in self._template.words:  # The template must still recognise its own words.
            return False
        return any(self._special.may_begin_with_marker(begun + start) for begun in self._template.unfinished_markers)

    def _assistants_text(self, text: str) -> str:
        """The markers around its thinking and its calls stay: the model wrote them, and templates look for them."""
        pieces = []
        position = 0
        for start, stop in self._own_markers(text):
            pieces += [self._text(text[position:start]), text[start:stop]]
            position = stop
        pieces.append(self._text(text[position:]))
        return "".join(pieces)

    def _own_markers(self, text: str) -> Iterator[tuple[int, int]]:
        """Yields the span of each marker that gives an assistant's text its structure, in order."""
        thinking = self._thinking_markers(text)
        yield from thinking
        for call in WRITTEN_CALL.finditer(text, thinking[-1][1] if thinking else 0):
            yield call.span(1)
            yield call.span(2)

    def _thinking_markers(self, text: str) -> list[tuple[int, int]]:
        for start_marker, end_marker, _ in SPELLINGS:
            end = text.find(end_marker)
            closing = [(end, end + len(end_marker))] if end >= 0 else []
            if text.lstrip().startswith(start_marker):
                start = text.index(start_marker)
                return [(start, start + len(start_marker)), *closing]
            # Where the prompt opened the block, the answer has only its end, at the start of a line.
            starts_line = end == 0 or (end > 0 and text[end - 1] == "\n")
            if starts_line and end_marker in self._template.thinking_ends:
                return closing
        return []
