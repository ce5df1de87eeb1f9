"""A next-item model's test figures, paired with those of the full model."""

from collections.abc import Callable
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray

from ckv_models.bundle import Bundle
from ckv_offline.data.histories import Histories
from ckv_offline.metrics.intervals import interval
from ckv_offline.metrics.ranks import gains, metrics
from ckv_offline.research.artifacts import ArtifactCache
from ckv_offline.research.quality.cells import Result
from ckv_offline.tasks.next_item import ranking
from ckv_offline.tasks.next_item.evaluation import band, own_cases
from ckv_offline.tasks.next_item.served import Served

Ranks = NDArray[np.float64]

_K = 10
_LENGTHS = (0, 10, 50, 200, np.inf)


class Trial:
    """The test cases of a full model's split, and what that model and the baselines make of them."""

    def __init__(self, artifacts: ArtifactCache, full: Bundle, log: Histories) -> None:
        self._workshop, self._cases = artifacts, own_cases(full, log)
        self.full = self.ranks(full)
        self.last_item = self._kept(full, "last item", lambda served: served.ranks(context=1))
        self.popularity = self._kept(full, "popularity", Served.popular)

    def ranks(self, bundle: Bundle) -> Ranks:
        return self._kept(bundle, "model", Served.ranks)

    def figures(self, ranks: Ranks) -> Result:
        lengths = self._cases.targets - self._cases.starts
        bands = {band(low, high): (low <= lengths) & (lengths < high) for low, high in pairwise(_LENGTHS)}
        return {
            **self._paired(ranks, np.full(len(ranks), True)),
            "hard": self._paired(ranks, (self.last_item >= _K) & (self.popularity >= _K)),
            "by_length": {
                name: self._paired(ranks, chosen) for name, chosen in bands.items() if chosen.any()
            },
        }

    def _paired(self, ranks: Ranks, chosen: NDArray[np.bool_]) -> Result:
        if not chosen.any():
            return {"cases": 0}
        ours, theirs = (gains(each[chosen], _K).numpy() for each in (ranks, self.full))
        difference, users = ours - theirs, self._cases.users[chosen]
        return {
            "cases": len(users),
            "users": len(np.unique(users)),
            **metrics(torch.from_numpy(ranks[chosen]), _K),
            "full_ndcg@10": float(theirs.mean()),
            "interval_95": (
                interval(lambda weights: float(np.average(difference, weights=weights)), users)
                if difference.any()
                else [0.0, 0.0]
            ),
        }

    def _kept(self, bundle: Bundle, name: str, ranks: Callable[[Served], ranking.Ranks]) -> Ranks:
        return self._workshop.array(
            f"next-item/{bundle.version}/{name}",
            lambda: ranks(Served(bundle, self._cases, self._workshop.device)).served.numpy(),
        )
