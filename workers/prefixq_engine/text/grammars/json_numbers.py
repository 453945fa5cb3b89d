"""JSON numbers with a bounded count of digits. Those of llguidance may run on for ever."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction

from prefixq_engine.text.grammars.lark_rules import Rules, regex_literal
from prefixq_engine.text.grammars.schema_cases import Case
from prefixq_engine.text.grammars.schema_keywords import unenforceable
from prefixq_engine.text.grammars.schema_limits import MAX_DIGITS

EXPONENT = "(?:[eE][+-]?[0-9]{1,2})?"
EXACT_DIGITS = 15
"""A float keeps so many. A longer multiple would be none once it is parsed."""
NO_NUMBER = "no number lies between its 'minimum' and 'maximum' and fits its 'type' and 'multipleOf'"


@dataclass(frozen=True)
class Range:
    """The numbers of a case. Both ends are included, and hold also once a number is rounded to a float."""

    low: Fraction | None
    high: Fraction | None
    step: Fraction | None
    """All the numbers are multiples of this."""
    places: int
    """How many digits may follow the point."""

    @classmethod
    def of(cls, case: Case) -> "Range":
        steps = [_exact(step) for step in case.all("multipleOf")]
        if "number" not in case.types:
            steps.append(Fraction(1))
        step = None
        if steps:
            numerator = math.lcm(*(each.numerator for each in steps))
            step = Fraction(numerator, math.gcd(*(each.denominator for each in steps)))
        is_whole = step is not None and step.denominator == 1
        lows = list(_bounds(case, "minimum", "exclusiveMinimum", 1, is_whole))
        highs = list(_bounds(case, "maximum", "exclusiveMaximum", -1, is_whole))
        places = MAX_DIGITS + _most_leading_zeros(case) if step is None else _places(step)
        return cls(max(lows, default=None), min(highs, default=None), step, places)

    def holds(self, value: float) -> bool:
        if isinstance(value, float) and not math.isfinite(value):
            return False
        number = _exact(value)
        is_multiple = self.step is None or number % self.step == 0
        return is_multiple and not (_is_above(self.low, number) or _is_above(number, self.high))

    def is_apart_from(self, other: "Range") -> bool:
        return _is_above(self.low, other.high) or _is_above(other.low, self.high)


def number_rule(case: Case, rules: Rules) -> str:
    """The rule of the numbers of a case that lists no values."""
    numbers = Range.of(case)
    scale = 10**numbers.places
    step = 1 if numbers.step is None else int(numbers.step * scale)
    digits = MAX_DIGITS + numbers.places if step == 1 else EXACT_DIGITS
    ends = [abs(end) for end in (numbers.low, numbers.high) if end is not None]
    largest = 10 ** max([digits, *(len(str(int(end * scale))) + 1 for end in ends)]) - 1
    if step > 1:
        largest = min(largest, 2**53)
    low = -largest if numbers.low is None else max(-largest, math.ceil(numbers.low * scale))
    high = largest if numbers.high is None else min(largest, math.floor(numbers.high * scale))
    low += -low % step
    high -= high % step
    if low > high:
        return rules.impossible(NO_NUMBER)
    if step > 1:
        return rules.embedded(_multiples(low, high, step, scale))

    # An exponent is allowed only where it cannot lead out of the range.
    alternatives = []
    if high >= 0:
        is_free = numbers.step is None and numbers.high is None and low <= 1
        alternatives.append(_digits(max(low, 0), high, numbers.places) + (EXPONENT if is_free else ""))
    if low < 0:
        is_free = numbers.step is None and numbers.low is None and high >= -1
        alternatives.append("-" + _digits(max(-high, 0), -low, numbers.places) + (EXPONENT if is_free else ""))
    return rules.terminal(regex_literal("|".join(alternatives)))


def _multiples(low: int, high: int, step: int, scale: int) -> str:
    """llguidance follows the remainder of a division in 32 bits, and allows no more places than the step has."""
    if step * scale * 10 >= 2**32:
        raise unenforceable("multipleOf", "with so many digits", "Use a shorter number, or a power of ten")
    kind = "integer" if scale == 1 else "number"
    schema = {"type": kind, "minimum": low / scale, "maximum": high / scale, "multipleOf": step / scale}
    return f"%json {json.dumps(schema | {'x-guidance': {'whitespace_flexible': False}})}"


def _digits(low: int, high: int, places: int) -> str:
    """A regex for the numbers from `low` to `high`, which are not negative and count units of the last place.

    It goes through the range in blocks. A block has fixed first digits, then a class of digits, then `free` digits.
    """
    fraction = rf"(?:\.[0-9]{{1,{places}}})?" if places else ""
    blocks = []
    while low <= high:
        count = high - low + 1
        zeros = len(str(low)) - len(str(low).rstrip("0")) if low else places
        free = min(zeros, len(str(count)) - 1)
        fixed, first = divmod(low // 10**free, 10)
        last = min(9, first + count // 10**free - 1)
        low += (last - first + 1) * 10**free
        if free < places:
            blocks.append(_block_in_fraction(fixed, first, last, free, places))
        elif (fixed, first, last) == (0, 1, 9):  # All the numbers of one length, and perhaps those of the next.
            longest = len(str(high + 1)) - 2
            low = 10 ** (longest + 1)
            blocks.append(f"[1-9][0-9]{{{free - places},{longest - places}}}{fraction}")
        else:
            blocks.append(f"{fixed or ''}[{first}-{last}][0-9]{{{free - places}}}{fraction}")
    return f"(?:{'|'.join(blocks)})"


def _block_in_fraction(fixed: int, first: int, last: int, free: int, places: int) -> str:
    fixed_places = places - free - 1
    text = str(fixed).zfill(fixed_places + 1)
    whole = text[: len(text) - fixed_places]
    decimals = text[len(whole) :]
    block = rf"{whole}\.{decimals}[{first}-{last}][0-9]{{0,{free}}}"
    if first > 0:
        return block
    # The block's first number ends in zeros, which may be left out.
    needed = decimals.rstrip("0")
    zeros = len(decimals) - len(needed)
    if needed:
        return rf"{block}|{whole}\.{needed}0{{0,{zeros}}}"
    return rf"{block}|{whole}(?:\.0{{1,{zeros + 1}}})?"


def _bounds(case: Case, inclusive: str, exclusive: str, inwards: int, is_whole: bool) -> Iterator[Fraction]:
    """The case's bounds on one side, each as the last number that it allows."""
    for part in case.parts:
        if inclusive in part:
            yield _exact(part[inclusive])
        bound = part.get(inclusive) if part.get(exclusive) is True else part.get(exclusive)  # Draft 4 has booleans.
        if bound is None or bound is False:
            continue
        if is_whole or abs(bound) >= 1e308:
            yield Fraction(inwards * (math.floor(inwards * _exact(bound)) + 1))
        else:
            yield _exact(math.nextafter(bound, inwards * math.inf))


def _exact(number: float) -> Fraction:
    """A float as its user wrote it. One that is whole is compared with integers by its exact value."""
    return Fraction(number) if number == int(number) else Fraction(repr(number))


def _most_leading_zeros(case: Case) -> int:
    """How many zeros follow the point of the case's smallest bound."""
    keywords = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
    small = [abs(bound) for keyword in keywords for bound in case.all(keyword) if 0 < abs(bound) < 1]
    return max((math.ceil(-math.log10(bound)) - 1 for bound in small), default=0)


def _places(step: Fraction) -> int:
    places = 0
    while 10**places % step.denominator:
        places += 1
    return places


def _is_above(first: Fraction | None, second: Fraction | None) -> bool:
    return first is not None and second is not None and first > second
