"""How a table's rows become requests, and how a batch's requests are changed.

The dataclasses hold values. The functions read those values from the text in which a command line gives them.
"""

import io
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from prefixq.batches.errors import OptionError
from prefixq.protocol.batch_file import Line
from prefixq.protocol.endpoints.endpoint import Endpoint
from prefixq.protocol.endpoints.registry import ENDPOINTS
from prefixq.protocol.file_text import BROKEN_GZIP, UTF_8, marked_encoding, open_text
from prefixq.protocol.json_text import parse_json

MAX_FILE_NAME = 255
STRONGER_LIMITS = {
    "max_tokens": ("max_completion_tokens", "max_output_tokens"),
    "max_completion_tokens": ("max_output_tokens",),
}
"""For each spelling of an answer's length, those that would take precedence over it."""


@dataclass(frozen=True, kw_only=True)
class RequestChanges:
    """What is changed in the body of every request."""

    body: Mapping[str, Any] = field(default_factory=dict)
    """Fields that replace the request's own."""
    choices: Sequence[str] | None = None
    """The only answers allowed."""
    no_thinking: bool = False
    """Asks a chat's template for no thinking."""
    reuse_answers: bool = False
    """Asks for stored answers, unless a request says `"reuse_answers": false` itself."""
    model: str | None = None

    def __bool__(self) -> bool:
        """Returns whether anything is changed."""
        return bool(self._fields()) or self.no_thinking or self.reuse_answers

    def applied_to(self, line: Line) -> Any:
        """Returns a changed copy of the line's body, without the changes that mean nothing to its endpoint.

        A body that is no object is returned as it is, and fails its own line later.
        """
        if not isinstance(line.body, dict):
            return line.body
        endpoint = ENDPOINTS[line.url]
        fields = {name: value for name, value in self._fields().items() if _applies(name, endpoint)}
        changed = dict(line.body)
        for limit, stronger_limits in STRONGER_LIMITS.items():
            if limit in fields:
                changed = {name: value for name, value in changed.items() if name not in stronger_limits}
        changed |= fields
        if self.reuse_answers and changed.get("reuse_answers") is None:
            changed["reuse_answers"] = True
        variables = changed.get("chat_template_kwargs") or {}
        if self.no_thinking and endpoint.takes("chat_template_kwargs") and isinstance(variables, dict):
            changed["chat_template_kwargs"] = variables | {"enable_thinking": False}
        return changed

    def _fields(self) -> dict[str, Any]:
        fields = dict(self.body)
        if self.choices is not None:
            fields["structured_outputs"] = {"choice": list(self.choices)}
        if self.model:
            fields["model"] = self.model
        return fields


@dataclass(frozen=True, kw_only=True)
class InputOptions:
    """How an input file is read. With a `prompt` it is a table, and otherwise a batch file."""

    prompt: str | None = None
    """The template of each row's user message."""
    system: str | None = None
    """The template of each row's system message."""
    id_column: str | None = None
    """Gives each row's custom_id, which is otherwise its number from 1."""
    answer_column: str | None = None
    """Names the answers' column, and has the table written back whatever the output is called."""
    encoding: str | None = None
    """Of a CSV file without a byte order mark. By default it is detected."""
    limit: int | None = None
    """Takes only the first so many rows or lines."""
    changes: RequestChanges = field(default_factory=RequestChanges)


def parse_body(text: str) -> dict[str, Any]:
    """Returns the JSON object that `--body` holds or names. Raises OptionError."""
    try:
        body = parse_json(text_or_file(text, "--body"))
    except ValueError as error:
        raise OptionError(f"""--body is not valid JSON: {error}; write it like '{{"max_tokens": 64}}'""") from None
    if not isinstance(body, dict):
        raise OptionError("""--body must be a JSON object, such as '{"max_tokens": 64}'""")
    return body


def parse_choices(text: str) -> list[str]:
    """Returns the choices in a JSON list, whose numbers keep their spelling, or between commas. Raises OptionError."""
    if not text.lstrip().startswith("["):
        return [choice.strip() for choice in text.split(",")]
    try:
        choices = json.loads(text, parse_int=str, parse_float=str)
    except (ValueError, RecursionError):
        choices = []
    if not choices or not all(isinstance(choice, str) for choice in choices):
        raise OptionError(
            """--choices starts with [, so it must be a JSON list of strings or numbers, such as '["[a]", 2]'"""
        )
    return list(choices)


def text_or_file(value: str, option: str) -> str:
    """Returns the text of the file that "@PATH" names, and any other value as it is. Raises OptionError.

    A value that starts with "@", holds a space or a brace and names no file is text, such as "@{user} wrote".
    """
    if not value.startswith("@"):
        return value
    name = value[1:]
    looks_like_text = any(character in name for character in " \n{")
    try:
        if looks_like_text and not Path(name[:MAX_FILE_NAME]).is_file():
            return value
        file = io.BytesIO(Path(name).expanduser().read_bytes())
        with open_text(file, marked_encoding(file) or UTF_8, newline=None) as text:
            return text.read().rstrip("\n")
    except (UnicodeError, *BROKEN_GZIP):
        raise OptionError(f"{option} cannot be read from {name}: it is not UTF-8") from None
    except OSError as error:
        raise OptionError(f"{option} cannot be read from {name}: {error.strerror}") from None


def _applies(option: str, endpoint: Endpoint[Any]) -> bool:
    """An endpoint that writes no text is spared the options for text. A misspelt option still fails its line."""
    if endpoint.writes_text or endpoint.takes(option):
        return True
    return not any(other.writes_text and other.takes(option) for other in ENDPOINTS.values())
