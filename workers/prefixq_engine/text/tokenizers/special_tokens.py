"""The tokens that are found by their spelling, and how a text that spells a marker is kept from becoming one."""

import re
import secrets
from bisect import bisect_left
from collections.abc import Collection, Mapping
from functools import cached_property
from itertools import groupby

MARKER_START = re.compile(r"[<\uff5c\u25c1]|\[.*[A-Z]")
"""As in `<think>` and `[THINK]`. Any other user-defined token is text, such as a run of spaces or an added word."""
HTML_TAG = re.compile(
    "</?(?:a|b|i|u|s|p|em|strong|sub|sup|code|pre|span|div|blockquote|h[1-6]|br|hr|ul|ol|li|img|bbox|iframe"
    "|html|head|body|footer|table|caption|thead|tbody|tfoot|tr|th|td)>"
)
"""Gemma has these as user-defined tokens, and was trained to read them as text."""
ESCAPE_DIGITS = 24


class SpecialTokens:
    """A vocabulary's control and user-defined tokens. Its *markers* are those that give a chat its structure."""

    def __init__(self, ids: Mapping[str, int], control: Collection[int]) -> None:
        """`ids` has each special token by its spelling. Those in `control` are markers however they are spelt."""
        self.ids = ids
        self.markers = sorted(text for text, index in ids.items() if _is_marker(text, index in control))
        self.longest_marker = max(map(len, self.markers), default=0)
        self.escape = "".join(secrets.choice("0123456789") for _ in range(ESCAPE_DIGITS))
        """It stands inside a marker's spelling to keep that text, and is dropped when the text is tokenised.

        No user's text holds it, and digits pass unchanged through whatever a template does, such as `tojson`.
        """
        self._first_characters = {text[0] for text in self.markers}
        self._any_special = re.compile(f"({_longest_of(sorted(ids))})")

    def split(self, text: str) -> list[str]:
        """Returns ordinary text and special tokens in turn, starting with text, which may be empty."""
        return self._any_special.split(text)

    def escaped(self, text: str, most: int = 0) -> tuple[str, int]:
        """Returns the text with its markers escaped, and their number. Stops after `most` of them, unless that is 0.

        An unfinished marker at the end counts too, since whatever follows the text might finish it.
        """
        for character in self._first_characters:
            if character in text:
                break
        else:
            return text, 0
        count = 0
        if self._any_marker.search(text):
            text, count = self._marker_start.subn(lambda first: first[0] + self.escape, text, count=most)
        for start in reversed(self.unfinished_markers(text)):
            text = text[: start + 1] + self.escape + text[start + 1 :]
            count += 1
        return text, count

    def unfinished_markers(self, text: str) -> list[int]:
        """Returns each position from which the rest of the text, without trailing spaces, begins a longer marker."""
        end = len(text.rstrip())
        last_positions = range(max(0, end - self.longest_marker), end)
        starts = [start for start in last_positions if text[start] in self._first_characters]
        return [start for start in starts if self._is_unfinished(text[start:end])]

    def may_begin_with_marker(self, text: str) -> bool:
        """Whether the text begins with a marker, or would with the right text after it."""
        return self._is_unfinished(text) or self._any_marker.match(text) is not None

    def _is_unfinished(self, text: str) -> bool:
        following = bisect_left(self.markers, text + "\0")
        return following < len(self.markers) and self.markers[following].startswith(text)

    @cached_property
    def _any_marker(self) -> re.Pattern[str]:
        return re.compile(_longest_of(self.markers))

    @cached_property
    def _marker_start(self) -> re.Pattern[str]:
        """Matches only a marker's first character, so that it also finds a marker inside another."""
        return re.compile(f"(?={self._any_marker.pattern}).", re.DOTALL)


def _is_marker(text: str, is_control: bool) -> bool:
    if len(text.strip()) < 2:  # Spaces and single characters may have no other spelling.
        return False
    return is_control or bool(MARKER_START.match(text) and not HTML_TAG.fullmatch(text))


def _longest_of(texts: list[str]) -> str:
    """A pattern for the longest of these sorted texts, shaped as a trie: there may be thousands."""
    if not texts:
        return "(?!)"  # It never matches.
    if len(texts) == 1:
        return re.escape(texts[0])
    branches = []
    for first, group in groupby(texts, key=lambda text: text[:1]):
        rests = [text[1:] for text in group]
        branches.append(re.escape(first) + _longest_of(rests) if first else "")
    # The empty branch, of a text that ends here, sorts first and must be tried last.
    return f"(?:{'|'.join(reversed(branches))})"
