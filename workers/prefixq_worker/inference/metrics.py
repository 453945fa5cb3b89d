"""A worker's Prometheus metrics. The three token counters add up the `usage` of the results it committed."""

import threading
import time
from collections.abc import Iterator, Mapping

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from prefixq.store.results import Result
from prefixq_engine.checkpoints.tally import OUTCOMES, Tally
from prefixq_engine.engine import Engine
from prefixq_engine.planning.history import Miss
from prefixq_engine.request import Completion

SECONDS = (0.05, 0.25, 1, 2.5, 5, 15, 30, 60, 180, 600, 1800, 3600, 4 * 3600, 12 * 3600, 86400)
ROWS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024)


class WorkerMetrics(Collector):
    def __init__(self, model: str, engine: Engine) -> None:
        self._model, self._engine = model, engine
        self._books = CollectorRegistry()
        self.lock = threading.Lock()
        """Held from a commit until it is counted, so that whoever has seen a result finds it in the counters."""

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"prefixq_{name}_tokens", meaning, ["model", *labels], registry=self._books)

        def histogram(name: str, meaning: str, buckets: tuple[float, ...]) -> Histogram:
            return Histogram(f"prefixq_{name}", meaning, ["model"], registry=self._books, buckets=buckets).labels(model)

        self._prefill = counter("prefill", "Prompt tokens computed for completed jobs.").labels(model)
        cached = counter("cached", "Prompt tokens of completed jobs that were reused.", "tier")
        self._cached, self._restored = cached.labels(model, "memory"), cached.labels(model, "checkpoint")
        self._generated = counter("generated", "Tokens generated for completed jobs.").labels(model)
        recomputed = counter("recomputed", "Prefilled tokens that earlier work had computed too.", "reason")
        self._recomputed = {reason: recomputed.labels(model, reason) for reason in Miss}
        self._wait = histogram("job_wait_seconds", "From a job's submission to its first step.", SECONDS)
        self._run = histogram("job_run_seconds", "From a job's first step to its last token.", SECONDS)
        self._rows = histogram("step_tokens", "Tokens that one step runs through the model.", ROWS)
        self._counted_rows = self._refused_tokens = 0

    def count(self, result: Result, *, committed: bool) -> None:
        prefilled = result.prompt_tokens - result.cached_tokens
        if committed:
            self._prefill.inc(prefilled)
            self._cached.inc(result.cached_tokens - result.restored_tokens)
            self._restored.inc(result.restored_tokens)
            self._generated.inc(result.generated_tokens)
        else:
            self._refused_tokens += prefilled + max(0, result.generated_tokens - 1)

    def count_completion(self, completion: Completion, submitted_at: float) -> None:
        self._wait.observe(completion.started_at - submitted_at)
        self._run.observe(time.monotonic() - completion.started_at)
        for reason, tokens in completion.missed.items():
            self._recomputed[reason].inc(tokens)

    def count_step(self) -> None:
        if rows := self._engine.computed_tokens - self._counted_rows:
            self._rows.observe(rows)
            self._counted_rows += rows

    def collect(self) -> Iterator[Metric]:
        # A commit may hang with the database, and the metrics are most wanted then.
        locked = self.lock.acquire(timeout=2)
        families = list(self._books.collect())
        if locked:
            self.lock.release()
        for family in families:
            family.samples = [sample for sample in family.samples if not sample.name.endswith("_created")]
            yield family
        yield from self._of_engine()

    def exposition(self) -> bytes:
        return generate_latest(self)

    def _of_engine(self) -> Iterator[Metric]:
        engine, counter, gauge = self._engine, CounterMetricFamily, GaugeMetricFamily
        discarded = engine.discarded_tokens + self._refused_tokens
        yield self._family(
            counter, "discarded_tokens", "Tokens computed in vain: redone, cancelled or refused.", discarded
        )
        yield self._family(gauge, "running_sequences", "Jobs that take part in steps now.", engine.running)
        yield self._family(
            gauge,
            "kernel_fallbacks",
            "Kernels that failed their check, and were replaced.",
            len(engine.backend.fallbacks),
        )
        use = engine.memory_use()
        for index, (name, meaning) in enumerate((("used", "in use"), ("capacity", "there is"))):
            sizes = {kind: pair[index] for kind, pair in use.items()}
            yield self._family(
                gauge, f"cache_{name}_bytes", f"Cache memory {meaning}, by kind of state.", sizes, "kind"
            )
        tally = engine.checkpoints.tally if engine.checkpoints else Tally()
        for direction, outcomes in OUTCOMES.items():
            counts = {outcome: tally.outcomes[direction, outcome] for outcome in outcomes}
            yield self._family(
                counter, f"checkpoint_{direction}s", f"Tries to {direction} a checkpoint.", counts, "outcome"
            )
        for unit, totals in (("bytes", tally.bytes), ("seconds", tally.seconds)):
            amounts = {direction: totals[direction] for direction in OUTCOMES}
            yield self._family(
                counter, f"checkpoint_{unit}", f"The {unit} of checkpoint traffic.", amounts, "direction"
            )

    def _family(
        self,
        kind: type[CounterMetricFamily | GaugeMetricFamily],
        name: str,
        meaning: str,
        values: float | Mapping[str, float],
        *label: str,
    ) -> Metric:
        family = kind(f"prefixq_{name}", meaning, labels=["model", *label])
        for key, value in values.items() if isinstance(values, Mapping) else [("", values)]:
            family.add_metric([self._model, key][: 1 + len(label)], value)
        return family
