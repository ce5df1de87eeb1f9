"""Intervals from resampling users."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray


def interval(
    statistic: Callable[[NDArray[np.float64]], float], users: NDArray, draws: int = 2000
) -> list[float]:
    """A 95% percentile interval. `users` has each case's user, and `statistic` gets each case's weight.

    A statistic that compares two models under the same weights gives a paired interval.
    """
    distinct, user = np.unique(users, return_inverse=True)
    rng, count = np.random.default_rng(0), len(distinct)
    counts = (np.bincount(rng.integers(count, size=count), minlength=count) for _ in range(draws))
    values = [statistic(drawn[user].astype(np.float64)) for drawn in counts]
    return [float(end) for end in np.quantile(values, (0.025, 0.975))]
