"""The metrics that a supervisor has as well as a serving process. It imports no torch."""

from prometheus_client import CollectorRegistry, Counter, Gauge, ProcessCollector, disable_created_metrics


class ProcessMetrics:
    def __init__(self, workers: int) -> None:
        disable_created_metrics()
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        Gauge("ckv_workers", "Processes that are serving.", registry=self.registry).set(workers)
        self.restarts = Counter(
            "ckv_worker_restarts", "Workers started in place of one that ended.", registry=self.registry
        )
