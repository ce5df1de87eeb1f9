"""What one run of load measured."""

from collections import Counter
from typing import Any

from hdrh.histogram import HdrHistogram

_HOUR_US = 3_600_000_000
_PERCENTILES = {"p50_ms": 50, "p90_ms": 90, "p99_ms": 99, "p999_ms": 99.9, "max_ms": 100}
_SLICES = 40
_BUSY_CPU = 0.9
_LATE_MS = 5.0


class Tally:
    def __init__(self, rate: float, duration: float) -> None:
        self.rate, self.duration = rate, duration
        self.sent = self.unsent = self.popular = self.partial = 0
        self.errors: Counter[str] = Counter()
        self.elapsed = duration  # Until the last reply, if that came later.
        self.cpu_share = 0.0
        self._latency, self._lag = HdrHistogram(1, _HOUR_US, 3), HdrHistogram(1, _HOUR_US, 3)
        self._slices = [HdrHistogram(1, _HOUR_US, 2) for _ in range(_SLICES)]

    def record_send(self, lag: float) -> None:
        self.sent += 1
        self._lag.record_value(_microseconds(lag))

    def record_reply(self, due: float, latency: float) -> None:
        """`due` is when the request was scheduled, in seconds from the start."""
        self._latency.record_value(_microseconds(latency))
        self._slices[min(int(due / self.duration * _SLICES), _SLICES - 1)].record_value(
            _microseconds(latency)
        )

    def timeline(self, percentile: float) -> list[tuple[float, float]]:
        """(seconds from the start, milliseconds) for each slice of the run that had replies."""
        return [
            ((number + 0.5) * self.duration / _SLICES, part.get_value_at_percentile(percentile) / 1000)
            for number, part in enumerate(self._slices)
            if part.get_total_count()
        ]

    def milliseconds_at(self, percentiles: list[float]) -> list[float]:
        found = self._latency.get_percentile_to_value_dict(percentiles)
        return [found.get(percentile, 0) / 1000 for percentile in percentiles]

    def meets(self, max_p99_ms: float) -> bool:
        """Every scheduled request was sent and answered, and p99 was within the bound."""
        answered = self.sent and not (self.errors or self.unsent)
        return bool(answered) and self.milliseconds_at([99.0])[0] <= max_p99_ms

    def summary(self) -> dict[str, Any]:
        """Latencies are of successful requests, and are None if there were none."""
        succeeded = self._latency.get_total_count()
        latencies = {
            name: self._latency.get_value_at_percentile(share) / 1000 if succeeded else None
            for name, share in _PERCENTILES.items()
        }
        lag_ms = self._lag.get_value_at_percentile(99) / 1000
        return {
            "target_rate": self.rate,
            "offered_rate": self.sent / self.duration,
            "achieved_rate": succeeded / self.elapsed,
            "requests": self.sent,
            "errors": self.errors.total(),
            "partial_replies": self.partial,
            "errors_by_code": dict(self.errors),
            **latencies,
            "generator_lag_p99_ms": lag_ms,
            "generator_cpu_share": self.cpu_share,
            "generator_bound": self._generator_bound(lag_ms, latencies["p99_ms"] or 0.0),
            "warnings": self._warnings(lag_ms, latencies["p99_ms"] or 0.0),
            "hdr_histogram_us": self._latency.encode().decode(),
        }

    def _generator_bound(self, lag_ms: float, p99_ms: float) -> bool:
        return bool(self.unsent) or self.cpu_share > _BUSY_CPU or lag_ms > max(_LATE_MS, p99_ms / 2)

    def _warnings(self, lag_ms: float, p99_ms: float) -> list[str]:
        warnings = []
        if self._generator_bound(lag_ms, p99_ms):
            warnings.append(
                f"the load generator is itself a bottleneck: it used {self.cpu_share:.0%} of a core, sent "
                f"{lag_ms:.1f} ms late at p99, and left about {self.unsent} requests unsent. "
                "The latencies include that delay; run several generators, or give this one its own core"
            )
        if self.popular:
            warnings.append(
                f"{self.popular} replies were the popularity fallback, which does not run the model; "
                "does the server's model know the items in --events?"
            )
        if self.partial:
            warnings.append(
                f"{self.partial} replies were partial: their users were cold, and the model read only their "
                "newest events so as to meet the timeout"
            )
        return warnings


def _microseconds(seconds: float) -> int:
    return min(max(round(seconds * 1e6), 1), _HOUR_US)
