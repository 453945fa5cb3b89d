"""The rules of one schema's grammar, and how text is written in Lark."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable

from prefixq_engine.errors import PromptError
from prefixq_engine.text.grammars.schema_limits import Steps, too_deep

NAME = re.compile(r"\br\d+\b")
REGEX_ESCAPES = {"/": "\\/", "\n": "\\n", "\\\n": "\\n", "\\": "\\\\"}
"""What cannot stand as it is between Lark's slashes."""
EMPTY = '""'
SEPARATOR = "/, ?/"
COLON = "/: ?/"
"""Free whitespace would let a model pad its answer until `max_tokens`."""
MOST_NESTED_RULES = 1536
"""llguidance follows one rule into the next by recursion."""


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def regex_literal(pattern: str) -> str:
    def escape(found: re.Match[str]) -> str:
        return REGEX_ESCAPES.get(found[0], found[0])

    escaped = re.sub(r"\\.|[/\n]|\\", escape, pattern, flags=re.DOTALL)
    return f"/(?:{escaped})/"


class Rules:
    """A rule has alternatives, each of which needs every rule that it names. A rule without any matches nothing.

    Users' text stands only in `terminal` and `embedded` rules, so it is never taken for a rule's name.
    """

    def __init__(self, steps: Steps) -> None:
        self._steps = steps
        self._alternatives: dict[str, list[str]] = {}
        self._leaves: dict[str, str] = {}
        """The name of each terminal and embedded grammar, by its text."""
        self._causes: dict[str, str] = {}

    def add(self, alternatives: Iterable[str] = ()) -> str:
        """Adds a rule, and returns its name."""
        name = f"r{len(self._alternatives)}"
        self._alternatives[name] = []
        self.extend(name, alternatives)
        return name

    def extend(self, name: str, alternatives: Iterable[str]) -> None:
        for alternative in alternatives:
            self._steps.take_text(alternative)
            self._alternatives[name].append(alternative)

    def impossible(self, cause: str) -> str:
        """Adds a rule that matches nothing. Its `cause` is reported if nothing can do without it."""
        name = self.add()
        self._causes[name] = cause
        return name

    def terminal(self, expression: str) -> str:
        return self._leaf("T", expression)

    def embedded(self, grammar: str) -> str:
        """Adds a `%json` or `%lark` block, and returns its name."""
        return self._leaf("e", grammar)

    def text(self, start: str) -> str:
        """The grammar, without the alternatives that can never be completed. Raises PromptError if none is left."""
        usable = self._usable()
        if start not in usable:
            raise PromptError(f"No answer can fit the schema: {self._cause(start, usable)}.", "invalid_schema")
        rules = {"start": [start]} | {name: usable[name] for name in _reachable(start, usable)}
        lines = [f"{name}: {expression}" for name, expression in _inlined(rules).items()]
        lines += [f"{name}: {text}" for text, name in self._leaves.items()]
        return "\n".join(lines)

    def _leaf(self, prefix: str, text: str) -> str:
        self._steps.take_text(text)
        return self._leaves.setdefault(text, f"{prefix}{len(self._leaves)}")

    def _usable(self) -> dict[str, list[str]]:
        """The rules that match some text, each with those of its alternatives that do."""
        missing: dict[tuple[str, str], set[str]] = {}
        waiting = defaultdict(list)
        for name, alternatives in self._alternatives.items():
            for alternative in alternatives:
                missing[name, alternative] = set(NAME.findall(alternative))
                for needed in missing[name, alternative]:
                    waiting[needed].append((name, alternative))

        complete = [name for (name, _), needed in missing.items() if not needed]
        while complete:
            found = complete.pop()
            for name, alternative in waiting.pop(found, []):
                missing[name, alternative].discard(found)
                if not missing[name, alternative]:
                    complete.append(name)

        usable = defaultdict(list)
        for (name, alternative), still_needed in missing.items():
            if not still_needed:
                usable[name].append(alternative)
        return dict(usable)

    def _cause(self, name: str, usable: dict[str, list[str]]) -> str:
        seen = set()
        while name not in seen and self._alternatives[name]:
            seen.add(name)
            name = next(needed for needed in NAME.findall(self._alternatives[name][0]) if needed not in usable)
        return self._causes.get(name, "a '$ref' leads back to itself without an end. Make that part optional")


def _reachable(start: str, rules: dict[str, list[str]]) -> list[str]:
    """The rules that `start` leads to, in the order in which llguidance visits them."""
    visited: dict[str, None] = {}
    path = [iter([start])]
    while path:
        name = next(path[-1], None)
        if name is None:
            path.pop()
        elif name not in visited:
            visited[name] = None
            path.append(iter(NAME.findall(" ".join(rules[name]))))
        if len(path) > MOST_NESTED_RULES:
            raise too_deep()
    return list(visited)


def _inlined(rules: dict[str, list[str]]) -> dict[str, str]:
    """Each rule's expression, with the rules that have one alternative and one use written in their place.

    llguidance follows at most 2,000 rules at a time, and a wide `anyOf` would need several for each branch.
    """
    uses = Counter(NAME.findall(" ".join(alternative for each in rules.values() for alternative in each)))
    inline: dict[str, str] = {}
    expressions = {}
    for name in reversed(rules):  # A rule with one use was reached after the rule that uses it.
        expression = NAME.sub(lambda found: inline.pop(found[0], found[0]), " | ".join(rules[name]))
        if uses[name] == 1 and len(rules[name]) == 1:
            inline[name] = expression
        else:
            expressions[name] = expression
    return expressions
