"""Each item's recent popularity, as it stood at different moments of a log."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from ckv_offline.data.histories import Histories

_DAY = 86_400e6
_MOMENTS = 64


class Trends:
    """Events count for less with age, by each of the half-lives. The unit is the mean item's count."""

    def __init__(self, log: Histories, half_life_days: Sequence[float]) -> None:
        positions = log.positions()
        positions = positions[np.argsort(log.times[positions], kind="stable")]
        self._items, self._times, self._count = log.items[positions], log.times[positions], len(log.item_ids)
        self._rates = np.log(2) / _DAY / np.array(half_life_days)
        # A few events from a wrong clock must not make all the others look old.
        self._times = np.minimum(self._times, np.quantile(self._times, 0.999, method="higher"))

    @property
    def span(self) -> float:
        """In microseconds, but for the few earliest events."""
        return float(self._times[-1] - self._times[len(self._times) // 1000])

    def now(self) -> NDArray[np.float32]:
        """[items, half-lives]"""
        return _relative(self._counts(0, len(self._items)))

    def before(self, times: NDArray[np.int64]) -> Iterator[tuple[NDArray[np.intp], NDArray[np.float32]]]:
        """Groups of `times`, each with the trends of a little earlier. With no times, the whole log's."""
        events = len(self._items)
        stops = np.unique(np.linspace(0, events, _MOMENTS + 1).astype(np.int64))
        earlier = np.searchsorted(self._times, times) if self._times.any() else np.full(len(times), events)
        moment = np.searchsorted(stops, earlier, "right") - 1
        counts = np.zeros((self._count, len(self._rates)))
        for number, stop in enumerate(stops[: moment.max() + 1]):
            if number:
                start = stops[number - 1]
                elapsed = self._times[stop - 1] - self._times[max(start - 1, 0)]
                counts = counts * np.exp(-self._rates * elapsed) + self._counts(start, stop)
            if len(group := np.flatnonzero(moment == number)):
                yield group, _relative(counts)

    def _counts(self, start: int, stop: int) -> NDArray[np.float64]:
        ages = self._times[stop - 1] - self._times[start:stop]
        weights = (np.exp(-rate * ages) for rate in self._rates)
        return np.column_stack([np.bincount(self._items[start:stop], each, self._count) for each in weights])


def _relative(counts: NDArray[np.float64]) -> NDArray[np.float32]:
    return ((counts + 1e-9) / (counts.mean(0) + 1e-9)).astype(np.float32)
