"""Refuse schemas that are too deep, too large or too slow to compile.

llguidance compiles a grammar by recursion, and a stack overflow there would end the process.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

from prefixq_engine.errors import PromptError

MAX_DEPTH = 256
MAX_PATTERN = 4096
"""The time to compile a pattern can grow with the square of its length."""
MAX_ALL_PATTERNS = 16_384
MAX_SCHEMA_VALUES = 100_000
MAX_SCHEMA_CONTAINERS = 20_000
MAX_GRAMMAR = 4 << 20
"""In characters. llguidance has limits too, but builds all of a grammar before it applies them."""
MAX_STEPS = 500_000
"""Of compiling. A small schema can take many, since each `anyOf` within an `allOf` multiplies its cases."""
CHARACTERS_PER_STEP = 16
MAX_DIGITS = 20
"""Before a number's point, and after it. That is enough for any 64-bit integer, and for all that a float keeps."""
DEFINITIONS = ("$defs", "definitions")


def pointed_at(reference: str, root: Mapping[str, Any]) -> Any:
    """The part of `root` that a JSON pointer names. None for any other reference."""
    start, *keys = unquote(reference).split("/")
    if start != "#":
        return None
    target: Any = root
    for key in keys:
        if isinstance(target, list):
            target = {str(index): item for index, item in enumerate(target)}
        if not isinstance(target, dict):
            return None
        target = target.get(key.replace("~1", "/").replace("~0", "~"))
    return target


def references(schema: Any) -> Iterator[tuple[int, str]]:
    """Each `$ref` in the schema, after the depth at which it stands."""
    for depth, part in _objects(schema):
        if isinstance(part.get("$ref"), str):
            yield depth, part["$ref"]


@dataclass(frozen=True)
class SchemaSize:
    """The size of one schema, or the sum of several. Raises PromptError if that is too much to compile."""

    values: int = 0
    containers: int = 0
    patterns: frozenset[str] = frozenset()

    def __post_init__(self) -> None:
        _check_values(self.values, self.containers)
        lengths = [len(text) for text in self.patterns]
        if max(lengths, default=0) > MAX_PATTERN or sum(lengths) > MAX_ALL_PATTERNS:
            message = f"A 'pattern' may have {MAX_PATTERN:,} characters, and all together {MAX_ALL_PATTERNS:,}."
            raise PromptError(f"{message} Shorten them.", "invalid_schema")

    @classmethod
    def of(cls, schema: Mapping[str, Any]) -> "SchemaSize":
        values = 1
        containers: list[Any] = [schema]
        for container in containers:
            children = container.values() if isinstance(container, dict) else container
            values += len(children)
            _check_values(values, len(containers))
            containers += [child for child in children if isinstance(child, dict | list)]
        return cls(values, len(containers), frozenset(_patterns(schema)))

    def __add__(self, other: "SchemaSize") -> "SchemaSize":
        return SchemaSize(
            self.values + other.values, self.containers + other.containers, self.patterns | other.patterns
        )


def _check_values(values: int, containers: int) -> None:
    if values > MAX_SCHEMA_VALUES or containers > MAX_SCHEMA_CONTAINERS:
        limits = f"{MAX_SCHEMA_VALUES:,} JSON values, of which {MAX_SCHEMA_CONTAINERS:,} may be objects and arrays"
        raise PromptError(f"The schemas may have {limits}. Shorten them.", "invalid_schema")


def _patterns(schema: Mapping[str, Any]) -> Iterator[str]:
    """Each regular expression in the schema."""
    for _, part in _objects(schema):
        if isinstance(part.get("pattern"), str):
            yield part["pattern"]
        if isinstance(part.get("patternProperties"), dict):
            yield from part["patternProperties"]


def check_characters(count: int) -> None:
    """Raises PromptError if a request's choices and schemas have too many."""
    if count > MAX_GRAMMAR:
        message = f"The choices and schemas may have {MAX_GRAMMAR:,} characters in all. Shorten them."
        raise PromptError(message, "invalid_schema")


class Steps:
    """Counts the work of compiling, and raises PromptError once it is too much."""

    def __init__(self) -> None:
        self.taken = 0

    def take_text(self, text: str) -> None:
        self.take(1 + len(text) // CHARACTERS_PER_STEP)

    def take(self, count: int) -> None:
        self.taken += count
        if self.taken > MAX_STEPS:
            message = f"The schemas take more than {MAX_STEPS:,} steps to compile."
            raise PromptError(f"{message} Shorten them, or combine fewer 'anyOf' and 'oneOf'.", "invalid_schema")


def too_deep() -> PromptError:
    message = f"The schema is more than {MAX_DEPTH} levels deep once each '$ref' is followed. Flatten it."
    return PromptError(message, "invalid_schema")


def check_depth(schema: Mapping[str, Any]) -> None:
    """Raises PromptError if following the schema's references could lead deeper than `MAX_DEPTH`."""
    links = list(references(schema))
    targets = {reference for _, reference in links}
    if _has_inner_id(schema) or any(pointed_at(reference, schema) is None for reference in targets):
        _check(sum(depth for depth, _ in links))  # Where they lead is unknown, so all may form one chain.
    else:
        _Chains(schema).visit("#")


def _has_inner_id(schema: Mapping[str, Any]) -> bool:
    """An `$id` below the top changes what the references under it mean."""
    return any(depth > 1 and isinstance(part.get("$id", part.get("id")), str) for depth, part in _objects(schema))


class _Chains:
    """Bounds the depth of every chain of references, with Tarjan's search for cycles.

    A chain may pass once through every member of a cycle before it leaves.
    """

    def __init__(self, root: Mapping[str, Any]) -> None:
        self._root = root
        self._stack: list[str] = []
        """The visited references whose cycle is not complete yet."""
        self._links: dict[str, list[tuple[int, str]]] = {}
        """For each visited reference, the `references` in its target."""
        self._depths: dict[str, int] = {}
        """For each finished reference, the depth of the deepest chain from it."""

    def visit(self, reference: str) -> int:
        """Returns the earliest place on the stack to which this reference leads back."""
        if reference in self._depths:
            return len(self._stack)
        if reference in self._links:
            return self._stack.index(reference)
        target = pointed_at(reference, self._root)
        if target is self._root:  # Definitions count only where they are used.
            target = {key: value for key, value in target.items() if key not in DEFINITIONS}
        place = len(self._stack)
        _check(place)
        self._stack.append(reference)
        self._links[reference] = list(references(target))
        earliest = place
        for _, linked in self._links[reference]:
            earliest = min(earliest, self.visit(linked))
        if earliest == place:
            self._finish(self._stack[place:])
            del self._stack[place:]
        return earliest

    def _finish(self, cycle: list[str]) -> None:
        inside = 0
        beyond = 0
        for member in cycle:
            links = self._links[member]
            inside += max((depth for depth, _ in links), default=0)
            for _, linked in links:
                beyond = max(beyond, self._depths.get(linked, 0))
        _check(inside + beyond)
        self._depths |= dict.fromkeys(cycle, inside + beyond)


def _check(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise too_deep()


def _objects(value: Any, depth: int = 1) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each JSON object in the value, itself included, after its depth."""
    if isinstance(value, dict):
        yield depth, value
        for child in value.values():
            yield from _objects(child, depth + 1)
    elif isinstance(value, list):
        for child in value:
            yield from _objects(child, depth + 1)
