"""Printing that every command shares."""

from collections.abc import Sequence

import typer

TIME_UNITS = (("d", 86400), ("h", 3600), ("min", 60))


def print_notice(message: str) -> None:
    """Prints to standard error, which leaves standard output to the command's result."""
    typer.echo(message, err=True)


def print_columns(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Prints aligned columns, with numbers to the right, to standard output. Without rows it prints nothing."""
    if not rows:
        return
    lines = [[_cell(value) for value in row] for row in (headings, *rows)]
    widths = [max(len(cell) for cell in column) for column in zip(*lines, strict=True)]
    numeric = [isinstance(value, int) for value in rows[0]]
    for line in lines:
        padded = [
            cell.rjust(width) if is_number else cell.ljust(width)
            for cell, width, is_number in zip(line, widths, numeric, strict=True)
        ]
        typer.echo("  ".join(padded).rstrip())


def printable(text: str) -> str:
    """Returns the text with a space for each control character, so that it cannot steer a terminal."""
    return "".join(character if character.isprintable() else " " for character in text)


def ago(seconds: float) -> str:
    """Returns an age in its largest whole unit, such as "3 h ago"."""
    for unit, length in TIME_UNITS:
        if seconds >= length:
            return f"{int(seconds // length)} {unit} ago"
    return f"{max(0, int(seconds))} s ago"


def _cell(value: object) -> str:
    return f"{value:,}" if isinstance(value, int) else printable(str(value))
