"""Reads a batch file: JSON Lines with a request on each line. It streams, so a file of any size takes little memory.

Every function takes a file that can seek, and reads it from its start.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import IO, Any

import msgspec
import xxhash

from prefixq.protocol import file_text
from prefixq.protocol.endpoints.registry import URLS, with_version
from prefixq.protocol.errors import quoted
from prefixq.protocol.json_text import MAX_OBJECTS, MAX_REQUEST_BYTES, TooManyValuesError, Unparsed, parse_json

MAX_LINES = 2_000_000
MAX_CUSTOM_ID = 512
MAX_PROBLEMS = 100
MAX_MODELS_NOTED = 100
MAX_MODEL_NAME = 1024


@dataclass(frozen=True)
class Line:
    """A well-formed line. Its `number` counts from 1."""

    number: int
    custom_id: str
    url: str
    body: Any
    """It is not checked here, since a bad body fails its own line and not the file. It may be `Unparsed`."""


@dataclass(frozen=True)
class JsonObject:
    """A line that holds a JSON object of any shape."""

    number: int
    fields: dict[str, Any]


@dataclass(frozen=True)
class Problem:
    """Why a file is refused, in the shape of OpenAI's BatchError."""

    code: str
    message: str
    line: int | None = None
    param: str | None = None


class _Envelope(msgspec.Struct):
    """The fields of a request's line, each as the JSON text that it is. Reading them builds none of their values."""

    custom_id: msgspec.Raw = msgspec.Raw(b"null")
    method: msgspec.Raw = msgspec.Raw(b"null")
    url: msgspec.Raw = msgspec.Raw(b"null")
    body: msgspec.Raw = msgspec.Raw(b"null")


OnLine = Callable[[int], None]
"""Is told the length of each line, also of a blank one, when the reader has let go of it and the next is asked for.

It may wait, or raise to stop reading.
"""


class _SeenIds:
    """The ids of a file's lines. Each takes 20 bytes, however long it is."""

    BUCKETS = 4096
    NUMBER_BYTES = 6

    def __init__(self) -> None:
        self.count = 0
        self._buckets: dict[int, bytearray] = defaultdict(bytearray)
        """Each holds the hashes of its ids, with a line's number behind every one."""

    def add(self, line: Line) -> int:
        """Returns the number of the first line that had this line's id."""
        digest = xxhash.xxh3_128_digest(line.custom_id.encode(errors="surrogatepass"))
        bucket = self._buckets[int.from_bytes(digest[:2]) % self.BUCKETS]
        key = digest[2:]
        found = bucket.find(key)
        if found >= 0:
            number_start = found + len(key)
            return int.from_bytes(bucket[number_start : number_start + self.NUMBER_BYTES])
        bucket.extend(key + line.number.to_bytes(self.NUMBER_BYTES))
        self.count += 1
        return line.number


class Survey:
    """Checks a whole file before any of it runs. The file is a valid batch file if `problems` is empty."""

    def __init__(self, file: IO[bytes], endpoint: str | None, on_line: OnLine | None = None) -> None:
        self.problems: list[Problem] = []
        self.models: dict[str | None, int] = {}
        """The first models that the lines name, each with the line where it first appears."""
        self.endpoint = endpoint
        """If none was given, that of the first line."""
        self._ids = _SeenIds()
        for entry in read_lines(file, endpoint, on_line):
            if isinstance(entry, Problem):
                self.problems.append(entry)
            else:
                self._add(entry)
            del entry  # `on_line` may wait long.
            if len(self.problems) == MAX_PROBLEMS or self.total > MAX_LINES:
                break
        if not self.total and not self.problems:
            self.problems.append(Problem("empty_file", "The file holds no requests. Write one JSON object a line."))

    @property
    def total(self) -> int:
        """The number of well-formed lines with distinct ids."""
        return self._ids.count

    def _add(self, line: Line) -> None:
        self.endpoint = self.endpoint or line.url
        first_line = self._ids.add(line)
        if first_line != line.number:
            message = f"The custom_id {quoted(line.custom_id)} is also on line {first_line}. Give each line its own."
            self.problems.append(Problem("duplicate_custom_id", message, line.number, "custom_id"))
        elif self.total > MAX_LINES:
            message = f"A batch holds at most {MAX_LINES:,} requests. Split it."
            self.problems.append(Problem("too_many_lines", message, line.number))
        elif isinstance(line.body, dict) and len(self.models) < MAX_MODELS_NOTED:
            model = line.body.get("model")
            name = model[:MAX_MODEL_NAME] if isinstance(model, str) else quoted(model)
            self.models.setdefault(None if model is None else name, line.number)


def read_lines(
    file: IO[bytes], endpoint: str | None, on_line: OnLine | None = None, skip: int = 0
) -> Iterator[Line | Problem]:
    """Yields a request or a problem for each line that is not blank. With an `endpoint`, every line must name it.

    The first `skip` of them are left out, and not parsed.
    """
    # Unlike a loop's variable, `map` holds no entry while the next is read.
    yield from map(partial(_as_request, endpoint=endpoint), read_objects(file, _parse_request, on_line, skip))


def valid_lines(file: IO[bytes]) -> Iterator[Line]:
    """Yields the requests of a file in which a `Survey` has found no problem."""
    return (entry for entry in read_lines(file, None) if isinstance(entry, Line))


def read_objects(
    file: IO[bytes], parse: Callable[[str], Any] = parse_json, on_line: OnLine | None = None, skip: int = 0
) -> Iterator[JsonObject | Problem]:
    """Yields an object or a problem for each line that is not blank. A problem of the whole file is the last entry."""
    try:
        unsupported = file_text.unsupported_format(file)
        if unsupported:
            yield Problem("invalid_encoding", f"The file is {unsupported}.")
            return
        encoding = file_text.marked_encoding(file) or file_text.UTF_8
        # In UTF-8, a damaged line is reported by its number. In UTF-16, nothing after the damage can be trusted.
        errors = "strict" if encoding == file_text.UTF_16 else "surrogateescape"
        # Only "\n" ends a line: U+2028 and the like may stand unescaped inside a JSON string.
        with file_text.open_text(file, encoding, errors=errors, newline="\n") as text:
            yield from _objects(text, parse, on_line, skip)
    except UnicodeError:
        yield Problem("invalid_encoding", "The file starts as UTF-16 but is damaged. Save it as UTF-8.")
    except file_text.BROKEN_GZIP:
        yield Problem("invalid_encoding", "The file starts as gzip but is damaged or cut off. Compress it again.")


def _objects(
    text: IO[str], parse: Callable[[str], Any], on_line: OnLine | None, skip: int
) -> Iterator[JsonObject | Problem]:
    is_first = not skip
    number = 0
    while line := text.readline(MAX_REQUEST_BYTES + 1):
        number += 1
        length = len(line)
        too_long = length > MAX_REQUEST_BYTES
        line = line.removeprefix("\ufeff")  # Files that were joined have a byte order mark on any line.
        line = line.strip()
        entry: JsonObject | Problem | None = None
        if too_long:
            entry = Problem("line_too_long", f"The line is over {MAX_REQUEST_BYTES >> 20} MiB. Shorten it.", number)
        elif line and skip:
            skip -= 1
        elif line:
            entry = _as_object(number, line, parse)
        if is_first and isinstance(entry, Problem):
            layout = _explain_layout(line)
            if layout:
                yield Problem("invalid_json_line", layout, number)
                return
        del line  # It may take 128 MiB, which the caller needs for its own work.
        if entry is not None:
            is_first = False
            yield entry
        del entry
        if too_long:
            return
        if on_line:
            on_line(length)


def _explain_layout(first_line: str) -> str | None:
    """Returns a message if the first line shows that the file is JSON, but not laid out as JSON Lines."""
    if re.match(r"\[\s*(\{|$)", first_line):
        return "The file is a JSON array, not JSON Lines. Put each object on one line: jq -c '.[]' does that."
    if first_line == "{":
        return "The file is pretty-printed JSON, not JSON Lines. Put each object on one line: jq -c . does that."
    if "}\r{" in first_line:
        return "The file's lines end with a carriage return alone. Save it with LF or CRLF."
    return None


def _parse_request(line: str) -> Any:
    """Parses as `parse_json` does, but a line with too many values keeps its id and url and gets an `Unparsed` body."""
    try:
        return parse_json(line)
    except TooManyValuesError as error:
        reason = str(error)
    try:
        envelope = msgspec.json.decode(line.encode(), type=_Envelope)
    except (msgspec.DecodeError, RecursionError):
        raise TooManyValuesError(reason) from None
    fields = {name: parse_json(bytes(getattr(envelope, name)).decode()) for name in ("custom_id", "method", "url")}
    body = bytes(envelope.body)
    # If the excess is in a field that means nothing here, the body is read like any other.
    return fields | {"body": parse_json(body.decode()) if len(body) <= MAX_OBJECTS else Unparsed(body, reason)}


def _as_object(number: int, line: str, parse: Callable[[str], Any]) -> JsonObject | Problem:
    if not line.isascii() and file_text.UNDECODED.search(line):
        return Problem("invalid_encoding", "The line is not valid UTF-8. Save the file as UTF-8.", number)
    try:
        value = parse(line)
    except TooManyValuesError as error:
        return Problem("too_many_values", f"The line is too large: {error}. Shorten it.", number)
    except ValueError as error:
        message = f"The line is not valid JSON: {error}. Write each request as one JSON object on one line."
        return Problem("invalid_json_line", message, number)
    if not isinstance(value, dict):
        message = "The line is not a JSON object. Write each request as an object on its own line, without [ ]."
        return Problem("invalid_json_line", message, number)
    return JsonObject(number, value)


def _as_request(entry: JsonObject | Problem, endpoint: str | None) -> Line | Problem:
    if isinstance(entry, Problem):
        return entry
    number = entry.number
    fields = entry.fields
    for name in ("custom_id", "url", "body"):
        if fields.get(name) is None:
            message = f"The line has no '{name}'. Each needs custom_id, method, url and body."
            return Problem("missing_required_parameter", message, number, name)
    custom_id = fields["custom_id"]
    if type(custom_id) not in (str, int, float) or len(str(custom_id)) > MAX_CUSTOM_ID:
        message = f"The custom_id must be a string of at most {MAX_CUSTOM_ID} characters."
        return Problem("invalid_custom_id", message, number, "custom_id")
    method = fields.get("method") or "POST"
    if not isinstance(method, str) or not re.fullmatch("POST", method, re.IGNORECASE):
        return Problem("invalid_method", f"The method is {quoted(method)}. Write POST.", number, "method")
    allowed = URLS if endpoint is None else (endpoint,)
    url = with_version(fields["url"])
    if url not in allowed:
        message = f"The url is {quoted(fields['url'])}. This batch takes {' or '.join(allowed)}."
        return Problem("invalid_url", message, number, "url")
    return Line(number=number, custom_id=str(custom_id), url=url, body=fields["body"])
