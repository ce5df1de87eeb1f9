"""Whether a new bundle may replace the incumbent, judged on the same cases."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ckv_offline.metrics.ranks import gains

DEFAULT_MAX_DROP = 0.05
_Z_95 = 1.96
FEWEST_USERS = 30  # Below this, no interval can be trusted.


def comparison(
    metric: str,
    difference: float,
    interval_95: Callable[[], list[float]],
    users: NDArray[np.int64],
    lead: float,
    max_drop: float,
) -> dict[str, Any]:
    """The new bundle `holds` unless it is clearly worse, or loses over `max_drop` of the old one's `lead`."""
    interval, verdict = None, "too few users"
    if (count := len(np.unique(users))) >= FEWEST_USERS:
        interval = interval_95()
        verdict = "better" if interval[0] > 0 else "worse" if interval[1] < 0 else "no clear difference"
    return {
        "metric": metric,
        "users": count,
        "fewest_users": FEWEST_USERS,
        "difference": difference,
        "interval_95": interval,
        "verdict": verdict,
        "max_drop": max_drop,
        "holds": verdict in ("better", "no clear difference") and difference >= -max_drop * max(0.0, lead),
    }


def compare(
    new: Tensor,
    old: Tensor,
    users: NDArray[np.int64],
    k: int,
    max_drop: float,
    groups: NDArray[np.int64] | None = None,
) -> dict[str, Any]:
    """The paired difference in NDCG@k. A user's cases are alike, so the interval counts users."""
    ours, theirs = gains(new, k, groups).numpy(), gains(old, k, groups).numpy()
    difference = float((ours - theirs).mean())

    def interval() -> list[float]:
        residuals = np.bincount(np.unique(users, return_inverse=True)[1], ours - theirs - difference)
        count = len(residuals)
        reach = _Z_95 * float(np.sqrt(count / (count - 1) * (residuals @ residuals))) / len(users)
        return [difference - reach, difference + reach]

    return comparison(f"ndcg@{k}", difference, interval, users, float(theirs.mean()), max_drop)
