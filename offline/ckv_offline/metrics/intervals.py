"""Intervals from resampling users. A user's events are not independent, so they stay together."""

from collections.abc import Callable
from typing import NamedTuple

import torch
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


def bootstrap(*per_user: Tensor, statistic: Callable[..., Tensor] = lambda mean: mean) -> Estimate:
    """`statistic` is given the mean of each column."""
    users = len(per_user[0])
    draws = torch.randint(users, (_RESAMPLES, users), generator=torch.Generator().manual_seed(0))
    resampled = statistic(*(column.double()[draws].mean(1) for column in per_user))
    low, high = resampled.quantile(torch.tensor([0.025, 0.975], dtype=torch.float64)).tolist()
    return Estimate(float(statistic(*(column.double().mean() for column in per_user))), low, high)


def event_mean(values: Tensor, user: Tensor) -> Estimate:
    """The mean over events."""
    counts = user.bincount()
    return bootstrap(user.bincount(values.double())[counts > 0], counts[counts > 0], statistic=torch.div)
