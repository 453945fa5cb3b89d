"""Read a batch file: JSON Lines, a request a line. Streams, so a file of any size takes little memory."""

import codecs
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any

from prefixq.protocol.errors import quoted
from prefixq.protocol.json_text import MAX_REQUEST_BYTES, parse_json
from prefixq.protocol.requests import ENDPOINTS

MAX_LINES = 2_000_000
MAX_CUSTOM_ID = 512
MAX_PROBLEMS = 100
UNDECODED = re.compile("[\udc80-\udcff]")


@dataclass(frozen=True)
class Line:
    number: int
    custom_id: str
    url: str
    body: Any
    """Not checked here: a bad body fails its own line, not the file."""


@dataclass(frozen=True)
class Problem:
    """OpenAI's BatchError."""

    code: str
    message: str
    line: int | None = None
    param: str | None = None


def read_lines(file: IO[bytes], endpoint: str | None) -> Iterator[Line | Problem]:
    """With an `endpoint`, every line must name it."""
    start = file.read(2)
    file.seek(0)
    wide = start in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    # Only "\n" ends a line: U+2028 and its kin may stand unescaped inside a JSON string.
    text = io.TextIOWrapper(file, "utf-16" if wide else "utf-8", "strict" if wide else "surrogateescape", newline="\n")
    number = 0
    try:
        while line := text.readline(MAX_REQUEST_BYTES + 1):
            number += 1
            if len(line) > MAX_REQUEST_BYTES:
                yield Problem("line_too_long", f"The line is over {MAX_REQUEST_BYTES >> 20} MiB. Shorten it.", number)
                return
            if line := line.removeprefix("\ufeff").strip():  # Joined files may have a BOM on any line.
                yield _parse(number, line, endpoint)
    except UnicodeError:
        yield Problem("invalid_encoding", "The file starts as UTF-16 but is damaged. Save it as UTF-8.")
    finally:
        if not file.closed:
            text.detach()  # The file stays the caller's to close.


class Survey:
    """Checks a whole file before anything of it runs."""

    def __init__(self, file: IO[bytes], endpoint: str | None) -> None:
        self.problems: list[Problem] = []
        self.models: dict[str | None, int] = {}
        """The first few models named, with the line where each first appears."""
        self._lines: dict[str, int] = {}
        for entry in read_lines(file, endpoint):
            if problem := entry if isinstance(entry, Problem) else self._count(entry):
                self.problems.append(problem)
            if len(self.problems) == MAX_PROBLEMS or self.total > MAX_LINES:
                break
        if not self.total and not self.problems:
            self.problems.append(Problem("empty_file", "The file holds no requests. Write one JSON object a line."))

    @property
    def total(self) -> int:
        return len(self._lines)

    def _count(self, line: Line) -> Problem | None:
        if (first := self._lines.setdefault(line.custom_id, line.number)) != line.number:
            message = f"The custom_id {quoted(line.custom_id)} is also on line {first}. Give each line its own."
            return Problem("duplicate_custom_id", message, line.number, "custom_id")
        if self.total > MAX_LINES:
            return Problem("too_many_lines", f"A batch holds at most {MAX_LINES:,} requests. Split it.", line.number)
        if isinstance(line.body, dict) and len(self.models) < MAX_PROBLEMS:
            model = line.body.get("model")
            self.models.setdefault(None if model is None else str(model), line.number)
        return None


def _parse(number: int, text: str, endpoint: str | None) -> Line | Problem:
    if not text.isascii() and UNDECODED.search(text):
        return Problem("invalid_encoding", "The line is not valid UTF-8. Save the file as UTF-8.", number)
    try:
        entry = parse_json(text)
    except ValueError as error:
        message = f"The line is not valid JSON: {error}. Write each request as one JSON object on one line."
        return Problem("invalid_json_line", message, number)
    if not isinstance(entry, dict):
        message = "The line is not a JSON object. Write each request as an object on its own line, without [ ]."
        return Problem("invalid_json_line", message, number)
    for field in ("custom_id", "url", "body"):
        if entry.get(field) is None:
            message = f"The line has no '{field}'. Each needs custom_id, method, url and body."
            return Problem("missing_required_parameter", message, number, field)
    custom_id = str(entry["custom_id"])
    if type(entry["custom_id"]) not in (str, int, float) or len(custom_id) > MAX_CUSTOM_ID:
        message = f"The custom_id must be a string of at most {MAX_CUSTOM_ID} characters."
        return Problem("invalid_custom_id", message, number, "custom_id")
    if str(entry.get("method") or "POST").upper() != "POST":
        return Problem("invalid_method", f"The method is {quoted(entry['method'])}. Write POST.", number, "method")
    allowed = ENDPOINTS if endpoint is None else (endpoint,)
    if entry["url"] not in allowed:
        message = f"The url is {quoted(entry['url'])}. This batch takes {' or '.join(allowed)}."
        return Problem("invalid_url", message, number, "url")
    return Line(number, custom_id, entry["url"], entry["body"])
