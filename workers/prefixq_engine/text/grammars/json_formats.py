"""Patterns for the `format` of a string.

llguidance's own let digits run on, and allow what no parser takes, such as 29 February in any year.
"""

from collections.abc import Callable

YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
FOURTH = "(?:0[48]|[2468][048]|[13579][26])"
LEAP_YEAR = f"(?:[0-9]{{2}}{FOURTH}|{FOURTH}00)"
MONTH_AND_DAY = "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
DATE = f"(?:{YEAR}-{MONTH_AND_DAY}|{LEAP_YEAR}-02-29)"

HOUR_AND_MINUTE = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
TIME = rf"{HOUR_AND_MINUTE}:[0-5][0-9](?:\.[0-9]{{1,9}})?(?:Z|[+-]{HOUR_AND_MINUTE})"

AMOUNT = "[0-9]{1,6}"
SECONDS = "[0-9]{1,8}S"
"""With more digits than these, a duration could overflow pydantic's parser."""
MINUTES = f"{AMOUNT}M(?:{SECONDS})?"
CLOCK_PART = f"T(?:{AMOUNT}H(?:{MINUTES})?|{MINUTES}|{SECONDS})"
MONTHS = f"{AMOUNT}M(?:{AMOUNT}D)?"
CALENDAR_PART = f"(?:{AMOUNT}Y(?:{MONTHS})?|{MONTHS}|{AMOUNT}D)"

HEX = "[0-9a-fA-F]"
MOST_DOTTED_PARTS = 8


def _dotted(part: Callable[[int], str], longest: int) -> str:
    """Parts with dots between them, which share `longest` characters evenly. `part` takes its greatest length.

    To intersect the parts with a limit on their sum would exhaust llguidance.
    """
    options = []
    for count in range(1, MOST_DOTTED_PARTS + 1):
        each = part((longest + 1) // count - 1)
        options.append(rf"{each}(?:\.{each}){{{count - 1}}}")
    return f"(?:{'|'.join(options)})"


def _label(longest: int) -> str:
    return f"[A-Za-z0-9](?:[A-Za-z0-9-]{{0,{min(longest, 63) - 2}}}[A-Za-z0-9])?"


def email(characters: str, last_characters: str) -> str:
    """An address of at most 254 characters, of which 64 may come before the `@`. The arguments are classes."""
    local = _dotted(lambda longest: f"{characters}{{0,{longest - 1}}}{last_characters}", 64)
    return rf"{local}@{_dotted(_label, 164)}\.[A-Za-z]{{2,24}}"


MAILBOX_CHARACTERS = r"[A-Za-z0-9!#$%&'*+/=?^_`{|}~-]"
FORMATS = {
    "date": DATE,
    "time": TIME,
    "date-time": f"{DATE}T{TIME}",
    "duration": f"P(?:{CALENDAR_PART}(?:{CLOCK_PART})?|{CLOCK_PART}|{AMOUNT}W)",
    "email": email(MAILBOX_CHARACTERS, MAILBOX_CHARACTERS),
    "hostname": _dotted(_label, 253),
    **{
        f"uuid{version}": f"{HEX}{{8}}-{HEX}{{4}}-{version}{HEX}{{3}}-[89abAB]{HEX}{{3}}-{HEX}{{12}}"
        for version in range(1, 9)
    },
}
COSTLY_FORMATS = {"email", "hostname"}
"""Beside a pattern or a length, llguidance's own are used for these."""
LLGUIDANCE_FORMATS = {"date", "time", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"}
PLAIN_FORMATS = {"path", "file-path", "directory-path", "password", "binary", "unknown"}
"""Any string has these."""
