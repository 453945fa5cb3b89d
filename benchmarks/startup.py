"""Time `prefixq run` on one short request for one token, for this checkout and another, such as the last release's.

Importing torch takes the same time for both, so it is timed too, and the rest of a run is counted as prefixq's own.
The three take turns, since a shared machine's speed drifts. A first round fills the page cache, and does not count.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

BODY = {"model": "default", "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1, "temperature": 0}
LINE = {"custom_id": "only", "method": "POST", "url": "/v1/chat/completions", "body": BODY}


def _time_python(arguments: list[str], folder: Path, variables: dict[str, str]) -> float:
    environment = os.environ | variables
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its bytecode.
    command = [sys.executable, *arguments]
    start = time.perf_counter()
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    seconds = time.perf_counter() - start
    if result.returncode:
        raise SystemExit(f"{' '.join(command)} failed:\n{result.stderr[-2000:]}")
    return seconds


def time_run(checkout: Path, model: Path) -> float:
    """From the command's start to its exit, with a fresh data folder."""
    arguments = ["-m", "prefixq", "run", "in.jsonl", "-o", "out.jsonl", "--model", str(model), "--data-dir", "data"]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "in.jsonl").write_text(json.dumps(LINE) + "\n")
        return _time_python(arguments, Path(folder), {"PYTHONPATH": f"{checkout / 'app'}:{checkout / 'workers'}"})


def time_torch() -> float:
    return _time_python(["-c", "import torch"], Path.cwd(), {})


def _row(name: str, times: list[float], own: str = "") -> str:
    return f"| {name} | {statistics.median(times):.2f} ({min(times):.2f} to {max(times):.2f}) | {own} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, required=True, help="a .gguf file")
    parser.add_argument("--checkout", type=Path, required=True, help="the other one; it runs on this one's packages")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    if not (arguments.checkout / "workers").is_dir():
        parser.error(f"{arguments.checkout} is no checkout of prefixq")
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")

    model = arguments.model.resolve()
    this_times, other_times, torch_times = [], [], []
    for _ in range(1 + arguments.rounds):
        this_times.append(time_run(Path(__file__).resolve().parents[1], model))
        other_times.append(time_run(arguments.checkout.resolve(), model))
        torch_times.append(time_torch())
    del this_times[0], other_times[0], torch_times[0]

    this_own = statistics.median(this_times) - statistics.median(torch_times)
    other_own = statistics.median(other_times) - statistics.median(torch_times)
    print("| | seconds: median (range) | of those, prefixq's own |\n| --- | --- | --- |")
    print(_row("this checkout", this_times, f"{this_own:.2f}"))
    print(_row("the other", other_times, f"{other_own:.2f}"))
    print(_row("import torch", torch_times))
    print(f"\nThis checkout's own time over the other's: {this_own / other_own:.2f}")


if __name__ == "__main__":
    main()
