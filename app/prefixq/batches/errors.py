"""Why a batch cannot be read, run or written. Every message is one line that names the cause and the fix."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from prefixq.protocol.batch_file import Problem

PROBLEMS_SHOWN = 10


class BatchError(Exception):
    """The base of this package's errors."""


class OptionError(BatchError):
    """An option is malformed, or does not fit the input."""


class OutputError(BatchError):
    """The results could not be written where they should go."""


class RunError(BatchError):
    """The batch was refused, or cannot go on. A line that fails by itself is a result and not an error."""


class TableError(BatchError):
    """A table cannot be read, or does not fit its prompt or its results. `line` counts from 1, if one is at fault."""

    def __init__(self, message: str, line: int | None = None, *, is_located: bool = False) -> None:
        super().__init__(message)
        self.line = line
        self.is_located = is_located
        """Whether the message names the table and the line."""


class InvalidFileError(BatchError):
    """A file is not a valid batch file. `problems` says what is wrong with it."""

    def __init__(self, path: Path, problems: "Sequence[Problem]", *, may_be_table: bool) -> None:
        message = f"{path} is not a valid batch file"
        if len(problems) > PROBLEMS_SHOWN:
            message += f" (only the first {PROBLEMS_SHOWN} problems are shown)"
        message += "; nothing was run"
        if may_be_table:
            message += ". If it is a table, give --prompt 'text with {column}'"
        super().__init__(message)
        self.path = path
        self.problems = problems

    def details(self) -> list[str]:
        """Returns a line of text for each of the first problems."""
        return [_located(self.path, problem.line, problem.message) for problem in self.problems[:PROBLEMS_SHOWN]]


@contextmanager
def naming_table(name: object, unit: str = "line") -> Iterator[None]:
    """Raises a TableError of the block again, with the table's name and the line at the start of its message."""
    try:
        yield
    except TableError as error:
        if error.is_located:
            raise
        raise TableError(_located(name, error.line, str(error), unit), error.line, is_located=True) from None


def _located(name: object, line: int | None, message: str, unit: str = "line") -> str:
    if line:
        return f"{name}, {unit} {line}: {message}"
    return f"{name}: {message}"
