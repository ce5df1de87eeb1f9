"""A history head's scores for each user's own items, in one call. `HistoryHead` defines them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckv_kernels.cpu.integers import lowest_bit
from ckv_kernels.cpu.linear import SILU, Floats, Linear, multiply_into
from ckv_kernels.cpu.own_items import FEATURES, own_items, own_types
from ckv_kernels.cpu.record import Record
from ckv_kernels.cpu.screen import ItemTable, score_items
from ckv_kernels.cpu.simd import at, exp, jit, leaf, load, log, maximum, minimum, splat, store, total

LANES = 8
_FEATURES = len(FEATURES)


class Head(Record):
    floors: Floats  # Padded with ones to whole `LANES`, as the network's inputs are with zeros.
    trends: Floats
    hidden: Linear  # It takes the inputs' logarithms, not yet standardised.
    output: Floats
    blend: Floats  # The last one has the output's bias in it.
    gap_seconds: Floats  # For each value of a trail's low bits.
    inputs: int  # The items that the encoder knows.
    types: int
    visits: bool


@leaf
def _raise(scores: Any, odds: Any, count: int, blend: Any) -> None:
    """Both have room for a last whole vector."""
    peak = scores[0]
    for n in range(count):
        peak = max(peak, at(scores, n))
    store(scores, count, splat(-1e30, LANES))
    sums = splat(0.0, LANES)
    for n in range(0, count, LANES):
        sums += exp(load(scores, n, LANES) - peak)
    whole = peak + np.log(total(sums))
    common = whole * (1 - blend[1]) + blend[2] * np.log(count) + blend[3]
    for n in range(0, count, LANES):
        base = load(scores, n, LANES)
        other = load(odds, n, LANES) * blend[0] + base * blend[1] + common
        high = maximum(base, other)
        store(scores, n, high + log(exp(minimum(base, other) - high) + 1.0))


@leaf
def _stand_in(scores: Any, items: Any, known: int) -> None:
    """An item that is newer than the model gets the mean of the others."""
    summed, count = 0.0, 0
    for n in range(len(items)):
        if items[n] < known:
            summed, count = summed + scores[n], count + 1
    for n in range(len(items)):
        if items[n] >= known:
            scores[n] = summed / max(count, 1)


@jit
def own_scores(
    head: Head, table: ItemTable, queries: Any, trails: Any, unknown: Any, stops: Any
) -> tuple[NDArray[np.int32], Floats, NDArray[np.int64]]:
    """Each user's items and their scores, one after another, and how many each has.

    `stops` has where each user's trail ends, and their numbers for the items that the encoder lacks.
    """
    floors, trends, output, gaps = head.floors, head.trends, head.output, head.gap_seconds
    best, scores = np.empty(len(trails), np.int32), np.empty(len(trails) + 2 * LANES, np.float32)
    sizes, query = np.empty(len(stops), np.int64), np.zeros(len(table.mean), np.float32)
    bits, known, done, first, first_unknown = lowest_bit(len(gaps)), head.inputs, 0, 0, 0
    for user in range(len(stops)):
        trail = trails[first : stops[user, 0]]
        items, types, buckets = (
            np.empty(len(trail), np.int64),
            np.empty(len(trail), np.int64),
            np.empty(len(trail), np.int64),
        )
        for n in range(len(trail)):
            items[n], buckets[n] = trail[n] >> bits, trail[n] & len(gaps) - 1
        for n in range(len(trail) if head.types > 1 else 0):
            items[n], types[n] = divmod(items[n], head.types)
        distinct, features = own_items(items, buckets, gaps, head.visits)
        count = sizes[user] = len(distinct)
        by_type = own_types(items, types, head.types) if head.types > 1 else np.empty((count, 0), np.float32)

        mine, rows = best[done : done + count], np.empty(count, np.int32)
        inputs = np.zeros((count, len(floors)), np.float32)
        for n in range(count):
            item = distinct[n]
            mine[n] = item if item < known else unknown[first_unknown + item - known]
            rows[n] = mine[n] if mine[n] < len(trends) else 0
            store(inputs, n * len(floors), load(features, n * _FEATURES, _FEATURES))
            for i in range(by_type.shape[1]):
                inputs[n, features.shape[1] + i] = by_type[n, i]
            for i in range(trends.shape[1] if mine[n] < len(trends) else 0):
                inputs[n, features.shape[1] + by_type.shape[1] + i] = trends[rows[n], i]
        for n in range(count):
            for i in range(0, len(floors), LANES):
                place = n * len(floors) + i
                store(inputs, place, log(load(inputs, place, LANES) + load(floors, i, LANES)))
        hidden, odds = np.empty((count, len(output)), np.float32), np.zeros(count + LANES, np.float32)
        multiply_into(hidden, inputs, count, head.hidden, SILU)
        for n in range(count):
            sums = splat(0.0, LANES)
            for i in range(0, len(output), LANES):
                sums += load(hidden, n * len(output) + i, LANES) * load(output, i, LANES)
            odds[n] = total(sums)

        for i in range(table.width):
            query[i] = queries[user, i]
        score_items(scores[done:], table, query, rows, 0, count)
        _stand_in(scores[done:], mine, len(trends))
        _raise(scores[done:], odds, count, head.blend)
        done, first, first_unknown = done + count, stops[user, 0], stops[user, 1]
    return best, scores, sizes
