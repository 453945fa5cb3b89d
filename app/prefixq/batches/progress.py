"""What a caller learns of a batch while it runs, and when it has ended."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from prefixq.protocol.objects import Json

FAILURES_KEPT = 5


@dataclass(frozen=True)
class Progress:
    batch: Json
    """As the API shows it. In the last report of a wait, it has ended."""
    model_loaded: bool = True
    computed_tokens: int | None = None
    """So far, also for requests that have not ended. Only a run on this machine knows them."""
    estimated_share: float = 0.0
    """Of the work that is done, by those tokens."""

    @property
    def ended_requests(self) -> int:
        counts = self.batch["request_counts"]
        return int(counts["completed"] + counts["failed"])

    @property
    def share_done(self) -> float:
        """From 0 to 1."""
        return max(self.estimated_share, self.ended_requests / max(1, int(self.batch["request_counts"]["total"])))

    @property
    def stage(self) -> str:
        if not self.model_loaded:
            return "Loading the model"
        return "Finishing" if self.share_done >= 1 else "Running"

    def figures(self) -> str:
        """Returns what stands beside a bar, such as "3/40, 1,200 tokens, 85% cached"."""
        figures = [f"{self.ended_requests:,}/{self.batch['request_counts']['total']:,}"]
        if self.computed_tokens:
            figures.append(f"{self.computed_tokens:,} tokens")
        usage = self.batch["usage"]
        if usage["input_tokens"]:
            figures.append(f"{usage['input_tokens_details']['cached_tokens'] / usage['input_tokens']:.0%} cached")
        return ", ".join(figures)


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


Deliver = Callable[[Iterable[Json]], None]
"""Takes a batch's output lines in input order, and puts them where they belong."""
OnProgress = Callable[[Progress], None]
OnNotice = Callable[[str], None]
"""Takes a sentence for the user about something that is no error, such as a run that resumes."""


def ignore(report: object) -> None:
    """The default of every callback."""
