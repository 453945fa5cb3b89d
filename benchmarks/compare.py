"""Run the workloads through prefixq's service and through its peers, in turns, and print the ratios."""

import argparse
import os
import signal
import statistics
import sys
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks import peer_settings
from benchmarks.contenders import Json, Run, run_prefixq
from benchmarks.peers import LlamaServer, Peer, RunningServer, Vllm
from benchmarks.process import connect
from benchmarks.workloads import ONE_AT_A_TIME, WORKLOADS, batch
from prefixq_engine.weights.gguf_file import read_gguf


@dataclass
class Result:
    """Of one workload."""

    ours: list[Run] = field(default_factory=list)
    theirs: dict[tuple[str, str], list[Run]] = field(default_factory=dict)
    """By peer and settings."""
    given_up: dict[tuple[str, str], float] = field(default_factory=dict)
    """Likewise, the seconds after which a first run was stopped."""

    def best(self, peer: str) -> tuple[str, list[Run]] | None:
        """Its fastest settings and their runs, if any ran to the end."""
        own = [(settings, runs) for (name, settings), runs in self.theirs.items() if name == peer]
        return min(own, key=lambda item: _median(item[1]), default=None)

    @property
    def fastest(self) -> tuple[str, float]:
        """The peer, and its seconds."""
        (peer, _), runs = min(self.theirs.items(), key=lambda item: _median(item[1]))
        return peer, _median(runs)

    @property
    def ratio(self) -> float:
        return self.fastest[1] / _median(self.ours)

    def run_peer(self, peer: Peer, workload: str, lines: list[Json], most_settings: int | None, margin: float) -> None:
        """Runs each of its settings that may yet be within `margin` times the fastest peer's seconds."""
        for settings, runner in list(peer.runners(workload).items())[:most_settings]:
            key = (peer.name, settings)
            limit = margin * self.fastest[1] if self.theirs else None
            runs = self.theirs.get(key)
            if key in self.given_up or (runs and limit and _median(runs) > limit):
                continue
            try:
                run = runner(lines, None if runs else limit)
            except TimeoutError:
                assert limit
                self.given_up[key] = limit
                print(f"{workload}, {peer.name} ({settings}): over {limit:.2f} s", file=sys.stderr)
                continue
            print(f"{workload}, {peer.name} ({settings}): {run}", file=sys.stderr)
            if run.generated_tokens != self.ours[-1].generated_tokens:
                raise SystemExit(f"{peer.name} generated another number of tokens, so times don't compare")
            self.theirs.setdefault(key, []).append(run)


def main() -> None:
    arguments = _arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    options = ["--cache-memory", arguments.cache_memory] if arguments.cache_memory else []
    options += ["--dtype", arguments.dtype] if arguments.dtype else []
    scales = dict(arguments.workloads)
    if arguments.one_at_a_time:
        scales[ONE_AT_A_TIME] = 1.0
    results = {name: Result() for name in scales}
    with ExitStack() as stack:
        peers = _peers(arguments, stack)
        for turn in range(arguments.rounds):
            seed = arguments.seed + (turn if arguments.peer_url else 0)
            for name, result in results.items():
                lines = _lines(name, seed, scales[name] * arguments.scale)
                alone = name == ONE_AT_A_TIME
                ours = run_prefixq(arguments.model, arguments.threads, lines, *options, one_at_a_time=alone)
                print(f"{name}, prefixq: {ours}", file=sys.stderr)
                result.ours.append(ours)
                for peer in peers:
                    result.run_peer(peer, name, lines, arguments.settings, arguments.margin)
            print(f"## After round {turn + 1} of {arguments.rounds}", *_report(results, peers), sep="\n\n", flush=True)
            print(flush=True)


def _workload(text: str) -> tuple[str, float]:
    """A name, and its own scale."""
    name, _, scale = text.partition(":")
    if name not in WORKLOADS:
        raise argparse.ArgumentTypeError(f"{name!r} is no workload; choose from {', '.join(WORKLOADS)}")
    return name, float(scale or 1)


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
    parser.add_argument(
        "--workloads",
        nargs="*",
        type=_workload,
        default=[(name, 1.0) for name in WORKLOADS],
        help=f"of {', '.join(WORKLOADS)}. Each may have a scale of its own, as in docqa:0.25",
    )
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
    parser.add_argument(
        "--margin",
        type=float,
        default=2.0,
        help="a peer's setting that takes so many times as long as the fastest is stopped, and not run again",
    )
    arguments = parser.parse_args()
    if not arguments.margin >= 1:
        parser.error("--margin must be at least 1")
    if bool(arguments.vllm) != bool(arguments.vllm_model):
        parser.error("--vllm and --vllm-model go together")
    if arguments.settings is not None and arguments.settings < 1:
        parser.error("--settings must be at least 1")
    if not (arguments.workloads or arguments.one_at_a_time):
        parser.error("name a workload, or give --one-at-a-time")
    if empty := [name for name, scale in arguments.workloads if not batch(name, scale=scale * arguments.scale)]:
        parser.error(f"{empty[0]} has no requests at this --scale")
    return arguments


def _peers(arguments: argparse.Namespace, stack: ExitStack) -> list[Peer]:
    model, threads = arguments.model, arguments.threads
    peers: list[Peer] = []
    is_hybrid = read_gguf(model).get("ssm.state_size") is not None
    if arguments.llama_server:
        settings = peer_settings.HYBRID_LLAMA if is_hybrid else peer_settings.LLAMA
        peers.append(LlamaServer("llama-server", arguments.llama_server, model, threads, settings, "-lv", "4"))
    if arguments.ik_llama_server:
        settings = peer_settings.HYBRID_IK if is_hybrid else peer_settings.IK
        quiet = "--log-disable"  # Or it writes llama.log into the current folder.
        peers.append(LlamaServer("ik_llama.cpp", arguments.ik_llama_server, model, threads, settings, quiet))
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
        for peer in peers:
            if best := result.best(peer.name):
                settings, runs = best
                row[f"{peer.name}, s"] = _seconds(runs)
                details.append(_detail(name, peer.name, f"`{settings}`", runs))
            else:
                limits = [limit for (own, _), limit in result.given_up.items() if own == peer.name]
                row[f"{peer.name}, s"] = f"over {min(limits):.1f}"
        if peers:
            row["ratio to the fastest"] = f"{result.ratio:.2f} ({result.fastest[0]})"
        times.append(row)

    report = [_table(times)]
    ratios = {name: result.ratio for name, result in results.items() if name in WORKLOADS and peers}
    if ratios:
        mean = statistics.geometric_mean(ratios.values())
        report.append(f"Geometric mean against the fastest peer, over {', '.join(ratios)}: {mean:.2f}")
    return [*report, _table(details), *(f"{peer.name}: {peer.about}" for peer in peers)]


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
