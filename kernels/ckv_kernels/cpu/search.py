"""The exact best items for a batch of queries, under filters and boosts.

Bounds from `screen` rule out all but a few items for each one wanted. About k of the highest are scored,
which gives a score that the best k must reach. Then so is every other item whose bound reaches that.
"""

from typing import Any

import numpy as np

from ckv_kernels.cpu.integers import at_least, bit_count, lowest_bit
from ckv_kernels.cpu.screen import BLOCK, ItemTable, bound_scores, round_query, score_items
from ckv_kernels.cpu.select import holds, sort_best
from ckv_kernels.cpu.simd import aligned_floats, at, brief, inner, jit, leaf, load, maximum, splat, store

K, SEEN, EXCLUDED, ALLOWED, BOOSTS, COLUMNS = 0, 1, 3, 5, 7, 9
"""A request's columns. Each but K is a start and a stop, and an `ALLOWED` start of −1 allows everything."""

NOT_FINITE = -1  # In place of a count.

_NONE, _LEAST = np.float32(-np.inf), np.float32(-3e38)
_BOUNDS_AT_ONCE = 1 << 21
_SHORT_SHARE = 16  # An allow list that is shorter than one item in so many is scored without a screen.


@leaf
def _reached_by(values: Any, count: int, k: int) -> Any:
    """A number that k of the values reach, and few more. `_LEAST` if there are not k.

    It overwrites up to a block after them.
    """
    store(values, count, splat(_NONE, BLOCK))
    low, high, present = np.float32(np.inf), _LEAST, 0
    for i in range(count):
        value = at(values, i)
        low, high = min(low, value if value > _NONE else low), max(high, value)
        present += value > _NONE
    if present < k:
        return _LEAST
    for _ in range(24):
        if present <= k + k // 16:
            break
        middle, reaching = low / np.float32(2) + high / np.float32(2), 0
        for i in range(0, count, 32):
            reaching += bit_count(at_least(load(values, i, 32), splat(middle, 32)))
        if reaching >= k:
            low, present = middle, reaching
        else:
            high = middle
    return low


@leaf
def _peaks(peaks: Any, bounds: Any, k: int) -> int:
    """The highest bound in each of some groups: enough of them that few of the best k share one."""
    groups = min(len(bounds), -(-3 * k // BLOCK) * BLOCK)
    for group in range(0, groups, BLOCK):
        highest = load(bounds, group, BLOCK)
        for i in range(group + groups, len(bounds), groups):
            highest = maximum(highest, load(bounds, i, BLOCK))
        store(peaks, group, highest)
    return groups


@leaf
def _take(items: Any, count: int, bounds: Any, least: Any) -> int:
    """Moves the items whose bound reaches `least` to the end of `items`."""
    for block in range(0, len(bounds), BLOCK):
        bits = at_least(load(bounds, block, 32), splat(least, 32))
        bits |= at_least(load(bounds, block + 32, 32), splat(least, 32)) << 32
        while bits:
            item = block + lowest_bit(bits)
            items[np.uint64(count)], bounds[np.uint64(item)] = item, _NONE
            count, bits = count + 1, bits & bits - 1
    return count


@leaf
def _filter(bounds: Any, scratch: Any, request: Any, lists: Any) -> None:
    """Lists may name items past the last, which another search scores."""
    items = len(bounds)
    if request[ALLOWED] >= 0:
        for i in range(items):
            scratch[i], bounds[i] = bounds[i], _NONE
        for i in range(request[ALLOWED], request[ALLOWED + 1]):
            item = np.uint64(at(lists, i))
            if item < items:
                bounds[item] = scratch[item]
    for column in (SEEN, EXCLUDED):
        for i in range(request[column], request[column + 1]):
            item = np.uint64(at(lists, i))
            if item < items:
                bounds[item] = _NONE


@leaf
def _boost(added: Any, bounds: Any, request: Any, lists: Any, boosts: Any, amounts: Any) -> None:
    for i in range(len(added)):
        added[i] = 0
    for boost in range(request[BOOSTS], request[BOOSTS + 1]):
        for i in range(boosts[boost, 0], boosts[boost, 1]):
            item = np.uint64(at(lists, i))
            if item < len(added):
                added[item] += amounts[boost]
    for i in range(len(bounds)):
        bounds[i] += added[i]


@leaf
def _listed(items: Any, request: Any, lists: Any, known: int) -> int:
    seen, excluded = (
        lists[request[SEEN] : request[SEEN + 1]],
        lists[request[EXCLUDED] : request[EXCLUDED + 1]],
    )
    count = 0
    for i in range(request[ALLOWED], request[ALLOWED + 1]):
        item = lists[i]
        if item < known and not holds(seen, item) and not holds(excluded, item):
            items[count] = item
            count += 1
    return count


@inner
def _score(scores: Any, table: ItemTable, query: Any, items: Any, first: int, stop: int, added: Any) -> None:
    score_items(scores, table, query, items, first, stop)
    for n in range(first, stop if len(added) else first):
        scores[n] += added[items[n]]


@brief
def best_listed(
    items: Any, scores: Any, k: int, seen: Any, excluded: Any, restricted: bool, allowed: Any
) -> tuple[Any, Any]:
    """As `select.first_eligible`, of items in any order."""
    kept, kept_scores, count = np.empty(len(items), np.int32), np.empty(len(items) + BLOCK, np.float32), 0
    for n in range(len(items)):
        item = kept[count] = items[n]
        kept_scores[count] = scores[n]
        count += not (holds(seen, item) or holds(excluded, item) or (restricted and not holds(allowed, item)))
    best, best_scores = np.empty(min(k, count), np.int64), np.empty(min(k, count), np.float32)
    least, keys = _reached_by(kept_scores, count, k), np.empty((2, count + 1), np.int64)
    count = sort_best(best, best_scores, k, kept, kept_scores, count, least, keys)
    return best[:count], best_scores[:count]


@jit
def search(table: ItemTable, queries: Any, requests: Any, lists: Any, boosts: Any, amounts: Any) -> Any:
    """Each request's items and their scores, one after another, and how many each has.

    Starts and stops are places in `lists`, which holds sorted runs of items, except that a request's
    `BOOSTS` are rows of `boosts`, each of which is a start and a stop, and has one of the `amounts`.
    """
    padded, known, width = len(table.scales), len(table.half) + len(table.single), len(table.mean)
    at_once = min(len(queries), max(4, min(32, _BOUNDS_AT_ONCE // padded // 4 * 4)))
    room = 0
    for n in range(len(queries)):
        room += min(requests[n, K], known)
    best, best_scores, counts = (
        np.empty(room, np.int64),
        np.empty(room, np.float32),
        np.empty(len(queries), np.int64),
    )
    bounds = aligned_floats(at_once * padded).reshape(at_once, padded)
    scores, all_added = aligned_floats(padded + BLOCK), aligned_floats(padded)
    items, keys = np.empty(padded, np.int32), np.empty((2, padded), np.int64)
    wide = aligned_floats(at_once * width).reshape(at_once, width)
    quads, terms = np.empty((at_once, width // 4 + 1), np.int32), np.empty((at_once, 3), np.float32)
    done = 0
    for first in range(0, len(queries), at_once):
        batch, screened = range(first, min(first + at_once, len(queries))), 0
        for n in batch:
            for i in range(width):
                wide[n - first, i] = queries[n, i] if i < table.width else 0
            allowed = requests[n, ALLOWED + 1] - requests[n, ALLOWED]
            if not round_query(table, wide[n - first], quads[screened], terms[screened]):
                counts[n] = NOT_FINITE
            else:  # For now, whether it is screened.
                counts[n] = requests[n, ALLOWED] < 0 or allowed * _SHORT_SHARE > known
                screened += counts[n]
        bound_scores(bounds, table, quads, terms, screened)
        row = 0
        for n in batch:
            if counts[n] == NOT_FINITE:
                continue
            request, query, k = requests[n], wide[n - first], min(requests[n, K], known)
            own = bounds[row] if counts[n] else scores[:0]
            added = all_added[: padded * (request[BOOSTS] < request[BOOSTS + 1])]
            if len(added):
                _boost(added, own, request, lists, boosts, amounts)
            if counts[n]:
                row += 1
                _filter(own, scores, request, lists)
                count = _take(items, 0, own, _reached_by(scores, _peaks(scores, own, k), k))
            else:
                count = _listed(items, request, lists, known)
            _score(scores, table, query, items, 0, count, added)
            least = _reached_by(scores, count, k)
            more = _take(items, count, own, least)
            _score(scores, table, query, items, count, more, added)
            counts[n] = sort_best(best[done:], best_scores[done:], k, items, scores, more, least, keys)
            done += counts[n]
    return best, best_scores, counts
