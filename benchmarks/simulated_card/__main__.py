"""Run the real worker against a simulated GPU, and print how busy that was. Exits with 1 if a target is missed."""

import argparse
import sys
import tempfile
import timeit
from pathlib import Path
from typing import Any

from benchmarks.gpu_check.shapes import REAL
from benchmarks.scale import refuse_unless_empty
from benchmarks.simulated_card.card import h100_seconds
from benchmarks.simulated_card.model import write_narrow_model
from benchmarks.simulated_card.service import SimulatedService
from benchmarks.workloads import GPU_WORKLOADS, batch
from prefixq_engine.weights.gguf_file import read_gguf

LEAST_BUSY = 0.85
LEAST_GRAPH_SHARE = 0.9
LEAST_LABELS_A_SECOND = 1000
LABELS = "labels"
LABELS_SCALE = 4
"""The labels are classify's prompts, so many times as often."""


def main(argv: list[str] | None = None) -> int:
    arguments = _parse(argv)
    if arguments.database_url:
        refuse_unless_empty(arguments.database_url)
    tokenizer = None
    if arguments.tokenizer:
        metadata = read_gguf(arguments.tokenizer).metadata
        tokenizer = {key: value for key, value in metadata.items() if key.startswith("tokenizer.")}

    print(f"All figures are simulated: the host's work is real, and the GPU is a formula. Shape: {arguments.shape}.")
    yardstick = min(timeit.repeat("sum(range(1000))", number=1000, repeat=5)) * 1000
    print(f"They depend on this host's speed. Python takes {yardstick:.0f} µs here for sum(range(1000)).")
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, "narrow.gguf")
        write_narrow_model(model, REAL[arguments.shape], tokenizer)
        service = SimulatedService(model, arguments.database_url)
        met = [
            _labels(service, arguments.scale) if name == LABELS else _workload(service, name, arguments.scale)
            for name in arguments.workloads
        ]
    return 0 if all(met) else 1


def _workload(service: SimulatedService, name: str, scale: float) -> bool:
    """Prints a line, and returns whether the targets are met."""
    run = service.run(batch(name, scale=scale), h100_seconds)
    clock = run.clock
    met = clock.busy >= LEAST_BUSY and run.graph_steps >= LEAST_GRAPH_SHARE * run.steps
    print(
        f"{name:9}{run.jobs:6,} jobs in {clock.seconds:5.1f} s: the simulated GPU is {clock.busy:.1%} busy, "
        f"and {clock.padding:.1%} with padding; {run.graph_steps} of {run.steps} steps use a graph{_verdict(met)}",
        flush=True,
    )
    return met


def _labels(service: SimulatedService, scale: float) -> bool:
    """Likewise for answers of one token, on a GPU that takes no time."""
    lines: list[Any] = batch("classify", scale=LABELS_SCALE * scale)
    run = service.run([line | {"body": line["body"] | {"max_tokens": 1}} for line in lines], lambda rows: 0)
    rate = run.jobs / run.seconds
    met = rate >= LEAST_LABELS_A_SECOND
    print(
        f"{LABELS:9}{run.jobs:6,} jobs in {run.seconds:5.1f} s: {rate:,.0f} a second, "
        f"with an infinitely fast simulated GPU{_verdict(met)}",
        flush=True,
    )
    return met


def _verdict(met: bool) -> str:
    return "" if met else "  MISSED"


def _parse(argv: list[str] | None) -> argparse.Namespace:
    names = [*GPU_WORKLOADS, LABELS]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.simulated_card", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=names, default=names)
    parser.add_argument("--scale", type=float, default=16)
    parser.add_argument("--shape", choices=REAL, default="Qwen3-8B", help="the model that the host plans for")
    parser.add_argument("--tokenizer", type=Path, help="a .gguf file whose vocabulary replaces the made-up one")
    parser.add_argument("--database-url", help="an empty Postgres database, instead of SQLite")
    return parser.parse_args(argv)


if __name__ == "__main__":
    sys.exit(main())
