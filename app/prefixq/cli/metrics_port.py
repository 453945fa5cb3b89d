"""The metrics port of a process that has no API."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from prefixq.cli.failure import fail
from prefixq.cli.options import option

if TYPE_CHECKING:
    from prometheus_client.registry import Collector


@dataclass(frozen=True)
class MetricsPort:
    metrics_port: Annotated[
        int | None, option("--metrics-port", "Serves /metrics. [default: none]", min=1, max=65535)
    ] = None
    metrics_host: Annotated[str, option("--metrics-host", "The address of that port.")] = "127.0.0.1"

    def open(self, *collectors: "Collector") -> None:
        """Serves the process's own metrics and the collectors' in a thread, if a port was given."""
        from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server

        if not self.metrics_port:
            return
        registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        for collector in collectors:
            registry.register(collector)
        try:
            start_http_server(self.metrics_port, self.metrics_host, registry)
        except OSError as error:
            fail(f"cannot listen on {self.metrics_host}:{self.metrics_port} ({error.strerror}); change --metrics-port")
