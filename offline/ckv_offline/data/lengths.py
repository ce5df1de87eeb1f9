"""Grouping sequences by length, so that little of a batch is padding."""

import numpy as np
from numpy.typing import NDArray


def group_by_length(lengths: NDArray[np.int64], tokens: int) -> list[NDArray[np.intp]]:
    """Groups of similar lengths, each within `tokens` once padded. Equal lengths keep their order."""
    order = np.argsort(-lengths, kind="stable")
    groups, first = [], 0
    while first < len(order):
        size = max(1, tokens // max(1, int(lengths[order[first]])))
        groups.append(order[first : first + size])
        first += size
    return groups


def counting_up(lengths: NDArray[np.int64]) -> NDArray[np.int64]:
    """Each length's `arange`, joined."""
    return np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)
