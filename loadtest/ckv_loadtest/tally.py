"""What one run of load measured."""

from collections import Counter
from typing import Any

from hdrh.histogram import HdrHistogram

_HOUR_US = 3_600_000_000
_PERCENTILES = {"p50_ms": 50, "p90_ms": 90, "p99_ms": 99, "p999_ms": 99.9, "max_ms": 100}
_BUSY_CPU = 0.9
_LATE_MS = 5.0


class Tally:
    def __init__(self, rate: float, duration: float) -> None:
        self.rate, self.duration = rate, duration
        self.sent = self.unsent = self.popular = 0
        self.errors: Counter[str] = Counter()
        self.elapsed = duration  # Until the last reply, if that came later.
        self.cpu_share = 0.0
        self._latency, self._lag = HdrHistogram(1, _HOUR_US, 3), HdrHistogram(1, _HOUR_US, 3)

    def record_send(self, lag: float) -> None:
        self.sent += 1
        self._lag.record_value(_microseconds(lag))

    def record_reply(self, latency: float) -> None:
        self._latency.record_value(_microseconds(latency))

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
            "errors_by_code": dict(self.errors),
            **latencies,
            "generator_lag_p99_ms": lag_ms,
            "generator_cpu_share": self.cpu_share,
            "warnings": self._warnings(lag_ms, latencies["p99_ms"] or 0.0),
            "hdr_histogram_us": self._latency.encode().decode(),
        }

    def _warnings(self, lag_ms: float, p99_ms: float) -> list[str]:
        warnings = []
        if self.unsent or self.cpu_share > _BUSY_CPU or lag_ms > max(_LATE_MS, p99_ms / 2):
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
        return warnings


def _microseconds(seconds: float) -> int:
    return min(max(round(seconds * 1e6), 1), _HOUR_US)
