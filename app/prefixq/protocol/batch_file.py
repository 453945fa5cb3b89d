"""Read a batch file: JSON Lines, a request a line. Streams, so a file of any size takes little memory."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any

from prefixq.protocol.errors import quoted
from prefixq.protocol.file_text import BROKEN_GZIP, decoded, is_wide, other_kind, start_of, unpacked
from prefixq.protocol.json_text import MAX_REQUEST_BYTES, parse_json
from prefixq.protocol.requests import ENDPOINTS

MAX_LINES = 2_000_000
MAX_CUSTOM_ID = 512
MAX_PROBLEMS = 100
TOO_LONG = f"The line is over {MAX_REQUEST_BYTES >> 20} MiB. Shorten it."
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
    for entry in read_objects(file):
        yield entry if isinstance(entry, Problem) else _request(*entry, endpoint)


def read_objects(file: IO[bytes]) -> Iterator[tuple[int, dict[str, Any]] | Problem]:
    """Each with its line's number. A problem that concerns the whole file is the last entry."""
    try:
        start = start_of(file := unpacked(file))
        if kind := other_kind(start):
            yield Problem("invalid_encoding", f"The file is {kind}.")
            return
        encoding = ("utf-16", "strict") if is_wide(start) else ("utf-8", "surrogateescape")
        # Only "\n" ends a line: U+2028 and its kin may stand unescaped inside a JSON string.
        with decoded(file, *encoding, newline="\n") as text:
            yield from _objects(text)
    except UnicodeError:
        yield Problem("invalid_encoding", "The file starts as UTF-16 but is damaged. Save it as UTF-8.")
    except BROKEN_GZIP:
        yield Problem("invalid_encoding", "The file starts as gzip but is damaged or cut off. Compress it again.")


def _objects(text: IO[str]) -> Iterator[tuple[int, dict[str, Any]] | Problem]:
    number, first = 0, True
    while line := text.readline(MAX_REQUEST_BYTES + 1):
        number, too_long = number + 1, len(line) > MAX_REQUEST_BYTES
        if not (line := line.removeprefix("\ufeff").strip()) and not too_long:  # Joined files have a BOM on any line.
            continue
        entry = Problem("line_too_long", TOO_LONG, number) if too_long else _object(number, line)
        if first and isinstance(entry, Problem) and (layout := _other_layout(line)):
            yield Problem("invalid_json_line", layout, number)
            return
        yield entry
        first = False
        if too_long:
            return


def _other_layout(first_line: str) -> str | None:
    if re.match(r"\[\s*(\{|$)", first_line):
        return "The file is a JSON array, not JSON Lines. Put each object on one line: jq -c '.[]' does that."
    if first_line == "{":
        return "The file is pretty-printed JSON, not JSON Lines. Put each object on one line: jq -c . does that."
    if "}\r{" in first_line:
        return "The file's lines end with a carriage return alone. Save it with LF or CRLF."
    return None


class Survey:
    """Checks a whole file before anything of it runs."""

    def __init__(self, file: IO[bytes], endpoint: str | None) -> None:
        self.problems: list[Problem] = []
        self.models: dict[str | None, int] = {}
        """The first few models named, with the line where each first appears."""
        self.endpoint = endpoint
        """If none was given, that of the first line."""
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
        self.endpoint = self.endpoint or line.url
        if (first := self._lines.setdefault(line.custom_id, line.number)) != line.number:
            message = f"The custom_id {quoted(line.custom_id)} is also on line {first}. Give each line its own."
            return Problem("duplicate_custom_id", message, line.number, "custom_id")
        if self.total > MAX_LINES:
            return Problem("too_many_lines", f"A batch holds at most {MAX_LINES:,} requests. Split it.", line.number)
        if isinstance(line.body, dict) and len(self.models) < MAX_PROBLEMS:
            model = line.body.get("model")
            self.models.setdefault(None if model is None else str(model), line.number)
        return None


def _object(number: int, text: str) -> tuple[int, dict[str, Any]] | Problem:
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
    return number, entry


def _request(number: int, entry: dict[str, Any], endpoint: str | None) -> Line | Problem:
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
