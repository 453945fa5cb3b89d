"""What a person sees of a batch: progress while it runs, and a summary when it ends. All on standard error."""

import time
from collections.abc import Iterable, Sequence
from datetime import timedelta
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from prefixq.protocol.errors import quoted
from prefixq.protocol.objects import Json, batch_object, output_line

if TYPE_CHECKING:
    from prefixq.store.columns import Record

LOG_EVERY_SECONDS = 15
FAILURES_SHOWN = 5


class BatchProgress:
    """A bar on a terminal; elsewhere a line now and then."""

    def __init__(self) -> None:
        console = Console(stderr=True)
        columns = (
            TextColumn("{task.description}"),
            BarColumn(),
            MofNCompleteColumn(),
            TextColumn("{task.fields[note]}"),
        )
        self._bar = Progress(
            *columns, console=console, auto_refresh=False, transient=True, disable=not console.is_terminal
        )
        self._task = self._bar.add_task("Loading the model", total=None, note="")
        self._start: tuple[float, int] | None = None
        self._logged = time.monotonic()

    def __enter__(self) -> "BatchProgress":
        self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def show(self, batch: "Json | Record", *, model_loaded: bool = True) -> None:
        batch = batch if isinstance(batch, dict) else batch_object(batch)
        now, counts = time.monotonic(), batch["request_counts"]
        total, completed, done = counts["total"], counts["completed"], counts["completed"] + counts["failed"]
        if model_loaded and self._start is None:
            self._start = (now, completed)
        note = "ETA -:--:--"
        # Results come in bursts, a prefix at a time, so the rate over the whole run predicts best.
        if self._start and completed > self._start[1]:
            seconds = (total - done) * (now - self._start[0]) / (completed - self._start[1])
            cached = batch["usage"]["input_tokens_details"]["cached_tokens"] / batch["usage"]["input_tokens"]
            note = f"ETA {timedelta(seconds=round(seconds))}, {cached:.0%} of prompt tokens cached"
        stage = "Running" if model_loaded else "Loading the model"
        self._bar.update(self._task, description=stage, total=total or None, completed=done, note=note, refresh=True)
        if self._bar.disable and now > self._logged + LOG_EVERY_SECONDS:
            self._logged = now
            typer.echo(f"{stage}: {done:,}/{total:,}, {note}", err=True)


def printable(text: str) -> str:
    """Users' text must not steer a terminal."""
    return "".join(character if character.isprintable() else " " for character in text)


def ago(seconds: float) -> str:
    unit, length = next((pair for pair in (("d", 86400), ("h", 3600), ("min", 60)) if seconds >= pair[1]), ("s", 1))
    return f"{max(0, int(seconds // length))} {unit} ago"


def print_table(heads: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """On standard output. Numbers stand to the right."""
    cells = [[f"{cell:,}" if isinstance(cell, int) else printable(str(cell)) for cell in row] for row in (heads, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for line in cells if rows else ():
        aligned = zip(line, widths, rows[0], strict=True)
        typer.echo(
            "  ".join(f"{text:{'>' if isinstance(like, int) else '<'}{n}}" for text, n, like in aligned).rstrip()
        )


def print_summary(
    batch: "Json | Record", seconds: float, failures: "Iterable[Json | Record]", output: Path | None
) -> None:
    batch = batch if isinstance(batch, dict) else batch_object(batch)
    counts, results = batch["request_counts"], f" Results: {output}" if output else ""
    lines = [f"{counts['completed']:,} of {counts['total']:,} requests succeeded in {seconds:.1f} s.{results}"]
    lines += token_lines(batch)
    if failed := counts["failed"]:
        lines.append(f"{failed:,} failed{', among them' if failed > FAILURES_SHOWN else ''}:")
        for job in islice(failures, min(failed, FAILURES_SHOWN)):
            line = job if isinstance(job, dict) else output_line(job)
            lines.append(f"  {quoted(line['custom_id'])}: {printable(line['error']['message'][:300])}")
    typer.echo("\n".join(lines), err=True)


def token_lines(batch: Json) -> list[str]:
    """What the finished requests took and saved, and how many of their answers are of little use."""
    usage, answers = batch["usage"], batch["answer_counts"]
    prompt, cached = usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"]
    if not prompt:
        return []
    prefilled, optimum = prompt - cached, batch["optimum_tokens"] or 0
    rows = (
        ("prompt", prompt, ""),
        ("cached", cached, f"  {cached / prompt:.1%} of the prompts saved"),
        ("restored", batch["restored_tokens"], "  of those, read from checkpoints"),
        ("prefilled", prefilled, f"  {prefilled / optimum:.3f} x the optimum" if optimum else ""),
        ("optimum", optimum, "  each shared prefix exactly once"),
        ("generated", usage["output_tokens"], ""),
        ("thinking", usage["output_tokens_details"]["reasoning_tokens"], "  of those"),
    )
    lines = [
        f"  {name:<10}{count:>{max(len(f'{row[1]:,}') for row in rows)},} tokens{note}"
        for name, count, note in rows
        if count or name not in ("restored", "optimum", "thinking")
    ]
    if answers["cut_off"]:
        lines.append(f"{_answers(answers['cut_off'])} cut off by max_tokens or the context.")
    if answers["empty"]:
        thought = " Thinking counts towards max_tokens." if usage["output_tokens_details"]["reasoning_tokens"] else ""
        lines.append(f"{_answers(answers['empty'])} empty.{thought}")
    return lines


def _answers(count: int) -> str:
    return "1 answer was" if count == 1 else f"{count:,} answers were"
