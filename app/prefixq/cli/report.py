"""What a person sees of a batch: progress while it runs, and a summary when it ends. All on standard error."""

import time
from collections.abc import Iterable, Sequence
from datetime import timedelta
from itertools import islice
from pathlib import Path

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from prefixq.protocol.errors import quoted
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

    def show(self, batch: Record, *, model_loaded: bool) -> None:
        now, done = time.monotonic(), batch.completed + batch.failed
        if model_loaded and self._start is None:
            self._start = (now, batch.completed)
        note = "ETA -:--:--"
        # Results come in bursts, a prefix at a time, so the rate over the whole run predicts best.
        if self._start and batch.completed > self._start[1]:
            seconds = (batch.total - done) * (now - self._start[0]) / (batch.completed - self._start[1])
            cached = batch.cached_tokens / batch.prompt_tokens
            note = f"ETA {timedelta(seconds=round(seconds))}, {cached:.0%} of prompt tokens cached"
        stage = "Running" if model_loaded else "Loading the model"
        self._bar.update(
            self._task, description=stage, total=batch.total or None, completed=done, note=note, refresh=True
        )
        if self._bar.disable and now > self._logged + LOG_EVERY_SECONDS:
            self._logged = now
            typer.echo(f"{stage}: {done:,}/{batch.total:,}, {note}", err=True)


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


def print_summary(batch: Record, seconds: float, failures: Iterable[Record], output: Path) -> None:
    lines = [f"{batch.completed:,} of {batch.total:,} requests succeeded in {seconds:.1f} s. Results: {output}"]
    if batch.completed:
        prefilled, optimum = batch.prompt_tokens - batch.cached_tokens, batch.optimum_tokens or 0
        rows = (
            ("prompt", batch.prompt_tokens, ""),
            ("cached", batch.cached_tokens, f"  {batch.cached_tokens / batch.prompt_tokens:.1%} of the prompts"),
            ("restored", batch.restored_tokens, "  of those, read from checkpoints"),
            ("prefilled", prefilled, f"  {prefilled / optimum:.3f} x the optimum" if optimum else ""),
            ("optimum", optimum, "  each shared prefix exactly once"),
            ("generated", batch.generated_tokens, ""),
        )
        width = max(len(f"{count:,}") for _, count, _ in rows)
        lines += [
            f"  {name:<10}{count:>{width},} tokens{note}"
            for name, count, note in rows
            if count or name not in ("restored", "optimum")
        ]
    if batch.failed:
        lines.append(f"{batch.failed:,} failed{', among them' if batch.failed > FAILURES_SHOWN else ''}:")
        for job in islice(failures, FAILURES_SHOWN):
            lines.append(f"  {quoted(job.custom_id)}: {printable(job.error['message'][:300])}")
    typer.echo("\n".join(lines), err=True)
