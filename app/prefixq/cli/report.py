"""What a person sees of a batch, on standard error: progress while it runs, and a summary when it ends."""

import time
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple, NoReturn, Self

import rich.progress
import typer
from rich.console import Console

from prefixq.batches.progress import Outcome, Progress
from prefixq.cli.failure import SOME_LINES_FAILED
from prefixq.cli.terminal import print_notice, printable
from prefixq.client import ENDED
from prefixq.protocol.errors import quoted
from prefixq.protocol.objects import Json

LOG_EVERY_SECONDS = 15
MESSAGE_CHARACTERS_SHOWN = 300


class _Start(NamedTuple):
    time: float
    share_done: float


class ProgressBar:
    """Draws a bar on a terminal, and elsewhere prints a line now and then.

    The bar appears with the first report and goes when the batch has ended. Meanwhile the log is printed above it.
    """

    def __init__(self) -> None:
        console = Console(stderr=True)
        self._bar = rich.progress.Progress(
            rich.progress.TextColumn("{task.description}"),
            rich.progress.BarColumn(),
            rich.progress.TextColumn("{task.fields[figures]}"),
            console=console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            disable=not console.is_terminal,
        )
        self._task = self._bar.add_task("", total=1, figures="")
        self._start: _Start | None = None
        self._logged_at = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._erase()

    def show(self, progress: Progress) -> None:
        if progress.batch["status"] in ENDED:
            self._erase()
            return
        now = time.monotonic()
        if progress.model_loaded and self._start is None:
            self._start = _Start(now, progress.ended_requests / max(1, progress.batch["request_counts"]["total"]))
        stage = progress.stage
        figures = f"{progress.figures()}, {self._estimate(progress, now)}"
        if not self._bar.disable:
            self._bar.update(self._task, description=stage, completed=progress.share_done, figures=figures)
            self._bar.start()
            self._bar.refresh()
        elif now > self._logged_at + LOG_EVERY_SECONDS:
            self._logged_at = now
            print_notice(f"{stage}: {figures}")

    def notice(self, message: str) -> None:
        """Prints a line in the bar's place. The bar comes back with the next report."""
        self._erase()
        print_notice(message)

    def _estimate(self, progress: Progress, now: float) -> str:
        """Results come in bursts, a prefix at a time, so the rate over the whole run predicts best."""
        if self._start is None or progress.share_done <= self._start.share_done:
            return "ETA -:--:--"
        seconds_for_all = (now - self._start.time) / (progress.share_done - self._start.share_done)
        return f"ETA {timedelta(seconds=round((1 - progress.share_done) * seconds_for_all))}"

    def _erase(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()


def exit_with_summary(outcome: Outcome, output: Path | None, *, can_retry: bool, rows_not_run: int = 0) -> NoReturn:
    """Prints how the batch went, and ends the command with status 1 if a line failed or a row was not run."""
    counts = outcome.batch["request_counts"]
    headline = f"{counts['completed']:,} of {counts['total']:,} requests succeeded in {outcome.seconds:.1f} s."
    if output:
        headline += f" Results: {output}"
    lines = [headline, *usage_lines(outcome.batch), *_failure_lines(outcome)]
    if outcome.failed and can_retry:
        lines.append(f"`prefixq retry {outcome.batch['id']}` submits those again.")
    if rows_not_run:
        lines.append("1 row was not run." if rows_not_run == 1 else f"{rows_not_run:,} rows were not run.")
    print_notice("\n".join(lines))
    raise typer.Exit(SOME_LINES_FAILED if outcome.failed or rows_not_run else 0)


def status_line(batch: Json) -> str:
    """Returns a sentence with the batch's status and counts."""
    counts = "{completed:,} of {total:,} requests succeeded, {failed:,} failed".format(**batch["request_counts"])
    return f"{batch['id']} is {batch['status']}: {counts}."


def usage_lines(batch: Json) -> list[str]:
    """Returns the tokens that finished requests took and saved, and how many answers were reused, cut off or empty."""
    if not batch["usage"]["input_tokens"]:
        return []
    return [*_token_lines(batch), *_answer_lines(batch)]


def _token_lines(batch: Json) -> list[str]:
    usage = batch["usage"]
    prompt = usage["input_tokens"]
    cached = usage["input_tokens_details"]["cached_tokens"]
    thinking = usage["output_tokens_details"]["reasoning_tokens"]
    prefilled = prompt - cached
    optimum = batch["optimum_tokens"]

    rows = [("prompt", prompt, ""), ("cached", cached, f"{cached / prompt:.1%} of the prompts saved")]
    if batch["restored_tokens"]:
        rows.append(("restored", batch["restored_tokens"], "of those, read from checkpoints"))
    if optimum and not batch.get("reused_answers"):  # The optimum counts those prompts too.
        rows.append(("prefilled", prefilled, f"{prefilled / optimum:.3f} x the optimum"))
        rows.append(("optimum", optimum, "each shared prefix exactly once"))
    else:
        rows.append(("prefilled", prefilled, ""))
    rows.append(("generated", usage["output_tokens"], ""))
    if thinking:
        rows.append(("thinking", thinking, "of those"))

    width = max(len(f"{count:,}") for _, count, _ in rows)
    return [f"  {name:<10}{count:>{width},} tokens  {remark}".rstrip() for name, count, remark in rows]


def _answer_lines(batch: Json) -> list[str]:
    counts = batch["answer_counts"]
    lines = []
    if reused := batch.get("reused_answers"):  # A server of 0.1 does not say.
        lines.append(f"{_answers_were(reused)} reused.")
    if counts["cut_off"]:
        lines.append(f"{_answers_were(counts['cut_off'])} cut off by max_tokens or the context.")
    if counts["empty"]:
        line = f"{_answers_were(counts['empty'])} empty."
        if batch["usage"]["output_tokens_details"]["reasoning_tokens"]:
            line += " Thinking counts towards max_tokens."
        lines.append(line)
    return lines


def _answers_were(count: int) -> str:
    return "1 answer was" if count == 1 else f"{count:,} answers were"


def _failure_lines(outcome: Outcome) -> list[str]:
    if not outcome.failed:
        return []
    all_shown = outcome.failed <= len(outcome.first_failures)
    lines = [f"{outcome.failed:,} failed:" if all_shown else f"{outcome.failed:,} failed, among them:"]
    for failure in outcome.first_failures:
        message = printable(failure["error"]["message"][:MESSAGE_CHARACTERS_SHOWN])
        lines.append(f"  {quoted(failure['custom_id'])}: {message}")
    return lines
