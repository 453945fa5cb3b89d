"""A request for each row of a table."""

import json
import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from prefixq.protocol.batch_file import MAX_CUSTOM_ID, MAX_LINES, Line
from prefixq.protocol.errors import quoted
from prefixq.protocol.requests import CHAT
from prefixq.tables.reading import Row, Table, TableError

FIELD = r"\{([^{}\n]+)\}"
FORMAT = re.compile(r"(![rsa])?(:[^:]*)?$")
LIKE_A_NAME = re.compile(r"[^\W\d][\w .-]*")


class Template:
    """`{column}` is replaced. Other braces are text, so that a prompt may show JSON. `{{` and `}}` are braces too, in
    a template that has a `{{`, which JSON never has."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._pattern = re.compile(rf"\{{\{{|\}}\}}|{FIELD}" if "{{" in text else FIELD)
        self.names = [found[1] for found in self._pattern.finditer(text) if found[1]]

    def used(self, columns: Collection[str]) -> list[str]:
        """The columns that it reads, and what looks like a column and is none, which is to be refused."""
        loose = set(map(_loosely, columns)) - {""}
        return [
            name
            for name in self.names
            if name in columns
            or LIKE_A_NAME.fullmatch(name)
            or loose & {_loosely(name), _loosely(FORMAT.sub("", name))}
        ]

    def fill(self, row: Row, columns: Collection[str]) -> str:
        def replacement(found: re.Match[str]) -> str:
            return found[0][0] if found[1] is None else _cell(row, found[1]) if found[1] in columns else found[0]

        return self._pattern.sub(replacement, self._text)


def identified(table: Table, id_column: str | None) -> Iterator[tuple[str, Row]]:
    """Without an `id_column`, rows are numbered from 1."""
    check_columns(table, [id_column] if id_column else [], "--id-column")
    lines: dict[str, int] = {}
    for number, row in enumerate(table.rows(), 1):
        custom_id = _cell(row, id_column) if id_column else str(number)
        if number > MAX_LINES:
            raise TableError(f"A batch holds at most {MAX_LINES:,} rows. Split the table.", row.line)
        if not 0 < len(custom_id) <= MAX_CUSTOM_ID:
            raise TableError(f"The id must have 1 to {MAX_CUSTOM_ID} characters. Choose another --id-column.", row.line)
        if id_column and (first := lines.setdefault(custom_id, row.line)) != row.line:
            raise TableError(
                f"The id {quoted(custom_id)} is also on line {first}. Choose another --id-column.", row.line
            )
        yield custom_id, row


def requests(table: Table, prompt: Template, system: Template | None, id_column: str | None) -> Iterator[Line]:
    """Answers are greedy, since a label should not be left to chance."""
    templates = {"system": system, "user": prompt} if system else {"user": prompt}
    for template in templates.values():
        check_columns(table, template.used(table.columns), "--prompt" if template is prompt else "--system")
    if not any(template.used(table.columns) for template in templates.values()):
        raise TableError(f"--prompt names no column, so every row would get the same. Use one of: {_listed(table)}.")
    columns = set(table.columns)
    for custom_id, row in identified(table, id_column):
        messages = [{"role": role, "content": template.fill(row, columns)} for role, template in templates.items()]
        yield Line(row.line, custom_id, CHAT, {"messages": messages, "temperature": 0})


def check_columns(table: Table, names: Iterable[str], option: str) -> None:
    for name in names:
        if name not in table.columns:
            fix = " For a brace as text, write {{ or }}." if option != "--id-column" else ""
            raise TableError(f"{option} names {quoted(name)}, which is no column. There are: {_listed(table)}.{fix}")
        if table.columns.count(name) > 1:
            raise TableError(f"{option} names {quoted(name)}, and two columns are called so. Rename one.")


def _loosely(name: str) -> str:
    return "".join(name.casefold().split())


def _listed(table: Table) -> str:
    return ", ".join(map(quoted, table.columns[:30])) or "none"


def _cell(row: Row, column: str) -> str:
    if column not in row.values:
        raise TableError(f"The row has no {quoted(column)}. Give every row a value, if only an empty one.", row.line)
    return as_text(row.values[column])


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else "" if value is None else json.dumps(value, ensure_ascii=False)
