"""A worker's Prometheus metrics."""

import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

from prometheus_client import Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from prefixq.store.results import Result
from prefixq_engine.checkpoints.stats import OUTCOMES, TransferStats
from prefixq_engine.engine import Engine
from prefixq_engine.request import Miss

SECONDS_BUCKETS = (0.05, 0.25, 1, 2.5, 5, 15, 30, 60, 180, 600, 1800, 3600, 4 * 3600, 12 * 3600, 86400)
TOKEN_BUCKETS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024)
COMMIT_WAIT_SECONDS = 2
"""How long a scrape waits for a commit. One may hang with the database, and the metrics are most wanted then."""

FamilyType = type[CounterMetricFamily | GaugeMetricFamily]


class ResultCounters:
    """Adds up the `usage` of the results that a worker has committed. Only the database thread counts."""

    def __init__(self, model: str) -> None:
        self._commit_lock = threading.Lock()
        prefill = _token_counter("prefill", "Prompt tokens computed for completed jobs.")
        cached = _token_counter("cached", "Prompt tokens of completed jobs that were reused.", "tier")
        generated = _token_counter("generated", "Tokens generated for completed jobs.")
        reused = Counter("prefixq_reused_answers", "Jobs that got a stored answer.", ["model"], registry=None)
        self._counters = (prefill, cached, generated, reused)
        self._prefill = prefill.labels(model)
        self._from_memory = cached.labels(model, "memory")
        self._from_checkpoints = cached.labels(model, "checkpoint")
        self._from_answers = cached.labels(model, "answer")
        self._generated = generated.labels(model)
        self._reused = reused.labels(model)
        self.refused_tokens = 0
        """The tokens that were computed for results which the database refused."""

    @contextmanager
    def committing(self) -> Iterator[None]:
        """Commit and count inside this block, so that whoever has seen a result finds it in the counters."""
        with self._commit_lock:
            yield

    def count(self, result: Result, *, committed: bool) -> None:
        prefilled = result.prompt_tokens - result.cached_tokens
        if not committed:
            self.refused_tokens += prefilled + max(0, result.generated_tokens - 1)  # The last token is never run.
            return
        if result.reused_answers:
            self._reused.inc()
            self._from_answers.inc(result.cached_tokens)
            return
        self._prefill.inc(prefilled)
        self._from_memory.inc(result.cached_tokens - result.restored_tokens)
        self._from_checkpoints.inc(result.restored_tokens)
        self._generated.inc(result.generated_tokens)

    def families(self) -> list[Metric]:
        """Return the counters, after waiting briefly for a commit that is under way. Any thread may ask."""
        locked = self._commit_lock.acquire(timeout=COMMIT_WAIT_SECONDS)
        try:
            return _families_of(self._counters)
        finally:
            if locked:
                self._commit_lock.release()


class WorkerMetrics(Collector):
    """All of a worker's metrics. The engine's thread calls the `count` methods, and any thread may collect."""

    def __init__(self, model: str, engine: Engine) -> None:
        self.results = ResultCounters(model)
        self._model = model
        self._engine = engine
        self._counted_tokens = 0

        recomputed = _token_counter("recomputed", "Prefilled tokens that earlier work had computed too.", "reason")
        wait = _histogram("job_wait_seconds", "From a job's submission to its first step.", SECONDS_BUCKETS)
        run = _histogram("job_run_seconds", "From a job's first step to its last token.", SECONDS_BUCKETS)
        step = _histogram("step_tokens", "Tokens that one step runs through the model.", TOKEN_BUCKETS)
        self._collectors = (recomputed, wait, run, step)
        self._recomputed: dict[str, Counter] = {reason: recomputed.labels(model, reason) for reason in Miss}
        self._wait_seconds = wait.labels(model)
        self._run_seconds = run.labels(model)
        self._step_tokens = step.labels(model)

    def count_job(self, *, submitted_at: float, started_at: float, recomputed: Mapping[str, int]) -> None:
        """Count a job that has just completed. Takes times by `time.monotonic`, and tokens by reason."""
        self._wait_seconds.observe(started_at - submitted_at)
        self._run_seconds.observe(time.monotonic() - started_at)
        for reason, tokens in recomputed.items():
            self._recomputed[reason].inc(tokens)

    def count_step(self) -> None:
        tokens = self._engine.computed_tokens - self._counted_tokens
        if tokens:
            self._step_tokens.observe(tokens)
            self._counted_tokens += tokens

    def collect(self) -> Iterator[Metric]:
        yield from self.results.families()
        yield from _families_of(self._collectors)
        yield from self._engine_families()
        yield from self._cache_families()
        yield from self._checkpoint_families()

    def exposition(self) -> bytes:
        """Return the metrics in Prometheus's text format."""
        return generate_latest(self)

    def _engine_families(self) -> Iterator[Metric]:
        discarded = self._engine.discarded_tokens + self.results.refused_tokens
        meaning = "Tokens computed in vain: redone, cancelled or refused."
        yield self._single(CounterMetricFamily, "discarded_tokens", meaning, discarded)
        meaning = "Jobs that take part in steps now."
        yield self._single(GaugeMetricFamily, "running_sequences", meaning, self._engine.running)
        meaning = "Kernels that failed their check, and were replaced."
        yield self._single(GaugeMetricFamily, "kernel_fallbacks", meaning, len(self._engine.backend.fallbacks))

    def _cache_families(self) -> Iterator[Metric]:
        memory = self._engine.memory_use()
        used = {kind: used_bytes for kind, (used_bytes, _) in memory.items()}
        capacity = {kind: capacity_bytes for kind, (_, capacity_bytes) in memory.items()}
        meaning = "Cache memory in use, by kind of state."
        yield self._labelled(GaugeMetricFamily, "cache_used_bytes", meaning, "kind", used)
        meaning = "Cache memory there is, by kind of state."
        yield self._labelled(GaugeMetricFamily, "cache_capacity_bytes", meaning, "kind", capacity)

    def _checkpoint_families(self) -> Iterator[Metric]:
        stats = self._engine.checkpoints.stats if self._engine.checkpoints else TransferStats()
        for direction, outcomes in OUTCOMES.items():
            counts = {outcome: stats.outcomes[direction, outcome] for outcome in outcomes}
            meaning = f"Tries to {direction} a checkpoint."
            yield self._labelled(CounterMetricFamily, f"checkpoint_{direction}s", meaning, "outcome", counts)
        for unit, totals in (("bytes", stats.bytes), ("seconds", stats.seconds)):
            amounts = {direction: totals[direction] for direction in OUTCOMES}
            meaning = f"The {unit} of checkpoint traffic."
            yield self._labelled(CounterMetricFamily, f"checkpoint_{unit}", meaning, "direction", amounts)

    def _single(self, family_type: FamilyType, name: str, meaning: str, value: float) -> Metric:
        family = family_type(f"prefixq_{name}", meaning, labels=["model"])
        family.add_metric([self._model], value)
        return family

    def _labelled(
        self, family_type: FamilyType, name: str, meaning: str, label: str, values: Mapping[str, float]
    ) -> Metric:
        family = family_type(f"prefixq_{name}", meaning, labels=["model", label])
        for label_value, value in values.items():
            family.add_metric([self._model, label_value], value)
        return family


def _token_counter(name: str, meaning: str, *labels: str) -> Counter:
    return Counter(f"prefixq_{name}_tokens", meaning, ["model", *labels], registry=None)


def _histogram(name: str, meaning: str, buckets: tuple[float, ...]) -> Histogram:
    return Histogram(f"prefixq_{name}", meaning, ["model"], registry=None, buckets=buckets)


def _families_of(collectors: Iterable[Collector]) -> list[Metric]:
    """Collect them, without the `_created` series that the client library adds."""
    families = [family for collector in collectors for family in collector.collect()]
    for family in families:
        family.samples = [sample for sample in family.samples if not sample.name.endswith("_created")]
    return families
