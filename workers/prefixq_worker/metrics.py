"""A worker's Prometheus metrics. The three token counters add up the `usage` of the results it committed."""

import threading
from collections.abc import Mapping

from prometheus_client import CollectorRegistry, Counter, generate_latest

from prefixq.store.results import Result
from prefixq_engine.planning.history import Miss


class WorkerMetrics:
    def __init__(self, model: str) -> None:
        self._registry = CollectorRegistry()
        self.lock = threading.Lock()
        """Held from a commit until it is counted, so that whoever has seen a result finds it in the counters."""

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"prefixq_{name}_tokens", meaning, ["model", *labels], registry=self._registry)

        self._prefill = counter("prefill", "Prompt tokens computed for completed jobs.").labels(model)
        self._cached = counter("cached", "Prompt tokens of completed jobs that were reused.", "tier").labels(
            model, "memory"
        )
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
            self._cached.inc(result.cached_tokens)
            self._generated.inc(result.generated_tokens)
        else:
            self.discarded.inc(prefilled + result.generated_tokens)

    def count_misses(self, missed: Mapping[Miss, int]) -> None:
        for reason, tokens in missed.items():
            self._recomputed[reason].inc(tokens)

    def exposition(self) -> bytes:
        with self.lock:
            return generate_latest(self._registry)
