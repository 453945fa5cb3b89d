"""The metrics that name the cause of an outage. Each process reports them for what it uses itself."""

from collections.abc import Iterator, Mapping
from typing import Protocol

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from prefixq.store.disk import Disk


class WatchedBroker(Protocol):
    def is_up(self) -> bool: ...


class OutageMetrics(Collector):
    def __init__(self, disks: Mapping[str, Disk], broker: WatchedBroker | None) -> None:
        self._disks = disks
        self._broker = broker

    def collect(self) -> Iterator[Metric]:
        if self._disks:
            full = GaugeMetricFamily("prefixq_disk_full", "Whether a disk has no room.", labels=["disk"])
            for name, disk in self._disks.items():
                full.add_metric([name], disk.is_full())
            yield full
        if self._broker:
            yield GaugeMetricFamily("prefixq_broker_up", "Whether the broker takes messages.", self._broker.is_up())
