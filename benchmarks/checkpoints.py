"""Time restoring a prefix against prefilling it, and measure what writing checkpoints costs a batch."""

import argparse
import os
import random
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.contenders import metric, prefixq_serving, run_batch
from benchmarks.workloads import WORKLOADS, batch

PREFIX_TOKENS = 4000


def restoring(model: Path, threads: int) -> dict[str, float]:
    """The seconds that one request for one token takes, each time in a fresh server on the same data folder."""
    prefix, seconds = random.Random(0).choices(range(100, 500), k=PREFIX_TOKENS), {}
    with tempfile.TemporaryDirectory() as folder:
        for ending, case in enumerate(("prefilled", "restored from the page cache", "restored from the disk")):
            for path in Path(folder).rglob("*.safetensors") if "disk" in case else ():
                with path.open("rb") as file:
                    os.fsync(file.fileno())
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            with prefixq_serving(model, threads, Path(folder)) as client:
                start = time.perf_counter()
                answer = client.post("/v1/completions", json={"prompt": [*prefix, ending], "max_tokens": 1}).json()
                seconds[case] = time.perf_counter() - start
                if answer["usage"]["prompt_tokens_details"]["cached_tokens"] != (PREFIX_TOKENS if ending else 0):
                    raise SystemExit(f"the prefix was not {case}: {answer['usage']}")
                client.post("/v1/completions", json={"prompt": [*prefix, 9], "max_tokens": 1})  # Now it is shared.
    return seconds


def writing(model: Path, threads: int, workload: str, *options: str) -> tuple[float, float, float]:
    """The batch's seconds, the writer's seconds, and the bytes written."""
    with tempfile.TemporaryDirectory() as folder, prefixq_serving(model, threads, Path(folder), *options) as client:
        seconds = run_batch(client, batch(workload)).seconds
        busy, size = (metric(client, f"prefixq_checkpoint_{unit}_total", "write") for unit in ("seconds", "bytes"))
    return seconds, busy, size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, required=True, help="a .gguf file")
    parser.add_argument("--workloads", nargs="*", choices=WORKLOADS, default=["classify", "docqa"])
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    model, threads, rounds = arguments.model, arguments.threads, range(arguments.rounds)

    runs = [restoring(model, threads) for _ in rounds]
    medians = {case: statistics.median(run[case] for run in runs) for case in runs[0]}
    for case, seconds in medians.items():
        print(f"{PREFIX_TOKENS:,} tokens {case}: {seconds:.2f} s, {medians['prefilled'] / seconds:.0f} x", flush=True)
    for name in arguments.workloads:
        pairs = [(writing(model, threads, name), writing(model, threads, name, "--no-checkpoints")) for _ in rounds]
        seconds, busy, size = map(statistics.median, zip(*(on for on, _ in pairs), strict=True))
        ratios = sorted(on[0] / off[0] - 1 for on, off in pairs)
        print(
            f"{name}: {size / 2**20:.0f} MiB written in {busy:.2f} s of {seconds:.1f} s ({busy / seconds:.1%}); "
            f"against --no-checkpoints {statistics.median(ratios):+.1%} ({ratios[0]:+.1%} to {ratios[-1]:+.1%})",
            flush=True,
        )


if __name__ == "__main__":
    main()
