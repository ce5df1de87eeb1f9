"""Time as HSTU sees it: whole seconds in 32 bits, and gaps in logarithmic buckets."""

import math
from functools import cache

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

_BUCKET_WIDTH = 0.301


def ticks(microseconds: ArrayLike) -> NDArray[np.int32]:
    """Unix times as int32 seconds, shifted to cover 1970 to 2106. Times outside count as those ends."""
    seconds = np.asarray(microseconds, dtype=np.int64) // 1_000_000
    return (np.minimum(np.maximum(seconds, 0), 2**32 - 1) - 2**31).astype(np.int32)


def buckets_to_cover(seconds: float) -> int:
    return int(math.log(min(max(1.0, seconds), 2**32)) / _BUCKET_WIDTH) + 1


@cache
def bucket_edges(buckets: int, device: torch.device) -> Tensor:
    """The smallest gap in each bucket after the first. Whole numbers, so every device agrees."""
    with torch.inference_mode(False):
        edges = [math.ceil(math.exp(bucket * _BUCKET_WIDTH)) for bucket in range(1, buckets)]
        return torch.tensor(edges, dtype=torch.long, device=device)


def gap_buckets(later: Tensor, earlier: Tensor, buckets: int) -> Tensor:
    """floor(ln(max(1, gap)) / 0.301), capped at the last bucket."""
    return torch.bucketize(later.long() - earlier.long(), bucket_edges(buckets, later.device), right=True)
