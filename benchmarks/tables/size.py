"""Label Parquet files of several sizes with `prefixq run`, and print the time and the command's own peak memory.

Exits with 1 if the memory is above its target.
"""

import argparse
import random
import re
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.workloads import HOW, WHAT, prose

MOST_MIB = 600


def write_rows(path: Path, count: int) -> None:
    """Writes one row group, with a short text that differs in each row, and a longer one that is not asked about."""
    rng = random.Random(0)
    notes = [prose(rng, 2) for _ in range(1000)]
    columns = {
        "id": [f"{number:08}" for number in range(count)],
        "text": [f"{rng.choice(HOW)} {rng.choice(WHAT)} {number}" for number in range(count)],
        "note": [f"{rng.choice(notes)} {number}" for number in range(count)],
    }
    pq.write_table(pa.table(columns), path, row_group_size=count)


def measure(model: str, count: int, folder: Path) -> tuple[float, float]:
    """Returns the seconds, and the MiB of the command's process without its worker."""
    write_rows(folder / "in.parquet", count)
    command = [sys.executable, "-m", "prefixq", "run", "in.parquet", "-o", "out.parquet", "--data-dir", "data"]
    command += ["--model", model, "--threads", "1", "--prompt", "Late? {text}", "--choices", "a,b", "--probabilities"]
    peak_kib = 0
    started = time.monotonic()
    with subprocess.Popen(command, cwd=folder) as process:
        while process.poll() is None:
            if found := re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
                peak_kib = int(found[1])
            time.sleep(0.05)
    seconds = time.monotonic() - started
    if process.returncode or pq.read_table(folder / "out.parquet", columns=["answer"]).drop_null().num_rows != count:
        raise SystemExit("not every row was answered")
    return seconds, peak_kib / 1024


def children_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, required=True, help="a very small .gguf file")
    parser.add_argument("--rows", type=int, nargs="+", default=[50_000, 500_000])
    arguments = parser.parse_args()
    peaks = []
    for count in arguments.rows:
        cpu_before = children_cpu_seconds()
        with tempfile.TemporaryDirectory() as folder:
            seconds, peak = measure(str(arguments.model.resolve()), count, Path(folder))
        cpu_seconds = children_cpu_seconds() - cpu_before
        print(
            f"{count:,} rows: {seconds:.0f} s, {cpu_seconds:.0f} s of CPU with the worker, {peak:.0f} MiB", flush=True
        )
        peaks.append(peak)
    raise SystemExit(int(max(peaks) > MOST_MIB))


if __name__ == "__main__":
    main()
