"""Texts in which `{column}` stands for a row's cell."""

import re
from collections.abc import Sequence

from prefixq.batches.errors import TableError
from prefixq.batches.tables.table import matching_columns
from prefixq.protocol.errors import quoted

FIELD = re.compile(r"\{(?P<name>[^{}\n]+)\}")
FIELD_OR_DOUBLED_BRACE = re.compile(r"\{\{|\}\}|" + FIELD.pattern)
FORMAT_SPECIFIER = re.compile(r"(![rsa])?(:[^:]*)?$")
LIKE_A_NAME = re.compile(r"[^\W\d][\w .-]*")
COLUMNS_LISTED = 30

Parts = list[str | int]
"""A template's texts, and between them the indices of its columns."""


def names_in(template: str) -> list[str]:
    """Returns all that stands between single braces, whether or not it is a column."""
    return [match["name"] for match in _pattern(template).finditer(template) if match["name"]]


def parse_template(template: str, columns: Sequence[str], option: str) -> Parts:
    """Braces that name no column are text, so that a prompt can show JSON.

    Raises TableError, which names the `option`, for what seems meant as a column and is none.
    """
    parts: Parts = []
    position = 0
    for match in _pattern(template).finditer(template):
        parts.append(template[position : match.start()])
        position = match.end()
        name = match["name"]
        if name is None:  # A doubled brace.
            parts.append(match[0][0])
        elif matching_columns(columns, name) or _seems_a_column(name, columns):
            parts.append(column_index(columns, name, option, " For a brace as text, write {{ or }}."))
        else:
            parts.append(match[0])
    return [*parts, template[position:]]


def column_index(columns: Sequence[str], name: str, option: str, advice: str = "") -> int:
    """Raises TableError unless exactly one column has this name, in this case or else in another."""
    if not columns:
        raise TableError("The table is empty. It needs the names of its columns, and a row.")
    indices = matching_columns(columns, name)
    if not indices:
        raise TableError(f"{option} names {quoted(name)}, which is no column. There are: {listed(columns)}.{advice}")
    if len(indices) > 1:
        first, second = (f"{quoted(columns[index])} (column {index + 1})" for index in indices[:2])
        raise TableError(f"{option} names {quoted(name)}, which fits two columns: {first} and {second}. Rename one.")
    return indices[0]


def listed(columns: Sequence[str]) -> str:
    return ", ".join(quoted(column) for column in columns[:COLUMNS_LISTED]) or "none"


def _pattern(template: str) -> re.Pattern[str]:
    """In a template that has `{{`, which JSON never has, `{{` and `}}` stand for single braces."""
    return FIELD_OR_DOUBLED_BRACE if "{{" in template else FIELD


def _seems_a_column(name: str, columns: Sequence[str]) -> bool:
    similar = {_without_case_and_spaces(column) for column in columns} - {""}
    spellings = (name, FORMAT_SPECIFIER.sub("", name))
    return bool(LIKE_A_NAME.fullmatch(name)) or any(_without_case_and_spaces(each) in similar for each in spellings)


def _without_case_and_spaces(name: str) -> str:
    return "".join(name.casefold().split())
