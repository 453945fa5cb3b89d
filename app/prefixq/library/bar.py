"""A progress bar for terminals and notebooks."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import TqdmWarning

from prefixq.batches.progress import Outcome, Progress

with warnings.catch_warnings():
    warnings.simplefilter("ignore", TqdmWarning)  # A notebook without widgets gets a bar of text, which will do.
    from tqdm.auto import tqdm

STEPS = 1000
LAYOUT = "{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"


class Bar:
    """It stays when the batch has ended, with the summary beside it."""

    def __init__(self, *, shown: bool) -> None:
        self._bar = tqdm(total=STEPS, desc="Starting", bar_format=LAYOUT, smoothing=0, disable=not shown)

    def show(self, progress: Progress) -> None:
        self._bar.set_description_str(progress.stage, refresh=False)
        self._bar.set_postfix_str(progress.figures(), refresh=False)
        self._bar.n = round(STEPS * progress.share_done)
        self._bar.refresh()

    def finish(self, outcome: Outcome) -> None:
        self._bar.set_description_str("Done", refresh=False)
        self._bar.set_postfix_str(summary(outcome), refresh=False)
        self._bar.n = STEPS

    def close(self) -> None:
        self._bar.close()


@contextmanager
def progress_bar(shown: bool | None) -> Iterator[Bar]:
    """With None, it is shown on a terminal and in a notebook."""
    if shown is None:
        shown = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    bar = Bar(shown=shown)
    try:
        yield bar
    finally:
        bar.close()


def summary(outcome: Outcome) -> str:
    """Returns a few words, such as "52 answers, 50 reused"."""
    batch = outcome.batch
    parts = {
        "reused": batch.get("reused_answers"),
        "cut off": batch["answer_counts"]["cut_off"],
        "failed": outcome.failed,
    }
    counts = [f"{count:,} {name}" for name, count in parts.items() if count]
    return ", ".join([f"{batch['request_counts']['completed']:,} answers", *counts])
