"""A value must fit only one branch of a `oneOf`, so what is written for a branch has to miss all the others."""

from collections.abc import Iterator
from typing import Any

from prefixq_engine.errors import PromptError
from prefixq_engine.text.grammars.json_numbers import Range
from prefixq_engine.text.grammars.json_objects import Keys, Objects, has_other_keys
from prefixq_engine.text.grammars.json_strings import Strings
from prefixq_engine.text.grammars.schema_cases import VALUES_PER_STEP, Case, Cases, type_of
from prefixq_engine.text.grammars.schema_keywords import unenforceable
from prefixq_engine.text.grammars.schema_limits import Steps

DEEPEST_TAG = 8
"""How many objects deep the value may lie that tells two branches apart."""


class OneOf:
    """Its methods raise PromptError if they cannot show that a case misses the other branches."""

    def __init__(self, cases: Cases, strings: Strings, objects: Objects, steps: Steps) -> None:
        self._cases = cases
        self._strings = strings
        self._objects = objects
        self._steps = steps
        self._values: dict[tuple[Case, str], tuple[Case, ...]] = {}

    def check(self, case: Case, kind: str) -> None:
        """For the case's values of one type, other than `object`."""
        if not all(self._differ_in(kind, case, rival, 0) for rival in self._rivals(case, kind)):
            raise _overlap()

    def keys(self, case: Case) -> Keys:
        """For the case's objects. A tag is always written, also if it has a default: pydantic picks the class by it."""
        tags = [each.get("propertyName") if isinstance(each, dict) else each for each in case.all("discriminator")]
        always = {tag for tag in tags if isinstance(tag, str) and tag in case.names}
        never = set()
        for rival in self._rivals(case, "object"):
            if any(self._values_differ(case, rival, name, 0) for name in always) or self._objects_differ(
                case, rival, 0
            ):
                continue
            tag = next((name for name in case.names if self._is_tag(case, rival, name)), None)
            spare = next((name for name in rival.required if name not in case.required and name not in always), None)
            if tag is not None:
                always.add(tag)
            elif spare is not None:
                never.add(spare)
            else:
                raise _overlap()
        return Keys(frozenset(always), frozenset(never))

    def _rivals(self, case: Case, kind: str) -> Iterator[Case]:
        for chosen in case.chosen:
            for index, branch in enumerate(chosen.branches):
                self._steps.take(len(branch))
                if index != chosen.index:
                    yield from (rival for rival in branch if kind in rival.types)

    def _differ_in(self, kind: str, case: Case, rival: Case, depth: int) -> bool:
        """Whether no value of this type that is written for the case fits the rival."""
        if case.values is not None and rival.values is not None:
            self._steps.take(len(case.values) // VALUES_PER_STEP)
            return case.values.keys().isdisjoint(rival.values)
        listing, other = (rival, case) if case.values is None else (case, rival)
        if listing.values is not None:
            self._steps.take(len(listing.values) * (1 + len(other.parts)))
            return not any(type_of(value) == kind and self._allows(other, value) for value in listing.values.values())
        if kind in ("integer", "number"):
            self._steps.take(len(case.parts) + len(rival.parts))
            return Range.of(case).is_apart_from(Range.of(rival))
        return kind == "object" and depth < DEEPEST_TAG and self._objects_differ(case, rival, depth + 1)

    def _allows(self, case: Case, value: Any) -> bool:
        if isinstance(value, str):
            return self._strings.allows(case, value)
        return type(value) not in (int, float) or Range.of(case).holds(value)

    def _objects_differ(self, case: Case, rival: Case, depth: int) -> bool:
        for name in rival.required:
            if name not in case.names and not has_other_keys(case):
                return True
            if self._values_differ(case, rival, name, depth):
                return True
        return any(self._values_differ(case, rival, name, depth) for name in case.required)

    def _is_tag(self, case: Case, rival: Case, name: str) -> bool:
        return bool(self._cases_of(case, name)) and self._values_differ(case, rival, name, 0)

    def _values_differ(self, case: Case, rival: Case, name: str, depth: int) -> bool:
        ours = self._cases_of(case, name)
        theirs = self._cases_of(rival, name)
        self._steps.take(len(ours) * len(theirs))
        return all(
            self._differ_in(kind, first, second, depth)
            for first in ours
            for second in theirs
            for kind in sorted(first.types & second.types)
        )

    def _cases_of(self, case: Case, name: str) -> tuple[Case, ...]:
        if (case, name) not in self._values:
            self._values[case, name] = self._cases.of_all(self._objects.schemas_of(case, name))
        return self._values[case, name]


def _overlap() -> PromptError:
    fix = "Use 'anyOf', or give each branch a property with a 'const' of its own"
    return unenforceable("oneOf", "if a value may fit two of its branches", fix)
