"""One model in the two runs that give its shares of the device's rates, and on the workloads."""

from dataclasses import dataclass, field, replace
from importlib.util import find_spec

from benchmarks.gpu_check.answers import Answered, check_forms, with_sample
from benchmarks.gpu_check.prompts import requests
from benchmarks.gpu_check.rates import Rates, time_decode, time_prefill
from benchmarks.gpu_check.report import Report, Skipped, row, table
from benchmarks.gpu_check.runs import require_kernels, run
from benchmarks.gpu_check.shapes import Sizes
from benchmarks.workloads import GPU_WORKLOADS
from prefixq_engine.engine import Engine
from prefixq_engine.request import Request

FIRST_WORKLOADS = ("varied", "classify", "schema")
"""They show most: mixed steps, a shared prefix, and masks."""
WARM_UP_SCALE = 1 / 4


@dataclass(frozen=True)
class Load:
    scale: float
    batch: int
    length: int
    """Of the prompts of the runs that are not workloads."""
    cache_memory: int | None = None


@dataclass
class Timings:
    """What the reference and the peers are compared with."""

    workloads: dict[str, float] = field(default_factory=dict)
    answers: dict[str, list[Answered]] = field(default_factory=dict)
    """By workload, those that have logprobs."""
    sample: list[Request] = field(default_factory=list)
    sample_seconds: float = 0.0


def time_model(name: str, engine: Engine, sizes: Sizes, load: Load, rates: Rates, report: Report) -> Timings:
    """The engine is not reset between runs, since it would capture its graphs again. Their salts keep them apart."""
    timings = Timings()
    table(
        f"{name}: prefill's products and attention against the matrix rate, and the weights and state that decode "
        "reads against the memory rate.",
        *("run", "tokens a second", "rate", "share", "target"),
    )
    for part, timed in {"prefill": time_prefill, "decode": time_decode}.items():
        with report.attempt(f"{name} {part}"):
            _warm_up(engine, "unique", load, report)
            timed(engine, sizes, rates, load.batch, load.length, report)

    table(
        f"{name}: workloads at scale {load.scale:g}, from tokens to tokens.",
        *("workload", "requests", "seconds", "prefilled", "cached", "generated", "steps with a graph"),
    )
    for workload in dict.fromkeys([*FIRST_WORKLOADS, *GPU_WORKLOADS]):
        with report.attempt(f"{name} {workload}"):
            _time_workload(engine, workload, load, timings, report)
    with report.attempt(f"{name} sample"):
        timings.sample = requests(engine, "unique", load.scale, seed=2)[: load.batch]
        timings.sample_seconds = run(engine, timings.sample, report).seconds
    with report.attempt(f"{name} kernels"):
        require_kernels(engine)
    return timings


def _time_workload(engine: Engine, workload: str, load: Load, timings: Timings, report: Report) -> None:
    if workload == "schema" and not find_spec("llguidance"):
        raise Skipped("since llguidance is not installed")
    _warm_up(engine, workload, load, report)
    batch = with_sample(requests(engine, workload, load.scale))
    done = run(engine, batch, report)
    cached = sum(answer.cached_tokens for answer in done.answers)
    prefilled = sum(len(request.prompt) for request in batch) - cached
    generated = sum(len(answer.tokens) for answer in done.answers)
    row(workload, len(batch), f"{done.seconds:.2f}", prefilled, cached, generated, f"{done.graph_share:.0%}")

    answered = [Answered(request, answer) for request, answer in zip(batch, done.answers, strict=True)]
    timings.workloads[workload] = done.seconds
    timings.answers[workload] = [each for each in answered if each.request.logprobs is not None]
    check_forms(answered)


def _warm_up(engine: Engine, workload: str, load: Load, report: Report) -> None:
    """A few requests with short answers, for what is done only once."""
    few = requests(engine, workload, min(load.scale, WARM_UP_SCALE), seed=1)[: load.batch]
    run(engine, with_sample([replace(request, max_tokens=2) for request in few]), report)
