"""Whether a rebuild will end before its caller's deadline, and how much of a history fits if it will not."""

from math import inf
from time import perf_counter

from ckv_server.engine.encoder import HistoryEncoder
from ckv_server.scheduler.jobs import Lane, RecommendJob

_MARGIN = 2.0  # A rebuild shares the CPU, so it may take this many times its forecast.
_FEWEST_EVENTS = 16
_TRIAL_EVENTS = 256
_READ_SECONDS = 2e-6  # For each stored event, until a read has been timed.
_MEMORY = 0.8


class Rate:
    """Recent seconds for each event, by the clock on the wall. Long histories weigh most."""

    def __init__(self, seconds: float, events: int) -> None:
        self._sums = seconds, float(events)

    def record(self, seconds: float, events: int) -> None:
        if events:
            self._sums = _MEMORY * self._sums[0] + seconds, _MEMORY * self._sums[1] + events

    @property
    def seconds(self) -> float:
        seconds, events = self._sums
        return seconds / events


class Pace:
    """How fast this process rebuilds users for one encoder. Any thread may use it."""

    def __init__(self, encoder: HistoryEncoder) -> None:
        self._work, began = encoder.work, perf_counter()
        encoder(None, [(0, 0)] * _TRIAL_EVENTS, ())
        self.encoding = Rate(perf_counter() - began, encoder.work(_TRIAL_EVENTS))
        self.reading = Rate(_READ_SECONDS * _TRIAL_EVENTS, _TRIAL_EVENTS)

    def seconds(self, length: int, newest: int = 0) -> float:
        """To read a history, and encode it or its `newest` events."""
        encoded = self._work(min(length, newest or length))
        return length * self.reading.seconds + encoded * self.encoding.seconds


class Forecast:
    """The seconds of rebuilding ahead in each lane. Only the holder of the batcher's lock may use it."""

    def __init__(self, partial_events: int) -> None:
        self._most = partial_events
        self._ahead: dict[Lane | None, float] = dict.fromkeys(Lane, 0.0)

    def shorten(self, job: RecommendJob, pace: Pace, lane_is_full: bool) -> None:
        """Sets `job.newest` if the whole history would be late, or refused."""
        if job.deadline == inf or not self._most:
            return
        left = (job.deadline - perf_counter()) / _MARGIN
        if lane_is_full or self._ahead[job.lane] + pace.seconds(job.length) > left:
            job.newest = self._most  # Which may change its lane.
            spare = left - self._ahead[job.lane] - job.length * pace.reading.seconds
            fitting = int(spare / 2 / pace.encoding.seconds)  # The other half is for those who follow.
            job.newest = min(self._most, max(_FEWEST_EVENTS, fitting))

    def add(self, job: RecommendJob, lane: Lane, pace: Pace) -> None:
        job.forecast = pace.seconds(job.length, job.newest)
        self._ahead[lane] += job.forecast

    def remove(self, job: RecommendJob, lane: Lane) -> None:
        self._ahead[lane] -= job.forecast
        job.forecast = 0.0
