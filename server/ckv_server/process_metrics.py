"""The metrics that every process of a server has, whatever its part. It imports no torch."""

import time
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, ProcessCollector, disable_created_metrics
from prometheus_client.core import CounterMetricFamily, Metric
from prometheus_client.registry import Collector


class ProcessMetrics:
    def __init__(self, workers: int, frontends: int = 0) -> None:
        disable_created_metrics()
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        Gauge("ckv_workers", "Processes that are serving a model.", registry=self.registry).set(workers)
        Gauge("ckv_frontends", "Front ends that are serving.", registry=self.registry).set(frontends)
        self.restarts = Counter(
            "ckv_worker_restarts", "Processes started in place of one that ended.", registry=self.registry
        )
        if workers:
            self.registry.register(_EngineTime())


class _EngineTime(Collector):
    def collect(self) -> Iterator[Metric]:
        yield CounterMetricFamily(
            "ckv_engine_cpu_seconds", "CPU time of the processes that serve a model.", time.process_time()
        )
