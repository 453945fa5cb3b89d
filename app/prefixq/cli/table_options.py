"""The options that make requests of a table's rows, or change those of a batch file."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from prefixq.cli.failure import fail

PROMPT = "Read the input as a table, and ask this for each row: 'text with {column}', or @FILE."
ANSWER_COLUMN = "Write the table back with this column. [default: 'answer', if the output is .csv or .tsv]"


@dataclass(frozen=True)
class Changes:
    choices: Annotated[
        str | None, typer.Option("--choices", metavar="A,B,C", help="The only answers allowed. Also a JSON list.")
    ] = None
    no_thinking: Annotated[bool, typer.Option("--no-thinking", help="Ask the template for no thinking.")] = False
    body: Annotated[str | None, typer.Option("--body", metavar="JSON", help="Options for every request, or @FILE.")] = (
        None
    )

    def fields(self) -> dict[str, Any]:
        """What replaces the fields of every body."""
        from prefixq.protocol.json_text import parse_json

        try:
            fields = parse_json(text_of(self.body, "--body")) if self.body else {}
        except ValueError as error:
            fail(f"""--body is not valid JSON: {error}; write it like '{{"max_tokens": 64}}'""")
        if not isinstance(fields, dict):
            fail("""--body must be a JSON object, such as '{"max_tokens": 64}'""")
        if self.choices is not None:
            fields["structured_outputs"] = {"choice": _choices(self.choices)}
        return fields

    def applied(self, body: Any, fields: dict[str, Any]) -> Any:
        if not isinstance(body, dict):
            return body
        limit_is_new = "max_tokens" in fields  # The other spelling would win.
        body = {name: value for name, value in body.items() if not (limit_is_new and name == "max_completion_tokens")}
        body |= fields
        variables = body.get("chat_template_kwargs") or {}
        if self.no_thinking and "messages" in body and isinstance(variables, dict):
            body["chat_template_kwargs"] = variables | {"enable_thinking": False}
        return body


@dataclass(frozen=True)
class Rows:
    id_column: Annotated[
        str | None, typer.Option("--id-column", help="The table's column for custom_id. [default: the row's number]")
    ] = None
    answer_column: Annotated[str | None, typer.Option("--answer-column", help=ANSWER_COLUMN)] = None
    encoding: Annotated[
        str | None, typer.Option("--encoding", help="Of a CSV file, such as cp1251. [default: UTF-8, or else cp1252]")
    ] = None


@dataclass(frozen=True)
class TableOptions(Changes, Rows):
    prompt: Annotated[str | None, typer.Option("--prompt", metavar="TEMPLATE", help=PROMPT)] = None
    system: Annotated[
        str | None, typer.Option("--system", metavar="TEMPLATE", help="The system message for each row, or @FILE.")
    ] = None
    limit: Annotated[int | None, typer.Option("--limit", min=1, help="Take only the first so many.")] = None


def _choices(text: str) -> list[str]:
    if not text.lstrip().startswith("["):
        return [choice.strip() for choice in text.split(",")]
    try:
        listed = json.loads(text, parse_int=str, parse_float=str)
    except (ValueError, RecursionError):
        listed = []
    if not listed or not all(isinstance(choice, str) for choice in listed):
        fail("""--choices starts with [, so it must be a JSON list of strings or numbers, such as '["[a]", 2]'""")
    return list(listed)


def text_of(value: str, option: str) -> str:
    """`@path` stands for a file's text. What has a space or a brace and names no file is text itself."""
    try:
        if value.startswith("@") and (not set(value) & set(" \n{") or Path(value[1:256]).is_file()):
            return Path(value[1:]).expanduser().read_text("utf-8-sig").rstrip("\n")
    except (OSError, UnicodeError) as error:
        fail(f"{option} cannot be read from {value[1:]}: {getattr(error, 'strerror', 'it is not UTF-8')}")
    return value
