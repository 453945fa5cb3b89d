"""Time this checkout's service against another's, such as the last release's, finely enough to see a few percent.

A shared machine's speed drifts by far more than that from one run to the next. So both servers run the same batch in
alternating slices of a quarter of a second, each stopped while the other runs, and only its own slices count.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import psutil

from benchmarks.contenders import Json, Run, run_batch, started_prefixq
from benchmarks.process import Server
from benchmarks.workloads import WORKLOADS, batch

SLICE_SECONDS = 0.25


def _run_in_slices(servers: list[Server], batches: list[list[Json]]) -> list[Run]:
    """Each server runs its batch. A run's seconds are those for which its server ran until the download."""
    leaders = [psutil.Process(server.pid) for server in servers]
    families = [[leader, *leader.children(recursive=True)] for leader in leaders]
    seconds = [0.0] * len(servers)

    def signal(index: int, action: Callable[[psutil.Process], None]) -> None:
        for process in families[index]:
            action(process)

    with ThreadPoolExecutor(len(servers)) as threads:
        try:
            for index in range(len(servers)):
                signal(index, psutil.Process.suspend)
            runs = [
                threads.submit(run_batch, server.client, lines) for server, lines in zip(servers, batches, strict=True)
            ]
            while unfinished := [index for index, run in enumerate(runs) if not run.done()]:
                for index in unfinished:
                    start = time.perf_counter()
                    signal(index, psutil.Process.resume)
                    wait([runs[index]], SLICE_SECONDS)
                    signal(index, psutil.Process.suspend)
                    seconds[index] += time.perf_counter() - start
        finally:
            for index in range(len(servers)):
                signal(index, psutil.Process.resume)
    return [replace(run.result(), seconds=own) for run, own in zip(runs, seconds, strict=True)]


def timed_in_slices(contenders: list[tuple[Path, list[Json]]], model: Path, threads: int) -> list[Run]:
    """Takes each contender's checkout and batch, and runs them on fresh servers."""
    with ExitStack() as stack:
        servers = []
        for checkout, _ in contenders:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            servers.append(stack.enter_context(started_prefixq(model, threads, folder, checkout=checkout)))
        return _run_in_slices(servers, [lines for _, lines in contenders])


def time_ratio(checkouts: list[Path], model: Path, threads: int, lines: list[Json]) -> float:
    """The first checkout's time over the second's."""
    first, second = timed_in_slices([(checkout, lines) for checkout in checkouts], model, threads)
    if first.generated_tokens != second.generated_tokens:
        raise SystemExit("the two generated different numbers of tokens, so their times don't compare")
    return first.seconds / second.seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, required=True, help="a .gguf file")
    parser.add_argument("--checkout", type=Path, required=True, help="the other one; it runs on this one's packages")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--scale", type=float, default=1.0)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if not (arguments.checkout / "workers").is_dir():
        parser.error(f"{arguments.checkout} is no checkout of prefixq")

    checkouts = [Path(__file__).parents[1], arguments.checkout.resolve()]
    print("| workload | this checkout's time over the other's: median (range) |\n| --- | --- |")
    for name in arguments.workloads:
        lines = batch(name, scale=arguments.scale)
        ratios = [time_ratio(checkouts, arguments.model, arguments.threads, lines) for _ in range(arguments.rounds)]
        print(f"| {name} | {statistics.median(ratios):.3f} ({min(ratios):.3f} to {max(ratios):.3f}) |", flush=True)


if __name__ == "__main__":
    main()
