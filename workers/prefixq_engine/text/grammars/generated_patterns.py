"""Patterns of pydantic and zod that look ahead, which llguidance cannot, and narrower patterns that do not."""

import re
from typing import Any

from prefixq_engine.text.grammars.json_formats import FORMATS, email
from prefixq_engine.text.grammars.schema_keywords import NUMBER_KEYWORDS
from prefixq_engine.text.grammars.schema_limits import MAX_DIGITS

ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
ZOD_DURATION = r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$"
BOUNDED_EMAIL = "^" + email("[A-Za-z0-9_'+-]", "[A-Za-z0-9_+-]") + "$"
OPEN_EMAIL = r"^(?:[A-Za-z0-9_'+-]+\.)*[A-Za-z0-9_'+-]*[A-Za-z0-9_+-]@(?:[A-Za-z0-9](?:-*[A-Za-z0-9])*\.)+[A-Za-z]{2,}$"
"""For a string with other limits, which would exhaust llguidance beside the bounded one."""

DECIMAL_START = r"^(?!^[-+.]*$)[+-]?0*"
DECIMAL_ENDS = (
    r"\d*\.?\d*$",
    r"\d*\.?\d{0,PLACES}0*$",
    r"(?:\d{0,DIGITS}|(?=[\d.]{1,LENGTH}0*$)\d*\.\d*0*$)",
    r"(?:\d{0,WHOLE}|(?=[\d.]{1,LENGTH}0*$)\d{0,WHOLE}\.\d{0,PLACES}0*$)",
)
"""What pydantic writes for a `Decimal` without limits, with `decimal_places`, with `max_digits`, and with both."""
COUNT = re.compile("WHOLE|PLACES|DIGITS|LENGTH")


def without_lookahead(pattern: str, *, is_alone: bool) -> str:
    """A pattern that llguidance can enforce and that matches no more, if one is known. Else the pattern itself."""
    if pattern == ZOD_EMAIL:
        return BOUNDED_EMAIL if is_alone else OPEN_EMAIL
    if pattern == ZOD_DURATION:
        return f"^{FORMATS['duration']}$"
    limits = _decimal_limits(pattern)
    if limits is None:
        return pattern
    if "DIGITS" in limits:
        shapes = [(whole, limits["DIGITS"] - whole) for whole in range(limits["DIGITS"] + 1)]
    else:
        shapes = [(limits.get("WHOLE", MAX_DIGITS), limits.get("PLACES", MAX_DIGITS))]
    return f"^-?(?:{'|'.join(_decimal(whole, places) for whole, places in shapes)})$"


def narrowed_decimal(branches: list[Any]) -> list[Any]:
    """The branches of an `anyOf`. If they are those of a `Decimal`, only what pydantic accepts is left.

    pydantic states a `Decimal`'s bounds only on its number, and its digits only on its string, but checks both.
    """
    match branches:
        case [{"type": "number"} as number, {"type": "string", "pattern": str(pattern)} as string, *others]:
            limits = _decimal_limits(pattern)
        case _:
            return branches
    if limits is None:
        return branches
    if not number.keys() & NUMBER_KEYWORDS:
        return [string, *others] if limits else branches
    parts = [number]
    if "PLACES" in limits:
        parts.append({"multipleOf": float(f"1e-{limits['PLACES']}")})
    if "WHOLE" in limits:
        parts.append({"exclusiveMinimum": -(10 ** limits["WHOLE"]), "exclusiveMaximum": 10 ** limits["WHOLE"]})
    return [{"allOf": parts}, *others]


def _decimal_limits(pattern: str) -> dict[str, int] | None:
    """The counts in a pattern that is one of pydantic's for a `Decimal`, or None if it is not."""
    if not pattern.startswith(DECIMAL_START):
        return None
    for end in DECIMAL_ENDS:
        found = re.fullmatch(COUNT.sub("([0-9]{1,2})", re.escape(DECIMAL_START + end)), pattern)
        if found:
            return dict(zip(COUNT.findall(end), map(int, found.groups()), strict=True))
    return None


def _decimal(whole: int, places: int) -> str:
    before = f"(?:0|[1-9][0-9]{{0,{whole - 1}}})" if whole else "0"
    after = rf"(?:\.[0-9]{{1,{places}}})?" if places else ""
    return before + after
