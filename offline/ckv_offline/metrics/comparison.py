"""Whether a new bundle may replace the incumbent, judged on the same cases."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

DEFAULT_MAX_DROP = 0.05
_Z_95 = 1.96
_FEWEST_USERS = 30  # Below this, the normal interval cannot be trusted.


def compare(new: Tensor, old: Tensor, users: NDArray[np.int64], k: int, max_drop: float) -> dict[str, Any]:
    """The paired difference in NDCG@k. One user's cases are alike, so the interval counts users, not cases.

    The new bundle `holds` unless it is clearly worse, or is lower by more than the share `max_drop`.
    """
    gains, old_gains = ((ranks.numpy() < k) / np.log2(ranks.numpy() + 2) for ranks in (new, old))
    difference = float((gains - old_gains).mean())
    residuals = np.bincount(np.unique(users, return_inverse=True)[1], gains - old_gains - difference)
    count, interval, verdict = len(residuals), None, "too few users"
    if count >= _FEWEST_USERS:
        reach = _Z_95 * float(np.sqrt(count / (count - 1) * (residuals @ residuals))) / len(users)
        interval = [difference - reach, difference + reach]
        verdict = "better" if interval[0] > 0 else "worse" if interval[1] < 0 else "no clear difference"
    return {
        "metric": f"ndcg@{k}",
        "difference": difference,
        "interval_95": interval,
        "verdict": verdict,
        "max_drop": max_drop,
        "holds": verdict in ("better", "no clear difference")
        and difference >= -max_drop * float(old_gains.mean()),
    }
