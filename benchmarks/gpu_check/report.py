"""Tables printed row by row, the deadline, and what failed or was skipped."""

import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager


class Failed(Exception):
    """A check did not hold."""


class OutOfTime(Exception):
    """The deadline has passed."""


def row(*cells: object) -> None:
    print("| " + " | ".join(f"{cell:,}" if type(cell) is int else str(cell) for cell in cells) + " |", flush=True)


def table(title: str, *columns: str) -> None:
    print(f"\n{title}\n")
    row(*columns)
    row(*["---"] * len(columns))


class Report:
    def __init__(self, seconds: float) -> None:
        self._start, self._seconds = time.monotonic(), seconds
        self._failed: list[str] = []
        self._skipped: list[str] = []

    def time_left(self, share: float = 1.0) -> float:
        """Until this share of the time has passed. Raises OutOfTime if there is none."""
        if (left := self._start + share * self._seconds - time.monotonic()) <= 0:
            raise OutOfTime
        return left

    @contextmanager
    def attempt(self, name: str) -> Iterator[None]:
        """Whatever happens to one check, the others still run."""
        try:
            yield
        except OutOfTime:
            self._skipped.append(name)
        except Exception as error:
            if not isinstance(error, Failed):
                traceback.print_exc()
            self._failed.append(f"{name}: {error if isinstance(error, Failed) else repr(error)}")
            row(name, "FAILED")

    def close(self) -> int:
        """Returns the exit status."""
        print()
        for failure in self._failed:
            print(f"FAILED {failure}")
        if self._skipped:
            print(f"Skipped to end within {self._seconds:.0f} s (see --deadline): {', '.join(self._skipped)}.")
        print(f"{len(self._failed)} failed, {len(self._skipped)} skipped, in {time.monotonic() - self._start:.0f} s.")
        return int(bool(self._failed))
