"""Adds up the workers' metrics, so that a server has the same series whatever its workers do."""

import threading
from collections.abc import Iterable, Iterator

from prometheus_client import Metric
from prometheus_client.registry import Collector

_CUMULATIVE = ("counter", "histogram")


class Totals(Collector):
    """No label names a worker. What a worker had counted is kept when it ends, so counters never fall."""

    def __init__(self, own: Collector) -> None:
        self._own, self._lock = own, threading.Lock()
        self._latest: dict[int, list[Metric]] = {}
        self._ended: list[Metric] = []

    def update(self, worker: int, metrics: list[Metric]) -> None:
        with self._lock:
            self._latest[worker] = metrics

    def retire(self, worker: int) -> None:
        with self._lock:
            counted = [metric for metric in self._latest.pop(worker, ()) if metric.type in _CUMULATIVE]
            self._ended = _added([self._ended, counted])

    def collect(self) -> Iterator[Metric]:
        with self._lock:
            parts = [self._ended, *self._latest.values()]
        yield from _added([self._own.collect(), *parts])


def _added(parts: Iterable[Iterable[Metric]]) -> list[Metric]:
    families: dict[str, Metric] = {}
    values: dict[tuple[str, str, tuple[tuple[str, str], ...]], list[float]] = {}
    for part in parts:
        for metric in part:
            families.setdefault(metric.name, Metric(metric.name, metric.documentation, metric.type))
            for sample in metric.samples:
                key = metric.name, sample.name, tuple(sorted(sample.labels.items()))
                values.setdefault(key, []).append(sample.value)
    for (family, name, labels), found in values.items():
        combine = min if name == "process_start_time_seconds" else sum
        families[family].add_sample(name, dict(labels), combine(found))
    return list(families.values())
