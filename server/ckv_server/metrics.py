"""Prometheus metrics. No label names a user or an item."""

import logging
import time

from prometheus_client import Counter, Histogram

from ckv_server.process_metrics import ProcessMetrics
from ckv_store.events import Status, StoreError

log = logging.getLogger(__name__)

_SECONDS = (1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
_STAGES = ("queue", "store", "load", "rebuild", "partial", "model", "search")
_REASONS = ("partial", "prefetch", "recent")


class Metrics:
    def __init__(self, *, frontend: bool = False) -> None:
        self.registry = ProcessMetrics(workers=not frontend, frontends=frontend).registry
        self.requests = self._counter(
            "requests",
            "Each of a batch or stream counts. CANCELLED includes passed deadlines.",
            "method",
            "code",
        )
        self.durations = self._histogram(
            "request_duration_seconds",
            "Of successful requests, from the handler's start.",
            _SECONDS,
            "method",
        )
        stages = self._histogram(
            "stage_duration_seconds",
            "Store, model and search are for each batch; the others for each request.",
            _SECONDS,
            "stage",
        )
        self.stages = {stage: stages.labels(stage) for stage in _STAGES}
        self.batch_size = self._histogram(
            "batch_size", "Requests in an engine step.", tuple(2**n for n in range(9))
        )
        self.hits = self._counter("cache_hits", "Requests served from resident codes.")
        self.misses = self._counter("cache_misses", "Requests whose user's codes were not resident.")
        events = self._counter("events", "Events received.", "status")
        self.events = {status: events.labels(status.value) for status in Status}
        sources = self._counter("recommendations", "Replies.", "source")
        self.sources = {source: sources.labels(source) for source in ("model", "popular")}
        self.live_events = self._counter(
            "live_next_events", "Sampled replies that the user followed with an event.", "version"
        )
        self.live_hits = self._counter(
            "live_hits", "Sampled replies that held the user's next item.", "version"
        )
        self.unknown_items = self._counter(
            "unknown_item_events", "Accepted events whose item the model lacks."
        )
        self.ignored_types = self._counter(
            "ignored_type_events", "Accepted events whose type or label the model does not count."
        )
        sessions = self._counter("session_events", "Anonymous sessions' events.", "status")
        self.session_events = {s: sessions.labels(s) for s in ("counted", "ignored_type", "unknown_item")}
        self.evictions = self._counter("cache_evictions", "Users evicted to make room.")
        self.rebuilds = self._counter("cache_rebuilds", "Histories encoded from their events.")
        self.loads = self._counter("cache_loads", "Misses served from saved codes.")
        self.partial = self._counter("partial_replies", "Replies from only the user's newest events.")
        warmed = self._counter("warmed_users", "Users loaded or rebuilt with no request waiting.", "reason")
        self.warmed = {reason: warmed.labels(reason) for reason in _REASONS}
        saves = self._counter(
            "saved_codes", "Users' codes offered to the store, or refused from it.", "result"
        )
        self.saves = {result: saves.labels(result) for result in ("saved", "dropped", "skipped", "rejected")}
        swaps = self._counter("model_swaps", "Loads, rollbacks and changes of canary.", "result")
        self.swaps = {result: swaps.labels(result) for result in ("ok", "refused")}
        deletions = self._counter(
            "deletions", "Deletions of users or events. Valkey's are always delayed.", "erasure"
        )
        self.deletions = {True: deletions.labels("done"), False: deletions.labels("delayed")}
        merged = self._counter("merged_events", "Guests' events at a merge.", "status")
        self.merged = {s: merged.labels(s.removesuffix("s")) for s in ("merged", "duplicates", "erased")}
        self.expired = self._counter("expired_events", "Events past retention, or left by a load test.")
        self.store_errors = self._counter("store_errors", "Failed reads and writes of the store.")
        self.store_losses = self._counter("store_losses", "Times that Valkey lost its data.")
        self._store_warned = float("-inf")

    def store_failed(self, error: StoreError) -> None:
        """A full disk fails every write, so the log hears of it only now and then."""
        self.store_errors.inc()
        if time.monotonic() - self._store_warned > 10:
            self._store_warned = time.monotonic()
            log.error("%s", error)

    def _counter(self, name: str, help: str, *labels: str) -> Counter:
        return Counter(f"ckv_{name}", help, labels, registry=self.registry)

    def _histogram(self, name: str, help: str, buckets: tuple[float, ...], *labels: str) -> Histogram:
        return Histogram(f"ckv_{name}", help, labels, registry=self.registry, buckets=buckets)
