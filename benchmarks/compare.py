"""Run the workloads through prefixq's service and through its peers, in turns, and print the ratios."""

import argparse
import os
import signal
import statistics
import sys
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.contenders import Json, Run, run_prefixq
from benchmarks.peers import (
    HYBRID_SETTINGS,
    IK_SETTINGS,
    LLAMA_SETTINGS,
    ONE_AT_A_TIME,
    LlamaServer,
    Peer,
    RunningServer,
    Vllm,
)
from benchmarks.process import connect
from benchmarks.workloads import WORKLOADS, batch
from prefixq_engine.weights.gguf_file import read_gguf

LLAMA = "llama-server"


@dataclass
class Result:
    """Of one workload."""

    ours: list[Run] = field(default_factory=list)
    theirs: dict[str, dict[str, list[Run]]] = field(default_factory=lambda: defaultdict(lambda: defaultdict(list)))
    """By peer and settings."""

    def best(self, peer: str) -> tuple[str, list[Run]]:
        return min(self.theirs[peer].items(), key=lambda item: _median(item[1]))

    def ratio(self, peer: str) -> float:
        return _median(self.best(peer)[1]) / _median(self.ours)

    @property
    def fastest(self) -> str:
        return min(self.theirs, key=self.ratio)


def main() -> None:
    arguments = _arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    options = ["--cache-memory", arguments.cache_memory] if arguments.cache_memory else []
    options += ["--dtype", arguments.dtype] if arguments.dtype else []
    results = {name: Result() for name in arguments.workloads + [ONE_AT_A_TIME] * arguments.one_at_a_time}
    with ExitStack() as stack:
        peers = _peers(arguments, stack)
        for turn in range(arguments.rounds):
            for name, result in results.items():
                lines = _lines(name, arguments.seed + (turn if arguments.peer_url else 0), arguments.scale)
                alone, label = name == ONE_AT_A_TIME, f"round {turn + 1}, {name}"
                ours = run_prefixq(arguments.model, arguments.threads, lines, *options, one_at_a_time=alone)
                print(f"{label}, prefixq: {ours}", file=sys.stderr)
                result.ours.append(ours)
                for peer in peers:
                    for settings, runner in list(peer.runners(name).items())[: arguments.settings]:
                        run = runner(lines)
                        print(f"{label}, {peer.name} ({settings}): {run}", file=sys.stderr)
                        if run.generated_tokens != ours.generated_tokens:
                            raise SystemExit(f"{peer.name} generated another number of tokens, so times don't compare")
                        result.theirs[peer.name][settings].append(run)
            print(f"## After round {turn + 1} of {arguments.rounds}", *_report(results, peers), sep="\n\n", flush=True)
            print(flush=True)


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, required=True, help="a .gguf file")
    parser.add_argument("--llama-server", type=Path, help="a natively built binary")
    parser.add_argument("--ik-llama-server", type=Path, help="ik_llama.cpp's, natively built")
    parser.add_argument("--vllm", type=Path, help="the executable of a build for the CPU")
    parser.add_argument("--vllm-model", type=Path, help="a folder with the same model as safetensors")
    parser.add_argument(
        "--peer-url",
        help="a running OpenAI-compatible server. Its cache cannot be reset, so each round takes the next seed, "
        "for all contenders. Restart it, or change --seed, before comparing again",
    )
    parser.add_argument("--peer-model", default="default", help="the model's name at --peer-url")
    parser.add_argument("--workloads", nargs="*", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument(
        "--one-at-a-time", action="store_true", help="also send a few `unique` requests, each after the last's answer"
    )
    parser.add_argument("--scale", type=float, default=1.0)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--cache-memory", help="passed to prefixq")
    parser.add_argument("--dtype", help="passed to prefixq")
    parser.add_argument("--rounds", type=int, default=3, help="the contenders take turns; the table has the medians")
    parser.add_argument("--settings", type=int, help="try only so many of a peer's settings, the likeliest first")
    arguments = parser.parse_args()
    if bool(arguments.vllm) != bool(arguments.vllm_model):
        parser.error("--vllm and --vllm-model go together")
    if arguments.settings is not None and arguments.settings < 1:
        parser.error("--settings must be at least 1")
    if not (arguments.workloads or arguments.one_at_a_time):
        parser.error("name a workload, or give --one-at-a-time")
    if empty := [name for name in arguments.workloads if not batch(name, scale=arguments.scale)]:
        parser.error(f"{empty[0]} has no requests at this --scale")
    return arguments


def _peers(arguments: argparse.Namespace, stack: ExitStack) -> list[Peer]:
    model, threads = arguments.model, arguments.threads
    peers: list[Peer] = []
    if arguments.llama_server:
        settings = LLAMA_SETTINGS if read_gguf(model).get("ssm.state_size") is None else HYBRID_SETTINGS
        peers.append(LlamaServer(LLAMA, arguments.llama_server, model, threads, settings, "-lv", "4"))
    if arguments.ik_llama_server:
        quiet = "--log-disable"  # Or it writes llama.log into the current folder.
        peers.append(LlamaServer("ik_llama.cpp", arguments.ik_llama_server, model, threads, IK_SETTINGS, quiet))
    if arguments.peer_url:
        client = stack.enter_context(connect(arguments.peer_url.rstrip("/").removesuffix("/v1")))
        peers.append(RunningServer(client, arguments.peer_model))
    if arguments.vllm:
        peers.append(stack.enter_context(Vllm.serving(arguments.vllm, arguments.vllm_model, threads)))
    return peers


def _lines(name: str, seed: int, scale: float) -> list[Json]:
    if name == ONE_AT_A_TIME:  # A seed of its own, as a running server may have cached `unique`.
        return batch("unique", ~seed)[: max(2, round(8 * scale))]
    return batch(name, seed, scale)


def _report(results: dict[str, Result], peers: list[Peer]) -> list[str]:
    times, details = [], []
    for name, result in results.items():
        row = {"workload": name, "prefixq, s": _seconds(result.ours)}
        details.append(_detail(name, "prefixq", _memory(result.ours), result.ours))
        for peer in result.theirs:
            settings, runs = result.best(peer)
            row[f"{peer}, s"] = _seconds(runs)
            details.append(_detail(name, peer, f"`{settings}`", runs))
        if LLAMA in result.theirs:
            row[f"ratio to {LLAMA}"] = f"{result.ratio(LLAMA):.2f}"
        if result.theirs:
            row["ratio to the fastest"] = f"{result.ratio(result.fastest):.2f} ({result.fastest})"
        times.append(row)

    batches = {name: result for name, result in results.items() if name in WORKLOADS and result.theirs}
    shared = {name: each.ratio(LLAMA) for name, each in batches.items() if name != "unique" and LLAMA in each.theirs}
    fastest = {name: each.ratio(each.fastest) for name, each in batches.items()}
    means = [
        f"Geometric mean against {whom}, over {', '.join(ratios)}: {statistics.geometric_mean(ratios.values()):.2f}"
        for whom, ratios in ((LLAMA, shared), ("the fastest peer", fastest))
        if ratios
    ]
    return [_table(times), *means, _table(details), *(f"{peer.name}: {peer.about}" for peer in peers)]


def _detail(workload: str, contender: str, note: str, runs: list[Run]) -> dict[str, str]:
    prefill = statistics.median_low(run.prefill_tokens for run in runs)
    return {"workload": workload, "contender": contender, "prefill": f"{prefill:,}", "settings or peak memory": note}


def _memory(runs: list[Run]) -> str:
    """The worker is the largest process that the server starts. Pages that processes share count for each."""
    if not (workers := [peak for run in runs for peak in run.peak_bytes[1:]]):
        return "not measured"
    return (
        f"worker {max(workers) / 1e6:,.0f} MB, all processes {max(sum(run.peak_bytes) for run in runs) / 1e6:,.0f} MB"
    )


def _table(rows: list[dict[str, str]]) -> str:
    cells = [list(rows[0]), ["---"] * len(rows[0]), *(list(row.values()) for row in rows)]
    return "\n".join(f"| {' | '.join(row)} |" for row in cells)


def _median(runs: list[Run]) -> float:
    return statistics.median(run.seconds for run in runs)


def _seconds(runs: list[Run]) -> str:
    times = [run.seconds for run in runs]
    return f"{_median(runs):.1f}" + (f" ({min(times):.1f} to {max(times):.1f})" if len(runs) > 1 else "")


if __name__ == "__main__":
    main()
