"""A sample of recent users' vectors, and the metrics that compare it with the bundle's training."""

import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from prometheus_client.core import GaugeMetricFamily, Metric
from torch import Tensor

from ckv_models.bundle import Bundle
from ckv_store.events import RESERVED_PREFIX

MOST_USERS = 1024
FEWEST_USERS = 30  # With fewer the estimate is mostly noise, and is given as zero.
_EXPIRY_SECONDS = 3600
_REFRESH_SECONDS = 60  # How long a user's vector stands before a newer one may replace it.
_TURNOVER_SECONDS = 0.25  # Between admissions to a full sample, so that it spans minutes at any load.


class _Sampled(NamedTuple):
    time: float
    vector: Tensor


class DriftMonitor:
    """Holds one vector for each user, so a heavy user counts once. It lives as long as its model is served.

    Anonymous sessions cannot be told apart, so they are left out, as load tests are. The vectors stay on
    their device until `measure`, which any thread may call. The other methods belong to the engine's thread.
    """

    def __init__(self, bundle: Bundle, clock: Callable[[], float] = time.monotonic) -> None:
        self.version, self._reference, self._clock = bundle.version, bundle.drift, clock
        self._sample: dict[str, _Sampled] = {}  # Oldest first.
        self._closed_until = float("-inf") if self._reference else float("inf")

    def observe(self, user_ids: Iterable[str | None], vectors: Tensor) -> None:
        """`user_ids` name the rows of `vectors`. Pass a generator: a full sample seldom reads them."""
        if (now := self._clock()) < self._closed_until:
            return
        sample = self._sample
        for row, user_id in enumerate(user_ids):
            if not user_id or user_id.startswith(RESERVED_PREFIX):
                continue
            if (held := sample.get(user_id)) and now - held.time < _REFRESH_SECONDS:
                continue
            sample.pop(user_id, None)
            self._make_room(now)
            sample[user_id] = _Sampled(now, vectors[row].clone())
            if len(sample) >= MOST_USERS:
                self._closed_until = now + _TURNOVER_SECONDS
                return

    def user_ids(self) -> list[str]:
        return list(self._sample)

    def forget(self, user_id: str) -> None:
        self._sample.pop(user_id, None)

    def measure(self) -> tuple[int, float] | None:
        """The number of users sampled and their squared distance. None if the bundle has no reference."""
        if self._reference is None:
            return None
        since = self._clock() - _EXPIRY_SECONDS
        vectors = [held.vector for held in self._sample.copy().values() if held.time > since]
        enough = len(vectors) >= FEWEST_USERS
        return len(vectors), self._reference.squared_distance(torch.stack(vectors)) if enough else 0.0

    def _make_room(self, now: float) -> None:
        while self._sample:
            user_id, oldest = next(iter(self._sample.items()))
            if len(self._sample) < MOST_USERS and now - oldest.time < _EXPIRY_SECONDS:
                return
            del self._sample[user_id]


def drift_gauges(monitors: Iterable[DriftMonitor]) -> tuple[Metric, Metric]:
    """Both add up over workers and replicas. The ratio of their sums is the squared distance."""
    users = GaugeMetricFamily("ckv_drift_users", "Recent users in the drift sample.", labels=["version"])
    weighted = GaugeMetricFamily(
        "ckv_drift_weighted_squared_distance",
        "Their squared Mahalanobis distance from the training users, times their number.",
        labels=["version"],
    )
    for monitor in monitors:
        if measured := monitor.measure():
            count, squared_distance = measured
            users.add_metric([monitor.version], count)
            weighted.add_metric([monitor.version], count * squared_distance)
    return users, weighted
