"""Hit rate and NDCG, from the ranks of the true items. Ranks count from 0, and a miss is inf.

`groups` numbers each true item's case, where a case may have several. By default each is a case of its own.
"""

import math

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor


def gains(ranks: Tensor | ArrayLike, k: float = math.inf, groups: NDArray[np.int64] | None = None) -> Tensor:
    """Each case's NDCG@k."""
    places = torch.as_tensor(ranks, dtype=torch.float64)
    each = (places < k) / torch.log2(places + 2)
    if groups is None or not len(groups):
        return each
    _, case, sizes = torch.from_numpy(groups).unique(return_inverse=True, return_counts=True)
    return case.bincount(each) / gains(np.arange(int(sizes.max())), k).cumsum(0)[sizes - 1]


def metrics(ranks: Tensor, k: int = 10, groups: NDArray[np.int64] | None = None) -> dict[str, float]:
    """A case is a hit if any of its items is in the first k."""
    each = gains(ranks, k, groups)
    return {f"hr@{k}": (each > 0).double().mean().item(), f"ndcg@{k}": each.mean().item()}
