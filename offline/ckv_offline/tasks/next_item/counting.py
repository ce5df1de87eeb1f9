"""The rivals that need no model: what is popular now, a user's own items, and what followed them before.

They work on the log's own items, so unlike a model they can recommend one that training never saw.
"""

from itertools import product
from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from numpy.typing import NDArray

from ckv_offline.data.histories import Cases, Histories
from ckv_offline.data.outliers import without_outliers
from ckv_offline.data.trends import Trends
from ckv_offline.metrics.ranks import gains
from ckv_offline.tasks.next_item.ranking import Ranks

NAMES = ("recent_popularity", "own_counts", "own_successors")

_POPULARITY_DAYS = (np.inf, 90.0, 30.0, 14.0, 7.0, 3.0, 1.0)
_WINDOWS = (np.inf, 2048, 1000, 200, 50, 20)
_HALF_LIVES = (np.inf, 1000, 200, 50, 20, 5, 2)  # In visits.
_TUNING_CASES = 3000
_LONGEST = 20_000  # What "all" of a bot's history comes to.


class Rule(NamedTuple):
    """Each rule breaks its ties by the one before it in `NAMES`."""

    window: float = 0  # The user's newest events that count.
    half_life: float = np.inf
    successors: bool = False


class Counting:
    """Tuned on `train` and `validation`. Popularity is then as it stood at the end of `past`."""

    def __init__(
        self, past: Histories, train: Histories, validation: Cases, include_seen: bool, k: int
    ) -> None:
        self._include_seen, self._k = include_seen, k
        validation = validation.take(
            validation.groups % -(-len(validation.firsts) // _TUNING_CASES or 1) == 0
        )
        self._validation, self._days = validation, _POPULARITY_DAYS[: None if past.times.any() else 1]
        # Each validation case has the popularity of its own time.
        asked, trends = train.times[validation.targets], Trends(train, self._days)
        stages = [(group, _places(then)) for group, then in trends.before(asked)] if len(validation) else []
        day = max(range(len(self._days)), key=lambda day: self._merit(Rule(), stages, day))
        self._places, self._half_life_days = (
            _places(Trends(without_outliers(past), self._days).now())[day],
            self._days[day],
        )
        self.rules = {NAMES[0]: Rule()}
        for name in NAMES[1:]:
            # Without seen items there is nothing of the user's own to count.
            grid = product(_WINDOWS, _HALF_LIVES) if include_seen else [(np.inf, np.inf)]
            rules = [Rule(window, half_life, name == "own_successors") for window, half_life in grid]
            self.rules[name] = (
                max(rules, key=lambda rule: self._merit(rule, stages, day)) if rules[1:] else rules[0]
            )

    def ranks(self, name: str, cases: Cases) -> Ranks:
        ranks = _rank(cases, np.arange(len(cases)), self._places, self.rules[name], self._include_seen)
        return Ranks(*torch.from_numpy(ranks))

    def tuned(self) -> dict[str, Any]:
        """None is no limit."""
        found = {NAMES[0]: {"half_life_days": self._half_life_days}}
        found |= {
            n: {"window": self.rules[n].window, "half_life_visits": self.rules[n].half_life}
            for n in NAMES[1:]
        }
        return {
            name: {key: None if np.isinf(x) else x for key, x in each.items()} for name, each in found.items()
        }

    def _merit(self, rule: Rule, stages: list[tuple[NDArray[np.intp], NDArray[np.int32]]], day: int) -> float:
        cases, ranks = self._validation, np.empty(len(self._validation))
        for group, places in stages:
            ranks[group] = _rank(cases, group, places[day], rule, self._include_seen)[0]
        return float(gains(ranks, self._k, cases.groups).sum())


def _places(trends: NDArray[np.float32]) -> NDArray[np.int32]:
    """[half-lives, items]: each item's place by popularity, with ties to the lower number."""
    order = np.argsort(-trends.T, axis=1, kind="stable")
    places = np.empty(order.shape, np.int32)
    np.put_along_axis(places, order, np.arange(order.shape[1], dtype=np.int32)[None], axis=1)
    return places


def _rank(
    cases: Cases, chosen: NDArray[np.intp], places: NDArray[np.int32], rule: Rule, seen: bool
) -> NDArray:
    log = cases.histories
    spans = cases.starts[chosen], cases.ends[chosen], log.items[cases.targets[chosen]]
    window, decay = int(min(rule.window, _LONGEST)), 0.5 ** (1 / rule.half_life)
    return _ranks(log.items, log.times, log.visits, *spans, places, window, decay, rule.successors, seen)


@numba.njit(cache=True)
def _ranks(
    items: NDArray[np.int32],
    times: NDArray[np.int64],
    in_visits: bool,
    starts: NDArray[np.int64],
    ends: NDArray[np.int64],
    targets: NDArray[np.int32],
    places: NDArray[np.int32],
    window: int,
    decay: float,
    successors: bool,
    include_seen: bool,
) -> NDArray[np.float64]:
    """As served, and among new items. A case costs its history, whatever the catalogue's size."""
    ranks, count = np.empty((2, len(targets))), 0
    owner, own = np.full(len(places), -1), np.empty(len(places), np.int64)
    first, second, newest = np.zeros(len(places)), np.zeros(len(places)), np.full(len(places), -1)
    for case, target in enumerate(targets):
        start, end = starts[case], ends[case]
        if not case or end != ends[case - 1]:
            count = 0
            for item in items[start:end]:
                if owner[item] != end:
                    owner[item], own[count], first[item], second[item] = end, item, 0.0, 0.0
                    count += 1
            weight, stop, later, oldest = 1.0, end, end, max(start, end - window)
            while stop > oldest:  # The visit is [begin, stop), and the one after it [stop, later).
                begin = stop - 1
                while in_visits and begin > oldest and times[begin - 1] == times[begin]:
                    begin -= 1
                shared = 0
                for item in items[begin:stop]:
                    newest[item] = end if stop == end else newest[item]
                    shared += newest[item] == end
                    (second if successors else first)[item] += weight
                if successors and shared:
                    for item in items[stop:later]:
                        first[item] += weight * shared
                weight, stop, later = max(weight * decay, 1e-300), begin, stop
        is_own, place = owner[target] == end, places[target]
        key = (first[target], second[target]) if is_own else (0.0, 0.0)
        ahead = counted = more_popular = 0
        for item in own[:count]:
            more_popular += places[item] < place
            if first[item] or second[item]:
                counted += places[item] < place
                ahead += (first[item], second[item]) > key or (
                    (first[item], second[item]) == key and places[item] < place
                )
        ranks[1, case] = np.inf if is_own else place - more_popular
        ranks[0, case] = (
            (ahead if key > (0.0, 0.0) else ahead + place - counted) if include_seen else ranks[1, case]
        )
    return ranks
