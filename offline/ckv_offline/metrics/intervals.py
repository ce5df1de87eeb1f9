"""Intervals from resampling users. A user's events are not independent, so they stay together."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

SHUFFLES = 20
_RESAMPLES = 1000


class Estimate(NamedTuple):
    """A value and its 95% interval."""

    value: float
    low: float
    high: float

    def __format__(self, form: str) -> str:
        return f"{self.value:{form}} ({self.low:{form}} to {self.high:{form}})"


def _resamples(users: int, draws: int) -> Iterator[NDArray[np.int64]]:
    rng = np.random.default_rng(0)
    return (rng.integers(users, size=users) for _ in range(draws))


def interval(
    statistic: Callable[[NDArray[np.float64]], float], users: NDArray, draws: int = 2000
) -> list[float]:
    """A 95% percentile interval. `users` has each case's user, and `statistic` gets each case's weight.

    A statistic that compares two models under the same weights gives a paired interval.
    """
    distinct, user = np.unique(users, return_inverse=True)
    counts = (np.bincount(drawn, minlength=len(distinct)) for drawn in _resamples(len(distinct), draws))
    values = [statistic(count[user].astype(np.float64)) for count in counts]
    return [float(end) for end in np.quantile(values, (0.025, 0.975))]


def bootstrap(*per_user: Tensor, statistic: Callable[..., Tensor] = lambda mean: mean) -> Estimate:
    """`statistic` is given the mean of each column."""
    users = len(per_user[0])
    draws = torch.from_numpy(np.stack([*_resamples(users, _RESAMPLES)]))
    resampled = statistic(*(column.double()[draws].mean(1) for column in per_user))
    low, high = resampled.quantile(torch.tensor([0.025, 0.975], dtype=torch.float64)).tolist()
    return Estimate(float(statistic(*(column.double().mean() for column in per_user))), low, high)


def event_mean(values: Tensor, user: Tensor) -> Estimate:
    """The mean over events."""
    counts = user.bincount()
    return bootstrap(user.bincount(values.double())[counts > 0], counts[counts > 0], statistic=torch.div)
