"""JSON arrays."""

import json
from collections.abc import Callable
from typing import Any

from prefixq_engine.text.grammars.json_numbers import Range
from prefixq_engine.text.grammars.json_strings import Strings
from prefixq_engine.text.grammars.lark_rules import EMPTY, SEPARATOR, Rules, literal
from prefixq_engine.text.grammars.schema_cases import Case, Cases
from prefixq_engine.text.grammars.schema_keywords import Schema, unenforceable

MOST_ITEMS = 1 << 20
"""No answer is that long, so a higher `maxItems` is cut to this."""
MOST_UNIQUE_VALUES = 64
"""A rule of llguidance can remember so many bits."""


class Arrays:
    """`value_rule` gives the rule of a value that fits some schemas."""

    def __init__(self, rules: Rules, cases: Cases, strings: Strings, value_rule: Callable[[list[Any]], str]) -> None:
        self._rules = rules
        self._cases = cases
        self._strings = strings
        self._value_rule = value_rule

    def rule(self, case: Case) -> str:
        """The rule of the case's arrays. A tuple gets no further items, unless the schema speaks of them."""
        shapes = [_shape(part) for part in case.parts]
        width = max((len(prefix) for prefix, _ in shapes), default=0)
        rest = [schema for _, schema in shapes if schema is not None]
        least, most = case.counts("Items")
        if most is None and width and not rest:
            most = max(width, least)
        if most is not None and most < least:
            return self._rules.impossible("its 'minItems' is above its 'maxItems'")
        if any(case.all("uniqueItems")) and (most is None or most > 1):
            return self._set(rest, width, least, most)

        width = width if most is None else min(width, most)
        firsts = []
        for index in range(width):
            schemas = [prefix[index] if index < len(prefix) else other for prefix, other in shapes]
            firsts.append(self._value_rule([schema for schema in schemas if schema is not None]))
        further = None if most is None else min(most - width, MOST_ITEMS)
        tail = self._repeated(rest, max(0, least - width), further, SEPARATOR if width else "")
        for index in reversed(range(least, width)):
            tail = self._rules.add([f"{SEPARATOR if index else ''} {firsts[index]} {tail}", EMPTY])
        needed = f" {SEPARATOR} ".join(firsts[:least])
        return self._rules.add([f'"[" {needed} {tail} "]"'])

    def _repeated(self, schemas: list[Any], least: int, most: int | None, before: str) -> str:
        if most == 0:
            return EMPTY
        some = f"{before} {separated(self._value_rule(schemas), least, most)}"
        return self._rules.add([some] if least else [some, EMPTY])

    def _set(self, schemas: list[Any], width: int, least: int, most: int | None) -> str:
        """Different values in any order. A bit of the rule's parameter marks each that has been written."""
        texts = self._listed_texts(schemas)
        if width or texts is None or len(texts) > MOST_UNIQUE_VALUES:
            raise unenforceable("uniqueItems", f"unless the items are an 'enum' of at most {MOST_UNIQUE_VALUES} values")
        most = len(texts) if most is None else min(most, len(texts))
        if most < least:
            return self._rules.impossible("its 'minItems' is above the number of values that 'uniqueItems' leaves")
        if not texts:
            return literal("[]")
        items = [f"{literal(text)} rest::set_bit({bit}) %if bit_clear({bit})" for bit, text in enumerate(texts)]
        lines = [
            'start: "[" item::0x0' + ("" if least else ' | "[" "]"'),
            f"item::_: {' | '.join(items)}",
            f'rest::_: "]" %if bit_count_ge(_, {least}) | {SEPARATOR} item::_ %if bit_count_lt(_, {most})',
        ]
        return self._rules.embedded("%lark {\n" + "\n".join(lines) + "\n}")

    def _listed_texts(self, schemas: list[Any]) -> list[str] | None:
        """The JSON texts of all the values that fit the schemas, if those list them."""
        texts: dict[str, None] = {}
        for case in self._cases.of_all(schemas):
            if case.values is None or case.chosen or len(texts) + len(case.values) > MOST_UNIQUE_VALUES:
                return None
            for value in case.values.values():
                if isinstance(value, str) and not self._strings.allows(case, value):
                    continue
                if type(value) in (int, float) and not Range.of(case).holds(value):
                    continue
                texts[json.dumps(value, ensure_ascii=False)] = None
        return list(texts)


def separated(item: str, least: int, most: int | None) -> str:
    """`least` to `most` of the item, but at least one, with separators between them."""
    if most == 1:
        return item
    return f"{item} ({SEPARATOR} {item}){{{max(least - 1, 0)},{'' if most is None else most - 1}}}"


def _shape(part: Schema) -> tuple[list[Any], Any]:
    """The schemas of an array's first items, and that of all further ones or None. Old drafts use other names."""
    if isinstance(part.get("items"), list):
        return part["items"], part.get("additionalItems")
    return part.get("prefixItems", []), part.get("items")
