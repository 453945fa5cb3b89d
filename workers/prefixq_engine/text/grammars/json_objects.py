"""JSON objects. One with `properties` gets no other keys, unless the schema opens it."""

import itertools
import json
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from prefixq_engine.text.grammars.json_arrays import MOST_ITEMS, separated
from prefixq_engine.text.grammars.json_strings import ATOM, Strings
from prefixq_engine.text.grammars.lark_rules import COLON, EMPTY, SEPARATOR, Rules, literal, regex_literal
from prefixq_engine.text.grammars.schema_cases import VALUES_PER_STEP, Case, Cases
from prefixq_engine.text.grammars.schema_keywords import Schema, unenforceable
from prefixq_engine.text.grammars.schema_limits import CHARACTERS_PER_STEP, Steps

KEY_TEXT = r'/(?:[^"\\\x00-\x1F\x7F]|\\["\\bfnrt])*/'
"""It has no `\\u` escapes, with which a declared key could be spelt a second time."""
PLAIN_KEY_TEXT = r"/[ !#-\[\]-~]*/"
"""ASCII without escapes, which all readings of a pattern agree on."""


@dataclass(frozen=True)
class Keys:
    """What a `oneOf` asks of an object's keys, so that it fits no other branch."""

    always: frozenset[str] = frozenset()
    never: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Member:
    expression: str
    is_required: bool


class Objects:
    """`value_rule` gives the rule of a value that fits some schemas."""

    def __init__(
        self, rules: Rules, cases: Cases, strings: Strings, steps: Steps, value_rule: Callable[[list[Any]], str]
    ) -> None:
        self._rules = rules
        self._cases = cases
        self._strings = strings
        self._steps = steps
        self._value_rule = value_rule
        self._subsets: dict[tuple[tuple[Member, ...], int, int], str] = {}

    def rule(self, case: Case, keys: Keys) -> str:
        key_cases = [each for each in self._cases.of_all(case.all("propertyNames")) if "string" in each.types]
        names = dict(case.names)
        if _is_open(case) or case.all("patternProperties"):
            listed = [value for each in key_cases for value in (each.values or {}).values()]
            names |= dict.fromkeys(value for value in listed if isinstance(value, str))
        members = []
        for name in names:
            is_required = name in case.required or name in keys.always
            if name not in keys.never and self._is_allowed(name, case, key_cases):
                members.append(Member(f"{self._key(name)} {COLON} {self._value(case, name)}", is_required))
            elif is_required:
                return self._rules.impossible(f"'propertyNames' or 'oneOf' forbids the required key {name[:100]!r}")
        free_cases = [each for each in key_cases if each.values is None]
        others = self._other_members(case, free_cases, [*names, *sorted(keys.never)])
        return self._rules.add(f'"{{" {body} "}}"' for body in self._bodies(case, tuple(members), others))

    def schemas_of(self, case: Case, name: str) -> list[Any]:
        """All the schemas that the value of this key must fit."""
        self._steps.take(len(case.parts))
        schemas = []
        for part in case.parts:
            own = [part["properties"][name]] if name in part.get("properties", {}) else []
            for pattern, schema in part.get("patternProperties", {}).items():
                self._steps.take(1)
                if self._strings.matches(pattern, name):
                    own.append(schema)
            schemas += own or [part.get("additionalProperties", True)]
        return schemas

    def _value(self, case: Case, name: str) -> str:
        schemas = self.schemas_of(case, name)
        if any(schema is False for schema in schemas):
            return self._rules.impossible(f"the required key {name[:100]!r} is not among the allowed 'properties'")
        return self._value_rule(schemas)

    def _key(self, name: str) -> str:
        return self._rules.terminal(literal(json.dumps(name, ensure_ascii=False)))

    def _is_allowed(self, name: str, case: Case, key_cases: list[Case]) -> bool:
        if not case.all("propertyNames"):
            return True
        self._steps.take(len(key_cases))
        if any(each.chosen for each in key_cases):
            raise unenforceable("propertyNames", "with a 'oneOf'")
        return any(self._strings.allows(each, name) for each in key_cases)

    def _other_members(self, case: Case, key_cases: list[Case], taken: list[str]) -> list[str]:
        """The members whose keys are not among the `taken` ones."""
        if any(each.chosen for each in key_cases):
            raise unenforceable("propertyNames", "with a 'oneOf'")
        patterns = list(dict.fromkeys(pattern for each in case.all("patternProperties") for pattern in each))
        if any(itertools.starmap(self._strings.may_overlap, itertools.combinations(patterns, 2))):
            raise unenforceable("patternProperties", "if a key may match two patterns", "Make them exclude each other")
        members = []
        for key_case in key_cases:
            for pattern in patterns:
                key = self._matching_key(key_case, pattern, taken)
                value = self._value_rule([_schema_of_pattern(part, pattern) for part in case.parts])
                members.append(f"{key} {COLON} {value}")
            if _is_open(case):
                key = self._other_key(key_case, patterns, taken)
                members.append(f"{key} {COLON} {self._value_rule(case.all('additionalProperties'))}")
        return members

    def _matching_key(self, key_case: Case, pattern: str, taken: list[str]) -> str:
        self._steps.take(len(taken))
        clashing = [name for name in taken if self._strings.matches(pattern, name)]
        self._steps.take(sum(len(name) ** 2 for name in clashing) // CHARACTERS_PER_STEP)
        return self._strings.rule(key_case, [pattern, *map(_other_than, clashing)])

    def _other_key(self, key_case: Case, patterns: list[str], taken: list[str]) -> str:
        if not taken and not patterns:
            return self._strings.rule(key_case)
        if any(map(key_case.all, ("pattern", "format", "minLength", "maxLength"))):
            raise unenforceable("propertyNames", "on further keys beside 'properties' or 'patternProperties'")
        excluded = [literal(json.dumps(name, ensure_ascii=False)[1:-1]) for name in taken]
        excluded += [regex_literal(_containing(pattern)) for pattern in patterns]
        text = PLAIN_KEY_TEXT if patterns else KEY_TEXT
        return self._rules.terminal(f'"\\"" ({text} & ~({" | ".join(excluded)})) "\\""')

    def _bodies(self, case: Case, members: tuple[Member, ...], others: list[str]) -> Iterable[str]:
        """The alternatives for what stands between the braces."""
        least, most = case.counts("Properties")
        required = sum(member.is_required for member in members)
        if (most is not None and most < max(least, required)) or (least > len(members) and not others):
            return [self._rules.impossible("it cannot have as many keys as 'minProperties' and 'maxProperties' ask")]
        if not others or most == required:
            bodies = [self._subset(members, least, len(members) if most is None else most)]
            return bodies if least or required else [*bodies, EMPTY]

        if required < len(members) and (least > max(required, 1) or most is not None):
            keyword = "minProperties" if most is None else "maxProperties"
            raise unenforceable(keyword, "on an open object with optional 'properties'", "Require them, or remove it")
        further = None if most is None else min(most - required, MOST_ITEMS)
        rest = separated(self._rules.add(others), least - required, further)
        declared = self._subset(members, 1, len(members))
        tails = [f"{SEPARATOR} {rest}"] if least > max(required, 1) else [f"{SEPARATOR} {rest}", EMPTY]
        bodies = [f"{declared} {self._rules.add(tails)}"]
        if not required:
            bodies += [rest] if least else [rest, EMPTY]
        return bodies

    def _subset(self, members: tuple[Member, ...], least: int, most: int) -> str:
        """The rule of `least` to `most` of the members, but at least one, in their order.

        It halves them, since a chain of rules as long as the object would be too deep for llguidance.
        """
        self._steps.take(1 + len(members) // VALUES_PER_STEP)
        required = sum(member.is_required for member in members)
        least = max(least, required, 1)
        most = min(most, len(members))
        if (members, least, most) not in self._subsets:
            if least > most:
                alternatives = []
            elif least == len(members):
                alternatives = [f" {SEPARATOR} ".join(member.expression for member in members)]
            else:
                alternatives = self._halves(
                    members, least, most, is_free=(least, most) == (max(required, 1), len(members))
                )
            self._subsets[members, least, most] = self._rules.add(alternatives)
        return self._subsets[members, least, most]

    def _halves(self, members: tuple[Member, ...], least: int, most: int, *, is_free: bool) -> list[str]:
        left = members[: len(members) // 2]
        right = members[len(left) :]
        may_skip_right = not any(member.is_required for member in right)
        counts = [(1, len(left))] if is_free else [(count, count) for count in range(1, min(most, len(left)) + 1)]
        alternatives = []
        for fewest, count in counts:
            still_needed = 0 if is_free else least - count
            tails = [f"{SEPARATOR} {self._subset(right, still_needed, most - count)}"]
            if may_skip_right and still_needed <= 0:
                tails.append(EMPTY)
            alternatives.append(f"{self._subset(left, fewest, count)} {self._rules.add(tails)}")
        if not any(member.is_required for member in left):
            alternatives.append(self._subset(right, least, most))
        return alternatives


def has_other_keys(case: Case) -> bool:
    """Whether the case's objects may be written with keys that it does not name."""
    return _is_open(case) or any(case.all("patternProperties"))


def _is_open(case: Case) -> bool:
    """Whether keys may be written that are neither named nor match a pattern."""
    additional = case.all("additionalProperties")
    if additional:
        return not any(schema is False for schema in additional)
    if any(case.all("patternProperties")):
        return False
    least, _ = case.counts("Properties")
    return not case.all("properties") or least > len(case.names)


def _schema_of_pattern(part: Schema, pattern: str) -> Any:
    return part.get("patternProperties", {}).get(pattern, part.get("additionalProperties", True))


def _other_than(name: str) -> str:
    """A pattern for every text but this one."""
    codes = [f"\\x{{{ord(character):x}}}" for character in name]
    differing = [f"{''.join(codes[:index])}(?:[^{code}].*)?" for index, code in enumerate(codes)]
    return f"^(?s:{'|'.join([*differing, ''.join(codes) + '.+'])})$"


def _containing(pattern: str) -> str:
    """A regex for whole texts, which matches at least those in which the pattern is found."""
    alternatives: list[list[str]] = [[]]
    depth = 0
    for atom in re.findall(ATOM, pattern, re.DOTALL):
        depth += (atom == "(") - (atom == ")")
        if atom == "|" and depth == 0:
            alternatives.append([])
        else:
            alternatives[-1].append(atom)
    regexes = []
    for atoms in alternatives:
        before = "" if atoms[:1] == ["^"] else ".*"
        after = "" if atoms[-1:] == ["$"] else ".*"
        regexes.append(before + "".join(atom for atom in atoms if atom not in ("^", "$")) + after)
    return "|".join(regexes)
