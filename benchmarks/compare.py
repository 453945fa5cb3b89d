"""Run the workloads through prefixq's service and through llama-server, on the same GGUF, and print the ratios."""

import argparse
import os
import statistics
import subprocess
import sys
from pathlib import Path

from benchmarks.contenders import PeerSettings, Run, run_llama_server, run_prefixq
from benchmarks.workloads import WORKLOADS, batch
from prefixq_engine.weights.gguf_file import read_gguf

# With separate requests, llama-server gets reuse (one slot) or batching (many), so each workload has its own best.
ONE_SLOT = [PeerSettings(1, "-fa off"), PeerSettings(1, "-fa on")]
PEER_SETTINGS = {
    "classify": ONE_SLOT,
    "docqa": ONE_SLOT[::-1],
    "agent": ONE_SLOT[::-1],
    "samples": [PeerSettings(24, "-kvu -fa off", merge=True), PeerSettings(24, "-kvu -fa on", merge=True)],
    "unique": [PeerSettings(32, "-fa on"), PeerSettings(16, "-fa on"), PeerSettings(16, "-fa off")],
}
# On a hybrid model it can only go back to a checkpoint, and it takes one a micro-batch before each prompt's end.
HYBRID_SETTINGS = [
    PeerSettings(1, f"-fa {flash} -cms 0 -ub {micro_batch}")
    for flash, micro_batch in (("on", 32), ("on", 512), ("on", 128), ("off", 32))
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, required=True, help="a .gguf file")
    parser.add_argument("--llama-server", type=Path, required=True, help="a natively built binary")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--scale", type=float, default=1.0)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--rounds", type=int, default=3, help="the two take turns; the table has the medians")
    parser.add_argument("--settings", type=int, help="try only so many of the peer's settings, the likeliest first")
    arguments = parser.parse_args()
    binary, model, threads = arguments.llama_server, arguments.model, arguments.threads
    hybrid = read_gguf(model).get("ssm.state_size") is not None

    rows, ratios, system_info = [], {}, ""
    for name in arguments.workloads:
        lines = batch(name, scale=arguments.scale)
        ours: list[Run] = []
        candidates = HYBRID_SETTINGS if hybrid and name != "unique" else PEER_SETTINGS[name]
        theirs: dict[PeerSettings, list[Run]] = {settings: [] for settings in candidates[: arguments.settings]}
        for _ in range(arguments.rounds):
            ours.append(run_prefixq(model, threads, lines))
            print(f"{name}, prefixq: {ours[-1]}", file=sys.stderr)
            for settings, runs in theirs.items():
                run, system_info = run_llama_server(binary, model, threads, lines, settings)
                print(f"{name}, llama-server {settings}: {run}", file=sys.stderr)
                if run.generated_tokens != ours[-1].generated_tokens:
                    raise SystemExit("the two did not generate the same number of tokens, so their times don't compare")
                runs.append(run)
        best = min(theirs, key=lambda settings: _median(theirs[settings]))
        ratios[name] = _median(theirs[best]) / _median(ours)
        cells = [_seconds(ours), _seconds(theirs[best]), f"{ratios[name]:.2f}", f"{ours[0].prefill_tokens:,}"]
        rows.append(f"| {name} | {' | '.join(cells)} | {theirs[best][0].prefill_tokens:,} | `{best}` |")

    print("| workload | prefixq, s | llama-server, s | ratio | our prefill | its prefill | its settings |")
    print("| --- " * 7 + "|", *rows, sep="\n")
    if shared := [ratio for name, ratio in ratios.items() if name != "unique"]:
        print(f"\nGeometric mean over the workloads with shared prefixes: {statistics.geometric_mean(shared):.2f}")
    version = subprocess.run([binary, "--version"], capture_output=True, text=True)
    print(f"\n{version.stdout}{version.stderr}{system_info}")


def _median(runs: list[Run]) -> float:
    return statistics.median(run.seconds for run in runs)


def _seconds(runs: list[Run]) -> str:
    times = [run.seconds for run in runs]
    return f"{_median(runs):.1f}" + (f" ({min(times):.1f} to {max(times):.1f})" if len(runs) > 1 else "")


if __name__ == "__main__":
    main()
