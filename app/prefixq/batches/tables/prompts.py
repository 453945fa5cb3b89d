"""A request for each row of a table."""

import re
from collections.abc import Collection, Iterable, Iterator

from prefixq.batches.errors import TableError
from prefixq.batches.tables.reading import Row, Table, cell_text
from prefixq.protocol.batch_file import MAX_CUSTOM_ID, MAX_LINES, Line
from prefixq.protocol.endpoints.chat import Chat
from prefixq.protocol.errors import quoted

FIELD = re.compile(r"\{(?P<name>[^{}\n]+)\}")
FIELD_OR_DOUBLED_BRACE = re.compile(r"\{\{|\}\}|" + FIELD.pattern)
FORMAT_SPECIFIER = re.compile(r"(![rsa])?(:[^:]*)?$")
LIKE_A_NAME = re.compile(r"[^\W\d][\w .-]*")
COLUMNS_LISTED = 30


class Template:
    """A message in which `{column}` stands for a row's cell.

    Other braces are text, so that a prompt can show JSON. In a template that has `{{`, which JSON never has, `{{` and
    `}}` stand for single braces.
    """

    def __init__(self, text: str) -> None:
        self._text = text
        self._pattern = FIELD_OR_DOUBLED_BRACE if "{{" in text else FIELD
        self.names = [match["name"] for match in self._pattern.finditer(text) if match["name"]]
        """All that stands between single braces, whether or not it is a column."""

    def column_references(self, columns: Collection[str]) -> list[str]:
        """Returns the names that are columns, and those that seem meant as one, which the caller should refuse."""
        similar = {_without_case_and_spaces(column) for column in columns} - {""}

        def is_reference(name: str) -> bool:
            if name in columns or LIKE_A_NAME.fullmatch(name):
                return True
            spellings = (name, FORMAT_SPECIFIER.sub("", name))
            return any(_without_case_and_spaces(spelling) in similar for spelling in spellings)

        return [name for name in self.names if is_reference(name)]

    def fill(self, row: Row, columns: Collection[str]) -> str:
        """Returns the text with the row's cells in it. Raises TableError if the row lacks one."""

        def replacement(match: re.Match[str]) -> str:
            name = match["name"]
            if name is None:  # A doubled brace.
                return match[0][0]
            return _cell(row, name) if name in columns else match[0]

        return self._pattern.sub(replacement, self._text)


def rows_with_ids(table: Table, id_column: str | None) -> Iterator[tuple[str, Row]]:
    """Yields each row with its custom_id: its cell in `id_column`, or else its number from 1.

    Raises TableError for an id that is empty, too long or repeated, and for more rows than a batch holds.
    """
    if id_column:
        _check_columns(table, [id_column], "--id-column")
    line_of_id: dict[str, int] = {}
    for number, row in enumerate(table.rows(), 1):
        custom_id = _cell(row, id_column) if id_column else str(number)
        if number > MAX_LINES:
            raise TableError(f"A batch holds at most {MAX_LINES:,} rows. Split the table.", row.line)
        if not 0 < len(custom_id) <= MAX_CUSTOM_ID:
            raise TableError(f"The id must have 1 to {MAX_CUSTOM_ID} characters. Choose another --id-column.", row.line)
        if custom_id in line_of_id:
            message = f"The id {quoted(custom_id)} is also on line {line_of_id[custom_id]}. Choose another --id-column."
            raise TableError(message, row.line)
        if id_column:  # Row numbers cannot repeat, so they need no memory.
            line_of_id[custom_id] = row.line
        yield custom_id, row


def row_requests(table: Table, prompt: Template, system: Template | None, id_column: str | None) -> Iterator[Line]:
    """Yields a chat request for each row. It is greedy, since a label should not be left to chance.

    Raises TableError if a template names what is no column, or if neither names any.
    """
    templates = {"system": system, "user": prompt} if system else {"user": prompt}
    references = {role: template.column_references(table.columns) for role, template in templates.items()}
    for role, names in references.items():
        _check_columns(table, names, "--system" if role == "system" else "--prompt")
    if not any(references.values()):
        raise TableError(f"--prompt names no column, so every row would get the same. Use one of: {_listed(table)}.")

    columns = set(table.columns)
    for custom_id, row in rows_with_ids(table, id_column):
        messages = [{"role": role, "content": template.fill(row, columns)} for role, template in templates.items()]
        yield Line(number=row.line, custom_id=custom_id, url=Chat.url, body={"messages": messages, "temperature": 0})


def _check_columns(table: Table, names: Iterable[str], option: str) -> None:
    for name in names:
        if name not in table.columns:
            message = f"{option} names {quoted(name)}, which is no column. There are: {_listed(table)}."
            if option != "--id-column":
                message += " For a brace as text, write {{ or }}."
            raise TableError(message)
        if table.columns.count(name) > 1:
            raise TableError(f"{option} names {quoted(name)}, and two columns are called so. Rename one.")


def _without_case_and_spaces(name: str) -> str:
    return "".join(name.casefold().split())


def _listed(table: Table) -> str:
    return ", ".join(quoted(column) for column in table.columns[:COLUMNS_LISTED]) or "none"


def _cell(row: Row, column: str) -> str:
    if column not in row.values:
        raise TableError(f"The row has no {quoted(column)}. Give every row a value, if only an empty one.", row.line)
    return cell_text(row.values[column])
