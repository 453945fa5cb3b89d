"""`prefixq bench`"""

import json
import statistics
from dataclasses import asdict, replace
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from prefixq.cli import options
from prefixq.cli.failure import fail, reporting_failures
from prefixq.cli.groups import with_groups

if TYPE_CHECKING:
    from prefixq.store.models import ModelInfo
    from prefixq_engine.engine import Engine
    from prefixq_engine.request import Request
    from prefixq_worker.bench import Iteration, Verification

MODES = "cold: no reuse at all. shared: an empty cache, and sharing within the batch. restored: checkpoints only."
COLUMNS = {
    "seconds": "seconds",
    "prefill_tokens": "prefilled",
    "cached_tokens": "cached",
    "restored_tokens": "restored",
    "generated_tokens": "generated",
    "prefill_tokens_per_second": "prefill/s",
    "decode_tokens_per_second": "decode/s",
    "first_token_seconds": "first token, s",
}


class Mode(StrEnum):
    cold = "cold"
    shared = "shared"
    restored = "restored"


@with_groups
def bench(
    model: options.Model,
    storage: options.Storage,
    working: options.Working,
    input_file: Annotated[
        Path | None, typer.Option("--input", help="A batch file. [default: 8 prompts that share 768 of 800 tokens]")
    ] = None,
    mode: Annotated[Mode, typer.Option("--mode", help=MODES)] = Mode.shared,
    warmup: Annotated[int, typer.Option("--warmup", min=0)] = 1,
    iterations: Annotated[int, typer.Option("--iterations", min=1)] = 3,
    verify: Annotated[
        bool, typer.Option("--verify", help="Run once in each mode, and count the answers that are identical.")
    ] = False,
    as_json: options.AsJson = False,
) -> None:
    """Time the engine, with the cache put in the mode's state before every run. Your checkpoints are left alone.

    With --verify, the exit status is 1 if any answer differs.
    """
    from prefixq_engine.engine import Engine
    from prefixq_engine.errors import PromptError
    from prefixq_engine.weights.gguf_file import read_gguf
    from prefixq_worker import bench as timing

    if working.no_cache and verify:
        fail("--verify needs the cache; leave out --no-cache")
    if working.no_cache and mode != Mode.cold:
        fail(f"--mode {mode} needs the cache; leave out --no-cache, or give --mode cold")
    with reporting_failures():
        path, info = working.describe(model)
        engine = Engine(read_gguf(path), working.engine_settings())
        requests = (
            _read(input_file, engine, info) if input_file else timing.sample_requests(engine, info.context_length)
        )
        store = working.checkpoint_settings(storage)
        store = store and replace(store, url=working.checkpoint_url or "")
        prompt_tokens = sum(len(request.prompt) for request in requests)
        facts = {"model": info.name, "requests": len(requests), "prompt_tokens": prompt_tokens}
        try:
            if verify:
                _report_verification(facts, timing.verify(engine, requests, info.fingerprint, store), as_json)
            else:
                runs = list(timing.iterations(engine, requests, mode, warmup + iterations, info.fingerprint, store))
                _report_times(facts | {"mode": mode, "warmup": warmup}, runs[warmup:], as_json)
        except (timing.BenchError, PromptError, ValueError) as error:
            fail(str(error))


def _report_times(facts: dict[str, Any], runs: "list[Iteration]", as_json: bool) -> None:
    timed = [asdict(run) for run in runs]
    summary: dict[str, dict[str, Any]] = {"median": {}, "min": {}, "max": {}}
    for column in COLUMNS:
        values = [run[column] for run in timed if run[column] is not None]
        summary["median"][column] = statistics.median(values) if values else None
        summary["min"][column] = min(values, default=None)
        summary["max"][column] = max(values, default=None)
    if as_json:
        typer.echo(json.dumps(facts | {"iterations": timed} | summary))
    else:
        typer.echo("{model}, {mode}: {requests:,} requests, {prompt_tokens:,} prompt tokens".format(**facts))
        _print({str(number): run for number, run in enumerate(timed, 1)} | summary)


def _report_verification(facts: dict[str, Any], found: "Verification", as_json: bool) -> None:
    if as_json:
        typer.echo(json.dumps(facts | asdict(found)))
    else:
        typer.echo("{model}: {requests:,} requests, {prompt_tokens:,} prompt tokens".format(**facts))
        _print({mode: asdict(run) for mode, run in found.runs.items()})
        typer.echo(f"{found.identical:,} of {found.answers:,} answers are identical in tokens and logprobs.")
        if found.identical < found.answers:
            why = "That is a bug; please report it." if found.repeatable else "These numerics are not repeatable."
            typer.echo(f"{found.same_tokens:,} have the same tokens. {why}")
        if not found.runs["restored"].restored_tokens:
            typer.echo("Nothing was restored, so checkpoints were not tried. They need prompts of 64 tokens or more.")
        typer.echo(f"numerics: {found.numerics}")
    if found.identical < found.answers:
        raise typer.Exit(1)


def _read(path: Path, engine: "Engine", info: "ModelInfo") -> "list[Request]":
    from prefixq.batches.input import open_input
    from prefixq.protocol.endpoints.registry import ENDPOINTS
    from prefixq.protocol.errors import RequestError, quoted
    from prefixq_worker.dispatch.prompter import Prompter
    from prefixq_worker.inference.requests import RequestBuilder

    builder = RequestBuilder(
        context_length=info.context_length,
        cache_capacity=engine.capacity,
        default_max_tokens=info.default_max_tokens,
    )
    requests: list[Request] = []
    failed: dict[str, str] = {}
    with open_input(path) as source:
        for line, request, tokens in Prompter(info.tokenizer, info.context_length).read_file(source.file, failed):
            try:  # A seed makes every iteration generate the same.
                seeded = request.model_copy(update={"seed": line.number}) if request.seed is None else request
                requests += builder.build(ENDPOINTS[line.url], seeded, tokens, "")
            except RequestError as error:
                failed[line.custom_id] = str(error)
    for custom_id, message in failed.items():
        fail(f"{quoted(custom_id)} cannot run: {message}")
    return requests


def _print(rows: dict[str, dict[str, Any]]) -> None:
    def cell(key: str, value: float | None) -> str:
        return "-" if value is None else f"{value:,.3f}" if key.endswith("seconds") else f"{value:,.0f}"

    table = [
        ["", *COLUMNS.values()],
        *([name, *(cell(key, row[key]) for key in COLUMNS)] for name, row in rows.items()),
    ]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for line in table:
        typer.echo("  ".join(text.rjust(width) for text, width in zip(line, widths, strict=True)))
