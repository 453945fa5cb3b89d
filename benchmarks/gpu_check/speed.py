"""One model on the five workloads, and in the two runs that give its shares of the device's rates."""

import time
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.gpu_check.prompts import requests
from benchmarks.gpu_check.rates import Rates, time_decode, time_prefill
from benchmarks.gpu_check.report import Report, row, table
from benchmarks.gpu_check.runs import require_kernels, run
from benchmarks.gpu_check.shapes import Sizes, shape_of
from benchmarks.gpu_check.weights import q4_k_m, write_model
from benchmarks.workloads import WORKLOADS
from prefixq_engine.engine import Engine
from prefixq_engine.request import Request
from prefixq_engine.settings import EngineSettings


@dataclass(frozen=True)
class Load:
    scale: float
    batch: int
    length: int
    """Of the prompts of the runs that are not workloads."""
    cache_memory: int | None = None


@dataclass
class Timings:
    """What the peers are compared with."""

    workloads: dict[str, float] = field(default_factory=dict)
    sample: list[Request] = field(default_factory=list)
    sample_seconds: float = 0.0


def time_model(name: str, sizes: Sizes, path: Path, device: str, load: Load, rates: Rates, report: Report) -> Timings:
    report.time_left(0.85)  # Loading cannot be interrupted.
    file, timings, start = write_model(path, shape_of(sizes), q4_k_m), Timings(), time.perf_counter()
    engine = Engine(file, EngineSettings(load.cache_memory, device=device))
    loading = time.perf_counter() - start
    for workload in WORKLOADS:
        run(engine, requests(engine, workload, min(load.scale, 1), seed=1), report)
    table(
        f"{name} in Q4_K and Q6_K: {sum(tensor.elements for tensor in file.tensors.values()) / 1e6:,.0f} M random "
        f"parameters, held in {engine.backend.weight_bytes / 1e6:,.0f} MB, loaded in {loading:.0f} s "
        f"on {engine.backend.name}. Workloads at scale {load.scale:g}, from tokens to tokens.",
        *("workload", "requests", "seconds", "prefilled", "cached", "generated"),
    )
    for workload in WORKLOADS:
        with report.attempt(f"{name} {workload}"):
            engine.reset()
            batch = requests(engine, workload, load.scale)
            done = run(engine, batch, report)
            timings.workloads[workload] = done.seconds
            cached = sum(answer.cached_tokens for answer in done.answers)
            prefilled = sum(len(request.prompt) for request in batch) - cached
            generated = sum(len(answer.tokens) for answer in done.answers)
            row(workload, len(batch), f"{done.seconds:.2f}", prefilled, cached, generated)

    table(
        f"{name}: prefill's products and attention against the matrix rate, and the weights and state that decode "
        "reads against the memory rate.",
        *("run", "tokens a second", "rate", "share", "target"),
    )
    for part, timed in {"prefill": time_prefill, "decode": time_decode}.items():
        with report.attempt(f"{name} {part}"):
            engine.reset()
            timed(engine, sizes, rates, load.batch, load.length, report)
    with report.attempt(f"{name} sample"):
        engine.reset()
        timings.sample = requests(engine, "unique", load.scale)[: load.batch]
        timings.sample_seconds = run(engine, timings.sample, report).seconds
    with report.attempt(f"{name} kernels"):
        require_kernels(engine)
    return timings
