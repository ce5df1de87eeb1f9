"""Synthetic users, with a log's history lengths and request rates and the dependence between the two.

After MIAV, which synthesises a table through noise matched to its columns' ranks. Here each column's values
are dealt out in the order of a real row's ranks, blurred. The values are real, so it is not anonymisation.
"""

import time
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from scipy.stats import norm, rankdata

from ckv_loadtest import session
from ckv_loadtest.traffic import MAX_HISTORY, Traffic
from ckv_models.errors import InputError
from ckv_offline.data.histories import Histories
from collectivekv._channel import Endpoint
from collectivekv.v1 import recommender_pb2 as pb

_DAY = 86_400e6
_BLUR = 0.2  # The noise on each normal score. It weakens a correlation by 4%.
_ITEMS = 1000


def user_table(log: Histories) -> NDArray[np.float64]:
    """Each user's events, and their events a day from the first until a day after the log ends."""
    lengths, starts = log.lengths[log.lengths > 0], log.starts[log.lengths > 0]
    days = 1 + (log.times[starts + lengths - 1].max() - log.times[starts]) / _DAY
    return np.column_stack((lengths, lengths / days))


def synthesize(table: NDArray, rows: int, rng: np.random.Generator, blur: float = _BLUR) -> NDArray:
    chosen = rng.choice(len(table), rows, replace=rows > len(table))
    scores = norm.ppf((rankdata(table, axis=0) - 0.5) / len(table))[chosen]
    ranks = (scores + blur * rng.standard_normal(scores.shape)).argsort(0).argsort(0)
    return np.take_along_axis(np.sort(table[chosen], axis=0), ranks, 0)


class SyntheticTraffic(Traffic):
    """`item_ids` are the server's, from the most popular. The log says only how often each rank is drawn."""

    def __init__(self, log: Histories, item_ids: list[str], users: int, k: int, seed: int) -> None:
        ranks = np.argsort(-log.item_counts(), kind="stable").argsort().astype(np.int32)
        super().__init__(
            replace(log, item_ids=item_ids, items=ranks[log.items] % len(item_ids)), users, k, seed
        )
        table = synthesize(user_table(log), users, self._rng)
        self._table = table[np.argsort(-table[:, 1])]
        self._popularity = self._table[:, 1].cumsum()

    def _events(self, user: int) -> Iterator[tuple[int, int, str]]:
        """Evenly spaced at the user's rate, up to now."""
        length, rate = self._table[user]
        ages = np.arange(min(length, MAX_HISTORY), 0, -1) * _DAY / rate
        times = np.maximum(time.time() * 1e6 - ages, 1).astype(np.int64)
        for item, at in zip(
            self._rng.choice(self._histories.items, len(ages)).tolist(), times.tolist(), strict=True
        ):
            yield item, at, ""


def popular_items(endpoint: Endpoint, k: int) -> list[str]:
    """As many as the server's limits allow, up to a thousand. A model skips events on items that it lacks."""

    async def ask() -> list[str]:
        found: list[str] = []
        async with session.connected(endpoint) as server:
            while len(found) < _ITEMS:
                answer = await server.transport(False, 60).ask(
                    pb.RecommendRequest(k=k, exclude_item_ids=found)
                )
                if isinstance(answer, str) or not answer.items:
                    break
                found += [item.item_id for item in answer.items]
        if not found:
            reason = answer if isinstance(answer, str) else "it recommends none"
            raise InputError(f"--synthesize needs items from the server at {endpoint.target}: {reason}")
        return found

    return session.run(ask())
