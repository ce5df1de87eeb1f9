"""A user's past in four bytes an event: the item, and roughly how long it was until the next event.

For a model with event types, an "item" here is `item × types + type`.
"""

from bisect import bisect_right
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

GAP_BITS = 6
MAX_ITEMS = 1 << (32 - GAP_BITS)

# Gaps in microseconds. Bucket 0 is no gap at all, and the last begins at about five years.
_EDGES = np.concatenate(([1], np.ceil(1e6 * 1.363 ** np.arange(2**GAP_BITS - 2)))).astype(np.int64)
_EDGE_LIST = _EDGES.tolist()
GAP_SECONDS = np.concatenate(([0], np.maximum(_EDGES * 1.17e-6, 0.5))).astype(np.float32)
"""The middle of each bucket."""


def trail(items: ArrayLike, times: ArrayLike) -> NDArray[np.uint32]:
    """Oldest first. The newest event has no gap, so that a trail depends on no request's time."""
    entries, moments = np.asarray(items).astype(np.uint32), np.asarray(times)
    entries <<= GAP_BITS
    entries[:-1] |= np.searchsorted(_EDGES, moments[1:] - moments[:-1], "right").astype(np.uint32)
    return entries


def gap_bucket(microseconds: int) -> int:
    return bisect_right(_EDGE_LIST, microseconds)


def short_trail(items: Sequence[int], times: Sequence[int]) -> list[int]:
    """The same, and quicker for a few events."""
    gaps = [gap_bucket(times[n + 1] - times[n]) for n in range(len(times) - 1)]
    return [item << GAP_BITS | gap for item, gap in zip(items, (*gaps, 0), strict=True)]
