"""The options that make requests of a table's rows, or change those of a batch file."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from prefixq.batches.options import InputOptions, RequestChanges

PROMPT = "Read the input as a table, and ask this for each row: 'text with {column}', or @FILE."
ANSWER_COLUMN = "Write the table back with this column. [default: 'answer', if the output is .csv or .tsv]"
BODY = "Options for every request, or @FILE."
REUSE_ANSWERS = "Store the answers of greedy and seeded requests, and compute none again that is stored."


@dataclass(frozen=True)
class Changes:
    choices: Annotated[
        str | None, typer.Option("--choices", metavar="A,B,C", help="The only answers allowed. Also a JSON list.")
    ] = None
    no_thinking: Annotated[bool, typer.Option("--no-thinking", help="Ask the template for no thinking.")] = False
    body: Annotated[str | None, typer.Option("--body", metavar="JSON", help=BODY)] = None
    reuse_answers: Annotated[bool, typer.Option("--reuse-answers", help=REUSE_ANSWERS)] = False

    def request_changes(self, model: str | None = None) -> "RequestChanges":
        """Parses the options. With a `model`, every request is made to name it. Raises OptionError."""
        from prefixq.batches.options import RequestChanges, parse_body, parse_choices

        return RequestChanges(
            body=parse_body(self.body) if self.body else {},
            choices=None if self.choices is None else parse_choices(self.choices),
            no_thinking=self.no_thinking,
            reuse_answers=self.reuse_answers,
            model=model,
        )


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

    def input_options(self, model: str | None = None) -> "InputOptions":
        """Parses the options, and reads those that name a file. Raises OptionError."""
        from prefixq.batches.options import InputOptions, text_or_file

        return InputOptions(
            changes=self.request_changes(model),
            prompt=None if self.prompt is None else text_or_file(self.prompt, "--prompt"),
            system=text_or_file(self.system, "--system") if self.system else None,
            id_column=self.id_column,
            answer_column=self.answer_column,
            encoding=self.encoding,
            limit=self.limit,
        )
