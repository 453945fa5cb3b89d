"""Tables printed row by row, the deadline, and what failed or was skipped."""

import time
import traceback
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager


class Failed(Exception):
    """A check did not hold."""


class Skipped(Exception):
    """A check cannot run. The message says why, and follows the word "Skipped"."""


def row(*cells: object) -> None:
    print("| " + " | ".join(f"{cell:,}" if type(cell) is int else str(cell) for cell in cells) + " |", flush=True)


def table(title: str, *columns: str) -> None:
    print(f"\n{title}\n")
    row(*columns)
    row(*["---"] * len(columns))


def paragraph(text: str) -> None:
    print(f"\n{text}", flush=True)


class Report:
    def __init__(self, seconds: float) -> None:
        self._start = time.monotonic()
        self._seconds = seconds
        self._deadline = self._start + seconds
        self._failed: list[str] = []
        self._skipped: dict[str, list[str]] = defaultdict(list)
        """By reason."""

    def time_left(self, least: float = 0) -> float:
        """Raises Skipped if that is no more than `least` seconds."""
        left = self._deadline - time.monotonic()
        if left <= least:
            raise Skipped(f"to end within {self._seconds:.0f} s (see --deadline)")
        return left

    @contextmanager
    def within(self, share: float) -> Iterator[None]:
        """Brings the deadline forward, so that only this share of the time that is left can be spent."""
        deadline = self._deadline
        self._deadline -= (1 - share) * max(0, deadline - time.monotonic())
        try:
            yield
        finally:
            self._deadline = deadline

    @contextmanager
    def attempt(self, name: str) -> Iterator[None]:
        """Whatever happens to one check, the others still run. A failure is printed at once, and again at the end."""
        try:
            yield
        except Skipped as reason:
            self._skipped[str(reason)].append(name)
        except Exception as error:
            if not isinstance(error, Failed):
                traceback.print_exc()
            cause = str(error) if isinstance(error, Failed) else repr(error)
            self._failed.append(f"{name}: {cause}")
            row(name, f"FAILED: {cause}")

    def close(self) -> int:
        """Returns the exit status."""
        print()
        for failure in self._failed:
            print(f"FAILED {failure}")
        for reason, names in self._skipped.items():
            print(f"Skipped {reason}: {', '.join(names)}.")
        skipped = sum(map(len, self._skipped.values()))
        print(f"{len(self._failed)} failed, {skipped} skipped, in {time.monotonic() - self._start:.0f} s.")
        return int(bool(self._failed))
