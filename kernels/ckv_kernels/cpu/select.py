"""Filtering and rescoring lists of items. Item −1 means none, as it does in FAISS."""

from typing import Any

import numpy as np

from ckv_kernels.cpu.simd import at, brief, jit, leaf, prefetch

UNLIMITED = _MAGNITUDE = 2**31 - 1
_LAST_KEY = -(2**63)


@leaf
def holds(ordered: Any, value: int) -> bool:
    first, count = 0, len(ordered)
    while count > 1:
        half = count // 2
        first += half * (at(ordered, first + half) <= value)
        count -= half
    return bool(count and at(ordered, first) == value)


@leaf
def sort_best(
    best: Any, best_scores: Any, k: int, items: Any, scores: Any, count: int, least: Any, keys: Any
) -> int:
    """Writes the best k of those that reach `least`, with ties by number, and returns how many there were.

    It is a merge sort, which has no branch to mispredict. `keys` is two rows of scratch.
    """
    kept, source, target = 0, 0, keys.shape[1]
    flat = keys.reshape(keys.size)
    for n in range(count):
        bits = np.int64(np.float32(scores[n] + np.float32(0)).view(np.int32))
        flat[np.uint64(kept)] = (bits ^ bits >> 31 & _MAGNITUDE) << 32 | _MAGNITUDE - items[n]
        kept += not scores[n] < least
    run = 1
    while run < kept:
        for first in range(0, kept, 2 * run):
            middle, stop = min(first + run, kept), min(first + 2 * run, kept)
            left, right = first, middle
            for place in range(first, stop):
                a = at(flat, source + min(left, kept - 1)) if left < middle else _LAST_KEY
                b = at(flat, source + min(right, kept - 1)) if right < stop else _LAST_KEY
                flat[np.uint64(target + place)] = max(a, b)
                left, right = left + (a >= b), right + (a < b)
        source, target, run = target, source, 2 * run
    for n in range(min(k, kept)):
        key = at(flat, source + n)
        best[n] = _MAGNITUDE - (key & _MAGNITUDE)
        best_scores[n] = np.int32(key >> 32 ^ key >> 63 & _MAGNITUDE).view(np.float32)
    return min(k, kept)


@brief
def first_eligible(
    items: Any, scores: Any, k: int, seen: Any, excluded: Any, restricted: bool, allowed: Any
) -> tuple[Any, Any]:
    """The first k of the ranked `items` that pass, and their scores. The filters are sorted arrays."""
    kept, kept_scores, count = np.empty(k, np.int64), np.empty(k, np.float32), 0
    for rank in range(len(items)):
        if count == k:
            break
        item = items[rank]
        if item < 0 or holds(seen, item) or holds(excluded, item):
            continue
        if restricted and not holds(allowed, item):
            continue
        kept[count], kept_scores[count] = item, scores[rank]
        count += 1
    return kept[:count], kept_scores[:count]


@brief
def merge(items: Any, scores: Any, other_items: Any, other_scores: Any, k: int) -> tuple[Any, Any]:
    """The best k of two rankings, each item once. The first wins a tie."""
    k = min(k, len(items) + len(other_items))
    best, best_scores, mask = np.empty(k, np.int64), np.empty(k, np.float32), 1
    while mask < 2 * k:
        mask = 2 * mask + 1
    met, count, left, right = np.full(mask + 1, -1), 0, 0, 0
    while count < k and (left < len(items) or right < len(other_items)):
        if right == len(other_items) or (left < len(items) and scores[left] >= other_scores[right]):
            item, score, left = items[left], scores[left], left + 1
        else:
            item, score, right = other_items[right], other_scores[right], right + 1
        place = (item * 0x9E3779B1 >> 15) & mask
        while met[place] >= 0 and met[place] != item:
            place = (place + 1) & mask
        if met[place] < 0:
            met[place], best[count], best_scores[count] = item, item, score
            count += 1
    return best[:count], best_scores[:count]


@brief
def within_limits(items: Any, scores: Any, rows: Any, k: int, starts: Any, tags: Any, left: Any) -> Any:
    """The first k of a ranking whose `rows`' tags all have room. It uses up what is `left` of each tag's."""
    kept, kept_scores, count = items[:k].copy(), scores[:k].copy(), 0
    for place in range(len(rows)):
        if count == k:
            break
        fits, own = True, range(starts[rows[place]], starts[rows[place] + 1])
        for n in own:
            fits &= at(left, at(tags, n)) > 0
        if fits:
            for n in own:
                left[at(tags, n)] -= 1
            kept[count], kept_scores[count] = items[place], scores[place]
            count += 1
    return kept[:count], kept_scores[:count]


@brief
def splice(parts: Any, starts: Any, items: Any, scores: Any) -> tuple[bool, Any]:
    """Each item's run of `parts` and then its score, low byte first. False if an item has no run."""
    size = 0
    for item in items:
        if item + 1 >= len(starts):
            return False, np.empty(0, np.uint8)
        size += starts[item + 1] - starts[item] + 4
    out, place = np.empty(size, np.uint8), 0
    for n in range(len(items)):
        for source in range(starts[items[n]], starts[items[n] + 1]):
            out[np.uint64(place)], place = at(parts, source), place + 1
        bits = np.float32(scores[n]).view(np.uint32)
        for byte in range(4):
            out[np.uint64(place)], place = bits >> 8 * byte & 255, place + 1
    return True, out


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
