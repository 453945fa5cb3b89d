"""What a caller learns of a batch while it runs, and when it has ended."""

from collections.abc import Callable
from dataclasses import dataclass

from prefixq.protocol.objects import Json

FAILURES_KEPT = 5


@dataclass(frozen=True)
class Progress:
    batch: Json
    """As the API shows it. In the last report of a wait, it has ended."""
    model_loaded: bool = True


@dataclass(frozen=True, kw_only=True)
class Outcome:
    batch: Json
    """The ended batch, as the API shows it."""
    seconds: float
    first_failures: list[Json]
    """The output lines of up to `FAILURES_KEPT` requests that failed."""

    @property
    def failed(self) -> int:
        """The number of requests that failed, expired or were cancelled."""
        return int(self.batch["request_counts"]["failed"])


OnProgress = Callable[[Progress], None]
OnNotice = Callable[[str], None]
"""Takes a sentence for the user about something that is no error, such as a run that resumes."""


def ignore(report: object) -> None:
    """The default of every callback."""
