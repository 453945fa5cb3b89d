"""Printing that every command shares."""

from collections.abc import Sequence

import typer


def print_notice(message: str) -> None:
    """Prints to standard error, which leaves standard output to the command's result."""
    typer.echo(message, err=True)


def print_columns(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Prints `columns` to standard output. Without rows it prints nothing."""
    if rows:
        typer.echo("\n".join(columns(headings, rows)))


def columns(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> list[str]:
    """Returns the lines of aligned columns, with numbers to the right. There must be a row."""
    lines = [[_cell(value) for value in row] for row in (headings, *rows)]
    widths = [max(len(cell) for cell in column) for column in zip(*lines, strict=True)]
    numeric = [isinstance(value, int) for value in rows[0]]
    aligned = []
    for line in lines:
        padded = [
            cell.rjust(width) if is_number else cell.ljust(width)
            for cell, width, is_number in zip(line, widths, numeric, strict=True)
        ]
        aligned.append("  ".join(padded).rstrip())
    return aligned


def printable(text: str) -> str:
    """Returns the text with a space for each control character, so that it cannot steer a terminal."""
    return "".join(character if character.isprintable() else " " for character in text)


def _cell(value: object) -> str:
    return f"{value:,}" if isinstance(value, int) else printable(str(value))
