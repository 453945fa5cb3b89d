"""A worker's Prometheus metrics. The three token counters add up the `usage` of the results it committed."""

import threading
from collections.abc import Iterator, Mapping

from prometheus_client import CollectorRegistry, Counter, generate_latest
from prometheus_client.core import CounterMetricFamily, Metric
from prometheus_client.registry import Collector

from prefixq.store.results import Result
from prefixq_engine.checkpoints.tally import OUTCOMES, Tally
from prefixq_engine.engine import Engine
from prefixq_engine.planning.history import Miss


class _EngineCollector(Collector):
    def __init__(self, model: str, engine: Engine) -> None:
        self._model, self._engine = model, engine

    def collect(self) -> Iterator[Metric]:
        tally = self._engine.checkpoints.tally if self._engine.checkpoints else Tally()
        for direction, outcomes in OUTCOMES.items():
            counts = {outcome: tally.outcomes[direction, outcome] for outcome in outcomes}
            yield self._counter(f"checkpoint_{direction}s", f"Attempts to {direction} a checkpoint.", "outcome", counts)
        for unit, totals in (("bytes", tally.bytes), ("seconds", tally.seconds)):
            amounts = {direction: totals[direction] for direction in OUTCOMES}
            yield self._counter(f"checkpoint_{unit}", f"The {unit} of reading and writing them.", "direction", amounts)

    def _counter(self, name: str, meaning: str, label: str, values: Mapping[str, float]) -> Metric:
        family = CounterMetricFamily(f"prefixq_{name}", meaning, labels=["model", label])
        for key, value in values.items():
            family.add_metric([self._model, key], value)
        return family


class WorkerMetrics:
    def __init__(self, model: str, engine: Engine) -> None:
        self._registry = CollectorRegistry()
        self._registry.register(_EngineCollector(model, engine))
        self.lock = threading.Lock()
        """Held from a commit until it is counted, so that whoever has seen a result finds it in the counters."""

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"prefixq_{name}_tokens", meaning, ["model", *labels], registry=self._registry)

        self._prefill = counter("prefill", "Prompt tokens computed for completed jobs.").labels(model)
        cached = counter("cached", "Prompt tokens of completed jobs that were reused.", "tier")
        self._cached, self._restored = cached.labels(model, "memory"), cached.labels(model, "checkpoint")
        self._generated = counter("generated", "Tokens generated for completed jobs.").labels(model)
        recomputed = counter("recomputed", "Prefilled tokens that earlier work had computed too.", "reason")
        self._recomputed = {reason: recomputed.labels(model, reason) for reason in Miss}
        self.discarded = counter(
            "discarded", "Tokens computed again after a preemption, or for a job that was cancelled or taken away."
        ).labels(model)

    def count(self, result: Result, *, committed: bool) -> None:
        prefilled = result.prompt_tokens - result.cached_tokens
        if committed:
            self._prefill.inc(prefilled)
            self._cached.inc(result.cached_tokens - result.restored_tokens)
            self._restored.inc(result.restored_tokens)
            self._generated.inc(result.generated_tokens)
        else:
            self.discarded.inc(prefilled + result.generated_tokens)

    def count_misses(self, missed: Mapping[Miss, int]) -> None:
        for reason, tokens in missed.items():
            self._recomputed[reason].inc(tokens)

    def exposition(self) -> bytes:
        with self.lock:
            return generate_latest(self._registry)
