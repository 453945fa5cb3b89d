"""JSON as it crosses the service's edges.

As Python objects, a text can take 25 times its size. So a long text's values are counted before any is built.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

MAX_REQUEST_BYTES = 32 << 20
"""For one request: an HTTP body, or a line of a batch file."""
MAX_DEPTH = 64
MAX_VALUES = 10_000_000
"""Each takes a pointer, which is all that a repeated token id takes."""
MAX_OBJECTS = 500_000
"""The values that take memory of their own: objects, arrays, strings, keys, floats and distinct integers."""
BLOCK_CHARACTERS = 1 << 16

_ENCODER = json.JSONEncoder(separators=(",", ":"))


class TooManyValuesError(ValueError):
    """A text is beyond `MAX_VALUES` or `MAX_OBJECTS`. It may be valid JSON."""


@dataclass(frozen=True)
class Unparsed:
    """Stands for a body that has too many values to be built."""

    text: bytes
    reason: str


@dataclass(frozen=True)
class Size:
    values: int
    """Of every kind, without keys. An empty object or array counts twice."""
    objects: int
    """Objects, arrays, strings and keys."""


def parse_json(text: str) -> Any:
    """Parse JSON of bounded depth and size. Raises ValueError with a message that is fit for the user."""
    too_deep = f"it is nested more than {MAX_DEPTH} levels deep"
    try:
        value = json.loads(text) if len(text) <= MAX_OBJECTS else _parse_long(text)
    except RecursionError:
        raise ValueError(too_deep) from None
    except json.JSONDecodeError as error:
        raise ValueError(f"{error.msg.removesuffix(' at')} at character {error.pos + 1}") from None
    if _has_many_brackets(text) and _is_too_deep(value):
        raise ValueError(too_deep)
    return value


def measure(text: str) -> Size:
    """Count what parsing would build, in constant memory. The text need not be valid JSON."""
    quotes = 0
    commas = 0
    containers = 0
    for block in _without_escaped_quotes(text):
        parts = block.split('"')
        outside_strings = "".join(parts[quotes % 2 :: 2])
        quotes += len(parts) - 1
        commas += outside_strings.count(",")
        containers += outside_strings.count("[") + outside_strings.count("{")
    return Size(values=1 + commas + containers, objects=containers + quotes // 2)


def from_json(text: str) -> Any:
    """Read what `to_json` wrote. In a long text, equal integers share one object."""
    if len(text) <= MAX_OBJECTS:
        return json.loads(text)
    return json.loads(text, parse_int=_Numbers(room=len(text)).read_integer)


def to_json(value: Any) -> str:
    """Write plain ASCII, so that NUL, line separators and lone surrogates survive any database and line splitter."""
    return _ENCODER.encode(value)


class _Numbers:
    """The parser's hooks for one text. They raise TooManyValuesError if they would make more than `room` objects.

    They are Python code, so other threads get their turns during a long parse.
    """

    def __init__(self, room: int) -> None:
        self._room = room
        self._integers: dict[str, int] = {}

    def read_integer(self, digits: str) -> int:
        """Equal integers share one object."""
        if digits not in self._integers:
            self._take_room()
            self._integers[digits] = int(digits)
        return self._integers[digits]

    def read_float(self, digits: str) -> float:
        """Each counts: stored, `1e15` has 18 characters, and `from_json` makes an object of every one."""
        self._take_room()
        return float(digits)

    def _take_room(self) -> None:
        if not self._room:
            raise _too_many_objects()
        self._room -= 1


def _parse_long(text: str) -> Any:
    size = measure(text)
    if size.objects > MAX_OBJECTS:
        raise _too_many_objects()
    if size.values > MAX_VALUES:
        raise TooManyValuesError(f"it has more than {MAX_VALUES:,} values")
    numbers = _Numbers(room=MAX_OBJECTS - size.objects)
    return json.loads(text, parse_int=numbers.read_integer, parse_float=numbers.read_float)


def _too_many_objects() -> TooManyValuesError:
    return TooManyValuesError(
        f"it has more than {MAX_OBJECTS:,} objects, arrays, strings, floats and distinct integers"
    )


def _without_escaped_quotes(text: str) -> Iterator[str]:
    """Yield the text in blocks in which each quote opens or closes a string."""
    open_escape = ""
    for start in range(0, len(text), BLOCK_CHARACTERS):
        block = open_escape + text[start : start + BLOCK_CHARACTERS]
        block = block.replace("\\\\", "")
        open_escape = "\\" if block.endswith("\\") else ""
        yield block.replace('\\"', "")


def _has_many_brackets(text: str) -> bool:
    """Return whether a text could be too deep. `find` skips long strings many times faster than `count` does."""
    found = 0
    for bracket in "[{":
        position = text.find(bracket)
        while position >= 0 and found <= MAX_DEPTH:
            found += 1
            position = text.find(bracket, position + 1)
    return found > MAX_DEPTH


def _is_too_deep(value: Any) -> bool:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_DEPTH):
        level = [child for container in level for child in _nested_in(container)]
    return bool(level)


def _nested_in(container: dict[str, Any] | list[Any]) -> list[Any]:
    items = container.values() if isinstance(container, dict) else container
    return [item for item in items if type(item) is dict or type(item) is list]
