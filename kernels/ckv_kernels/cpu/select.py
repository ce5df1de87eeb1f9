"""Filtering and rescoring lists of items. Item −1 means none, as it does in FAISS."""

from typing import Any

import numpy as np

from ckv_kernels.cpu.simd import at, jit, leaf, prefetch


@leaf
def _holds(ordered: Any, value: int) -> bool:
    first, count = 0, len(ordered)
    while count > 1:
        half = count // 2
        first += half * (at(ordered, first + half) <= value)
        count -= half
    return bool(count and at(ordered, first) == value)


@jit
def first_eligible(
    items: Any, scores: Any, k: int, seen: Any, excluded: Any, restricted: bool, allowed: Any
) -> tuple[Any, Any]:
    """The first k of the ranked `items` that pass, and their scores. The filters are sorted arrays."""
    kept, kept_scores, count = np.empty(k, np.int64), np.empty(k, np.float32), 0
    for rank in range(len(items)):
        if count == k:
            break
        item = items[rank]
        if item < 0 or _holds(seen, item) or _holds(excluded, item):
            continue
        if restricted and not _holds(allowed, item):
            continue
        kept[count], kept_scores[count] = item, scores[rank]
        count += 1
    return kept[:count], kept_scores[:count]


@jit
def rescore(queries: Any, vectors: Any, items: Any) -> Any:
    """The exact score of each query's own row of `items`, or −inf for none."""
    scores, width = np.full(items.shape, -np.inf, np.float32), vectors.shape[1]
    for query in range(len(items)):
        for n in range(items.shape[1]):
            for line in range(0, width, 16):
                prefetch(vectors, items[query, min(n + 4, items.shape[1] - 1)] * width + line)
            item = items[query, n]
            if item >= 0:
                score = np.float32(0)
                for i in range(width):
                    score += at(queries, query * width + i) * at(vectors, item * width + i)
                scores[query, n] = score
    return scores
