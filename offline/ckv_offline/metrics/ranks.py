"""Hit rate and NDCG, from the rank of each case's one true item. Ranks count from 0, and a miss is inf."""

import math

import torch
from numpy.typing import ArrayLike
from torch import Tensor


def gains(ranks: Tensor | ArrayLike, k: float = math.inf) -> Tensor:
    """Each case's NDCG@k."""
    places = torch.as_tensor(ranks, dtype=torch.float64)
    return (places < k) / torch.log2(places + 2)


def metrics(ranks: Tensor, k: int = 10) -> dict[str, float]:
    return {f"hr@{k}": (ranks < k).double().mean().item(), f"ndcg@{k}": gains(ranks, k).mean().item()}
