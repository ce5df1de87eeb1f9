"""The scheduler's state as metrics. They are read at each scrape, so they cost requests nothing."""

from collections.abc import Callable, Iterator

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ckv_server.scheduler.backlog import Reason
from ckv_server.scheduler.scheduler import Scheduler
from ckv_server.serving.drift import drift_gauges

_COVERAGE = {
    "ckv_live_recommended_items": "Distinct items in the last replies to up to 1,000 sampled users.",
    "ckv_live_reply_items": "All items in the last sampled replies.",
    "ckv_live_catalogue_items": "Items that the model could recommend.",
}


class Gauges(Collector):
    """Every one adds up over workers."""

    def __init__(self, scheduler: Scheduler, waiting: Callable[[], int]) -> None:
        self._scheduler, self._waiting = scheduler, waiting

    def collect(self) -> Iterator[Metric]:
        lineup, quality = self._scheduler.lineup, self._scheduler.quality
        caches = [runner.model.engine.cache for runner in lineup.holders]
        yield GaugeMetricFamily(
            "ckv_cache_bytes",
            "Pools, pages in use, users' bookkeeping and sampled replies.",
            sum(cache.nbytes for cache in caches) + quality.nbytes,
        )
        yield GaugeMetricFamily(
            "ckv_cache_capacity_bytes",
            "What --cache-bytes allows.",
            sum(cache.budget_bytes for cache in caches) + quality.capacity_bytes,
        )
        yield GaugeMetricFamily("ckv_cache_users", "Users whose codes are resident.", sum(map(len, caches)))
        yield GaugeMetricFamily(
            "ckv_queue_length", "Requests accepted and not yet answered.", self._waiting()
        )
        backlog = GaugeMetricFamily("ckv_warming_backlog", "Users waiting to be warmed.", labels=["reason"])
        for reason in Reason:
            backlog.add_metric([reason.value], self._scheduler.backlog.count(reason))
        yield backlog

        info = GaugeMetricFamily(
            "ckv_model_info", "Workers that serve this model.", labels=["version", "kind", "kv"]
        )
        shares = GaugeMetricFamily(
            "ckv_model_traffic_share",
            "The share of users that it serves, for each worker.",
            labels=["version"],
        )
        coverage = [GaugeMetricFamily(name, text, labels=["version"]) for name, text in _COVERAGE.items()]
        for runner, share in zip(lineup.runners, (1 - lineup.share, lineup.share), strict=False):
            version, config = runner.model.version, runner.model.engine.config
            info.add_metric([version, config.kind, "collective" if config.codes else "full"], 1)
            shares.add_metric([version], share)
            for family, count in zip(coverage, quality.coverage(version), strict=True):
                family.add_metric([version], count)
        yield from (info, shares, *coverage, *drift_gauges(runner.drift for runner in lineup.runners))
