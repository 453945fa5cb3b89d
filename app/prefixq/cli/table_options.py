"""The options that make requests of a table's rows, or change those of a batch file."""

from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer

if TYPE_CHECKING:
    from prefixq.batches.options import Asking

PROMPT = "Read the input as a table, and ask this for each row: 'text with {column}', or @FILE."
ANSWER_COLUMN = "Names the answers' column, and writes the table back to JSON Lines too. [default: answer]"
BODY = "Options for every request, or @FILE."
REUSE_ANSWERS = "Store the answers of greedy and seeded requests, and compute none again. Tables do so by default."
ASK = "A question that follows --prompt, and gets a column of this name. Repeat it for more."
QUESTIONS = "JSON with a question for each name, each with its own choices or schema."


def _text(flag: str, metavar: str, meaning: str) -> Any:
    return typer.Option(flag, metavar=metavar, help=meaning)


def _switch(flag: str, meaning: str) -> Any:
    return typer.Option(flag, help=meaning)


@dataclass(frozen=True)
class _Group:
    def given(self) -> "Asking":
        """Returns the options as they were typed. `prefixq.batches.options` parses them."""
        return cast("Asking", asdict(self))


@dataclass(frozen=True)
class Changes(_Group):
    choices: Annotated[str | None, _text("--choices", "A,B,C", "The only answers allowed. Also a JSON list.")] = None
    no_thinking: Annotated[bool, _switch("--no-thinking", "Ask the template for no thinking.")] = False
    body: Annotated[str | None, _text("--body", "JSON", BODY)] = None
    reuse_answers: Annotated[bool, _switch("--reuse-answers", REUSE_ANSWERS)] = False


@dataclass(frozen=True)
class Rows(_Group):
    id_column: Annotated[
        str | None, _text("--id-column", "NAME", "The table's column for custom_id. [default: the row's number]")
    ] = None
    answer_column: Annotated[str | None, _text("--answer-column", "NAME", ANSWER_COLUMN)] = None
    encoding: Annotated[
        str | None,
        _text("--encoding", "NAME", "Of CSV or text files, such as cp1251. [default: UTF-8, or else cp1252]"),
    ] = None
    sheet: Annotated[
        str | None, _text("--sheet", "NAME", "A workbook's sheet. [default: the one that has the prompt's columns]")
    ] = None
    header_row: Annotated[
        int | None, typer.Option("--header-row", min=1, help="The header's line or row, where it cannot be told.")
    ] = None


@dataclass(frozen=True)
class Prompting(_Group):
    prompt: Annotated[str | None, _text("--prompt", "TEMPLATE", PROMPT)] = None
    system: Annotated[str | None, _text("--system", "TEMPLATE", "The system message for each row, or @FILE.")] = None
    ask: Annotated[list[str] | None, _text("--ask", "NAME=QUESTION", ASK)] = None
    questions: Annotated[str | None, _text("--questions", "FILE", QUESTIONS)] = None
    schema: Annotated[
        str | None, _text("--schema", "FILE", "A JSON schema. Each top-level property becomes a column.")
    ] = None
    probabilities: Annotated[
        bool, _switch("--probabilities", "Add the answer's confidence, and a column p_CHOICE for each choice.")
    ] = False
    calibrate: Annotated[
        bool, _switch("--calibrate", "Remove each choice's bias over the rows. It implies --probabilities.")
    ] = False
    raw: Annotated[bool, _switch("--raw", "Continue the prompt without a chat template, for base models.")] = False
    truncate: Annotated[bool, _switch("--truncate", "Cut the cells of a row that is too long for the context.")] = False
    fresh: Annotated[bool, _switch("--fresh", "Compute a table's answers anew, and store none.")] = False
    limit: Annotated[int | None, typer.Option("--limit", min=1, help="Take only the first so many.")] = None


@dataclass(frozen=True)
class TableOptions(Rows, Changes, Prompting):
    pass
