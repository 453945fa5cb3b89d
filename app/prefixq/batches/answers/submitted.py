"""Finds each row's results in a batch that was submitted earlier, when the table may have changed since.

A table's batch file has its `Questionnaire` on its first line, in a field that a server ignores. So the rows' prompts
can be made again, and each row gets the answers of the requests that had the same prompts.
"""

import json
import shutil
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import IO, Any

import msgspec
import xxhash

from prefixq.batches.answers.columns import RowResults
from prefixq.batches.answers.joining import InOrder, not_run
from prefixq.batches.errors import TableError
from prefixq.batches.progress import OnNotice
from prefixq.batches.questions import NAME_SEPARATOR, Questionnaire
from prefixq.batches.row_requests import RowRequests, rows_with_ids
from prefixq.batches.tables.cells import cell_text, is_empty
from prefixq.batches.tables.table import Table
from prefixq.protocol.batch_file import JsonObject, Line, read_objects, valid_lines
from prefixq.protocol.errors import RequestError
from prefixq.protocol.json_text import to_json
from prefixq.protocol.objects import Json

FIELD = "prefixq_table"
NOT_SUBMITTED = RequestError("The batch has no request with this row's text.", code="not_submitted")


def copy_with_questionnaire(batch_file: IO[bytes], questionnaire: Questionnaire, target: IO[bytes]) -> None:
    """Takes a file from `write_lines`, which is not empty."""
    target.write(f'{{"{FIELD}":{to_json(msgspec.to_builtins(questionnaire))},'.encode())
    batch_file.seek(len("{"))
    shutil.copyfileobj(batch_file, target)


def questionnaire_of(batch_file: IO[bytes]) -> Questionnaire | None:
    """Returns None for a file that was not made of a table, or was made by version 0.1."""
    first = next(read_objects(batch_file), None)
    try:
        return msgspec.convert(first.fields.get(FIELD), Questionnaire) if isinstance(first, JsonObject) else None
    except msgspec.ValidationError:
        return None


def by_prompts(rows: RowRequests, batch_file: IO[bytes], on_notice: OnNotice, results: Iterable[Json]) -> RowResults:
    """A row that the batch lacks gets an error, and a notice counts them. Raises TableError if it lacks them all."""
    named = rows.questionnaire.has_named_questions
    with closing(sqlite3.connect("")) as index:  # A temporary file.
        index.execute("CREATE TABLE requests (custom_id BLOB PRIMARY KEY, prompt BLOB, result TEXT)")
        index.execute("CREATE INDEX by_prompt ON requests (prompt)")
        requests = ((_key(line.custom_id), _prompt_hash(line, named)) for line in valid_lines(batch_file))
        index.executemany("INSERT INTO requests VALUES (?, ?, NULL)", requests)
        ended = ((to_json(result), _key(result["custom_id"])) for result in results)
        index.executemany("UPDATE requests SET result = ? WHERE custom_id = ?", ended)

        any_found = False
        lacking_lines = set()
        for row in rows:
            row_results: list[Json | None] = []
            for request in row.requests:
                found = None if row.problem else _find(index, request, named)
                any_found |= found is not None
                if found is None and not row.problem:
                    lacking_lines.add(row.line)
                if found is None:
                    row_results.append(not_run(request.custom_id, row.problem or NOT_SUBMITTED))
                else:
                    row_results.append(json.loads(found[0] or "null"))
            yield row_results
    if not any_found:
        raise TableError("No row has the text of any of the batch's requests. Give the table that was submitted.")
    if lacking_lines:
        count = "1 row was" if len(lacking_lines) == 1 else f"{len(lacking_lines):,} rows were"
        on_notice(f"{count} not in the batch, starting at {rows.table.unit} {min(lacking_lines)}.")


def by_ids(table: Table, id_column: str | None, results: Iterable[Json]) -> RowResults:
    """For a batch without a questionnaire. Raises TableError if a result fits no row."""
    ordered = InOrder(results)
    for row_id, _ in rows_with_ids(table, id_column):
        yield [ordered.take(row_id)]
    ordered.check_all_taken()


def check_row_numbers(table: Table, batch_file: IO[bytes]) -> None:
    """Raises TableError unless the rows explain the requests that have their numbers as ids.

    They do if some columns' cells stand in every prompt, and rows that agree in those have the same prompt.
    """
    quoted_columns = set(range(len(table.columns)))
    for cells, prompt in _numbered_pairs(table, batch_file):
        quoted_columns = {index for index in quoted_columns if cells[index] in prompt}
    prompt_of_cells: dict[bytes, bytes] = {}
    any_text = False
    for cells, prompt in _numbered_pairs(table, batch_file):
        quoted_cells = [cells[index] for index in sorted(quoted_columns)]
        any_text |= not all(map(is_empty, quoted_cells))
        if prompt_of_cells.setdefault(_hash(quoted_cells), _hash(prompt)) != _hash(prompt):
            any_text = False
            break
    if not any_text:
        message = "The rows' text is not that of the requests that have their numbers."
        raise TableError(f"{message} Give the table as it was submitted, with the same --id-column.")


def _numbered_pairs(table: Table, batch_file: IO[bytes]) -> Iterator[tuple[list[str], str]]:
    """Yields the cells of each row that has a request, and all the text of that request."""
    lines = valid_lines(batch_file)
    line = next(lines, None)
    for number, row in enumerate(table.rows(), 1):
        if line is not None and line.custom_id == str(number):
            yield [cell_text(cell) for cell in row.cells], "\n".join(_strings(line.body))
            line = next(lines, None)


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _strings(each)


def _find(index: sqlite3.Connection, request: Line, named: bool) -> tuple[str | None] | None:
    """Of several requests with this prompt, the one with the same id is taken, since sampled answers differ."""
    prompt = _prompt_hash(request, named)
    same_id = "SELECT result FROM requests WHERE custom_id = ? AND prompt = ?"
    found = index.execute(same_id, (_key(request.custom_id), prompt)).fetchone()
    first = "SELECT result FROM requests WHERE prompt = ? LIMIT 1"
    return found or index.execute(first, (prompt,)).fetchone()  # type: ignore[no-any-return]


def _prompt_hash(line: Line, named: bool) -> bytes:
    body = line.body if isinstance(line.body, dict) else {}
    question = line.custom_id.rpartition(NAME_SEPARATOR)[2] if named else None
    return _hash([question, body.get("messages"), body.get("prompt")])


def _hash(value: Any) -> bytes:
    return xxhash.xxh3_128_digest(to_json(value).encode())


def _key(custom_id: str) -> bytes:
    return custom_id.encode(errors="surrogatepass")
