"""llguidance compiles a schema by recursion, and a stack overflow there would end the process."""

from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from prefixq_engine.errors import PromptError

MAX_DEPTH = 256
MAX_PATTERN = 4096
"""The time to compile a pattern can grow with the square of its length."""
MAX_ALL_PATTERNS = 16_384
DEFINITIONS = ("$defs", "definitions")


def pointed_at(reference: str, root: Mapping[str, Any]) -> Any:
    """None unless the reference is a JSON pointer to a part of `root`."""
    start, *keys = unquote(reference).split("/")
    target: Any = root if start == "#" else None
    for key in keys:
        items = {str(at): item for at, item in enumerate(target)} if isinstance(target, list) else target
        target = items.get(key.replace("~1", "/").replace("~0", "~")) if isinstance(items, dict) else None
    return target


def patterns(schema: Mapping[str, Any]) -> Iterator[str]:
    for _, part in _objects(schema):
        if isinstance(part.get("pattern"), str):
            yield part["pattern"]
        if isinstance(part.get("patternProperties"), dict):
            yield from part["patternProperties"]


def check_patterns(texts: set[str]) -> None:
    if max(map(len, texts), default=0) > MAX_PATTERN or sum(map(len, texts)) > MAX_ALL_PATTERNS:
        message = f"A 'pattern' may have {MAX_PATTERN:,} characters, and all together {MAX_ALL_PATTERNS:,}."
        raise PromptError(f"{message} Shorten them.", "invalid_schema")


def check_depth(schema: Mapping[str, Any]) -> None:
    links = list(references(schema))
    rebased = any(depth > 1 and isinstance(part.get("$id", part.get("id")), str) for depth, part in _objects(schema))
    if rebased or any(pointed_at(reference, schema) is None for reference in {name for _, name in links}):
        _check(sum(depth for depth, _ in links))  # Where they lead is unknown, so all may form one chain.
    else:
        _Chains(schema).visit("#")


class _Chains:
    """Tarjan's search for cycles. A chain may pass once through every member of a cycle before it leaves."""

    def __init__(self, root: Mapping[str, Any]) -> None:
        self._root = root
        self._open: list[str] = []
        self._links: dict[str, list[tuple[int, str]]] = {}
        self._longest: dict[str, int] = {}

    def visit(self, reference: str) -> int:
        """Returns the earliest place among the open references to which this one leads back."""
        if reference in self._longest:
            return len(self._open)
        if reference in self._links:
            return self._open.index(reference)
        target, place = pointed_at(reference, self._root), len(self._open)
        if target is self._root:
            target = {key: value for key, value in target.items() if key not in DEFINITIONS}
        self._open.append(reference)
        _check(place)
        self._links[reference] = list(references(target))
        earliest = place
        for _, name in self._links[reference]:
            earliest = min(earliest, self.visit(name))
        if earliest == place:
            cycle, self._open = self._open[place:], self._open[:place]
            inside = sum(max((depth for depth, _ in self._links[each]), default=0) for each in cycle)
            beyond = max((self._longest.get(name, 0) for each in cycle for _, name in self._links[each]), default=0)
            _check(inside + beyond)
            self._longest |= dict.fromkeys(cycle, inside + beyond)
        return earliest


def _check(depth: int) -> None:
    if depth > MAX_DEPTH:
        message = f"The schema is more than {MAX_DEPTH} levels deep once each '$ref' is followed. Flatten it."
        raise PromptError(message, "invalid_schema")


def references(schema: Any) -> Iterator[tuple[int, str]]:
    return ((depth, part["$ref"]) for depth, part in _objects(schema) if isinstance(part.get("$ref"), str))


def _objects(value: Any, depth: int = 1) -> Iterator[tuple[int, dict[str, Any]]]:
    if isinstance(value, dict):
        yield depth, value
    for child in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _objects(child, depth + 1)
