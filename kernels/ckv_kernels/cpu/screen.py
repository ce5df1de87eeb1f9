"""An upper bound on every item's score, from a product of bytes.

An item is mean + scale × (levels + error), and a query is its own scale × levels + error. By Cauchy and
Schwarz the errors move a score by at most

    the item's scale × (|query| |item's error| + |query's error| |item's levels|).

The same inequality keeps the 16-bit sums in range, since the scales bound the levels' norms too.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckv_kernels.cpu.integers import add_products, as_floats, start_sums
from ckv_kernels.cpu.linear import PANEL, Floats, aligned, half_or_single
from ckv_kernels.cpu.record import Record
from ckv_kernels.cpu.simd import at, inner, jit, leaf, load, prefetch, splat, store, total

BLOCK = 64  # Rows of bounds, and of vectors, are padded to a multiple of this.
_MOST_SUM = 32767
_MOST_LEVEL, _ZERO_LEVEL = 63, 64  # So that two products never saturate.
_SLACK = 1.01  # For float32's own rounding.
_LARGEST_SCORE = 1e30
_AHEAD = 4  # Items whose vectors are asked for before their turn.


class ItemTable(Record):
    """An item's score is its vector times the query, plus its bias."""

    levels: NDArray[np.uint8]  # [panels, width / 4, panel, 4]
    scales: Floats
    bias: Floats  # −inf in the padding.
    width: int  # Before padding. A query may have more columns, which are not read.
    mean: Floats
    most_error: float  # These three are norms, in levels, and the largest of any item's.
    most_norm: float
    most_half_norm: float  # Of the levels that go to one sum.
    longest: float  # The largest norm of a vector.
    half: NDArray[np.int16]  # The vectors themselves are in one of these, and the other is empty.
    single: Floats


def item_table(vectors: Floats, bias: Floats | None = None) -> ItemTable:
    items, width = vectors.shape
    vectors = np.pad(vectors, ((0, 0), (0, -width % 32))) if width % 32 else vectors
    rows, quads = items + -items % BLOCK, vectors.shape[1] // 4
    mean = vectors.mean(0, dtype=np.float64).astype(np.float32)
    levels = aligned(np.full((rows // PANEL, quads, PANEL, 4), _ZERO_LEVEL, np.uint8))
    scales, biases = np.zeros(rows, np.float32), np.full(rows, -np.inf, np.float32)
    biases[:items] = 0 if bias is None else bias
    norms = _round_items(levels, scales, np.ascontiguousarray(vectors), mean)
    return ItemTable(levels, scales, biases, width, mean, *norms, *half_or_single(vectors))


@leaf
def _sizes(vector: Any) -> tuple[float, float]:
    """Its largest element, and the larger norm of its two halves."""
    peak = first = second = 0.0
    for i in range(0, len(vector), 4):
        a, b = np.float64(vector[i]), np.float64(vector[i + 1])
        c, d = np.float64(vector[i + 2]), np.float64(vector[i + 3])
        peak, first, second = (
            max(peak, abs(a), abs(b), abs(c), abs(d)),
            first + a * a + b * b,
            second + c * c + d * d,
        )
    return peak, max(first, second) ** 0.5


@jit
def _round_items(levels: Any, scales: Any, vectors: Any, mean: Any) -> tuple[float, float, float, float]:
    vector, most_error, most_norm, most_half, longest = np.empty(len(mean)), 0.0, 0.0, 1.0, 0.0
    for item in range(len(vectors)):
        error = norm = length = 0.0
        for i in range(len(mean)):
            vector[i] = np.float64(vectors[item, i]) - mean[i]
            length += np.float64(vectors[item, i]) ** 2
        peak, half_norm = _sizes(vector)
        scales[item] = max(peak / _MOST_LEVEL, half_norm / _MOST_SUM**0.5, 1e-30)
        for i in range(len(mean)):
            exact = vector[i] / scales[item]
            vector[i] = np.rint(exact)
            levels[item // PANEL, i // 4, item % PANEL, i % 4] = _ZERO_LEVEL + int(vector[i])
            error, norm = error + (exact - vector[i]) ** 2, norm + vector[i] ** 2
        most_error, most_norm = max(most_error, error), max(most_norm, norm)
        most_half, longest = max(most_half, _sizes(vector)[1]), max(longest, length)
    return most_error**0.5, most_norm**0.5, most_half, longest**0.5


@inner
def round_query(table: ItemTable, query: Any, quads: Any, terms: Any) -> bool:
    """Fills in its levels and then its sums' start, and its scale, margin and product with the mean.

    False if its scores may not be finite.
    """
    peak, half_norm = _sizes(query)
    room = _MOST_SUM / table.most_half_norm - (len(query) / 8) ** 0.5  # Rounding may add that to a norm.
    scale = np.float32(max(peak / 127, half_norm / room, 1e-30))
    inverse, mean = 1 / np.float64(scale), table.mean
    norm = error = common = 0.0  # In float64, where the squares of tiny errors are not lost.
    first = second = 0
    for quad in range(len(query) // 4):
        word = 0
        for byte in range(4):
            value = np.float64(at(query, 4 * quad + byte))
            level = np.rint(value * inverse)
            norm, error = norm + value * value, error + (value - level * scale) ** 2
            common += value * at(mean, 4 * quad + byte)
            word |= (int(level) & 255) << 8 * byte
            first, second = first + int(level) * (byte < 2), second + int(level) * (byte >= 2)
        quads[quad] = word
    quads[len(query) // 4] = -_ZERO_LEVEL * first & 0xFFFF | -_ZERO_LEVEL * second << 16
    terms[0] = scale
    terms[1] = _SLACK * (norm**0.5 * table.most_error + error**0.5 * table.most_norm)
    terms[2] = common + 1e-6 * norm**0.5 * table.longest
    return bool(room > 1 and norm**0.5 * table.longest < _LARGEST_SCORE)


@leaf
def _finish(bounds: Any, row: int, item: int, sums: Any, terms: Any, scales: Any, bias: Any) -> None:
    rough = as_floats(sums) * at(terms, 3 * row) + at(terms, 3 * row + 1)
    store(bounds, row * bounds.shape[1] + item, rough * scales + (bias + at(terms, 3 * row + 2)))


@inner
def bound_scores(bounds: Any, table: ItemTable, quads: Any, terms: Any, rows: int) -> None:
    """A panel of items stays in the nearest cache while all the queries pass, four at a time."""
    levels, all_scales, biases = table.levels, table.scales, table.bias
    stride, depth, step = quads.shape[1], quads.shape[1] - 1, 4 * PANEL
    for item in range(0, bounds.shape[1], PANEL):
        scales, bias, panel = load(all_scales, item, PANEL), load(biases, item, PANEL), item * 4 * depth
        for row in range(0, rows - 3, 4):
            q0, q1, q2, q3 = row * stride, (row + 1) * stride, (row + 2) * stride, (row + 3) * stride
            s0, s1 = start_sums(at(quads, q0 + depth), PANEL), start_sums(at(quads, q1 + depth), PANEL)
            s2, s3 = start_sums(at(quads, q2 + depth), PANEL), start_sums(at(quads, q3 + depth), PANEL)
            for k in range(depth):
                s0 = add_products(s0, levels, panel + k * step, at(quads, q0 + k))
                s1 = add_products(s1, levels, panel + k * step, at(quads, q1 + k))
                s2 = add_products(s2, levels, panel + k * step, at(quads, q2 + k))
                s3 = add_products(s3, levels, panel + k * step, at(quads, q3 + k))
            _finish(bounds, row, item, s0, terms, scales, bias)
            _finish(bounds, row + 1, item, s1, terms, scales, bias)
            _finish(bounds, row + 2, item, s2, terms, scales, bias)
            _finish(bounds, row + 3, item, s3, terms, scales, bias)
        for row in range(rows - rows % 4, rows):
            sums = start_sums(at(quads, row * stride + depth), PANEL)
            for k in range(depth):
                prefetch(levels, panel + k * step + 4096)
                sums = add_products(sums, levels, panel + k * step, at(quads, row * stride + k))
            _finish(bounds, row, item, sums, terms, scales, bias)


@leaf
def _products(scores: Any, items: Any, first: int, stop: int, query: Any, vectors: Any) -> None:
    width = vectors.shape[1]
    for n in range(first, stop):
        start, ahead = np.int64(at(items, n)) * width, np.int64(at(items, min(n + _AHEAD, stop - 1))) * width
        sums = splat(0.0, 32)
        for i in range(0, width, 32):
            prefetch(vectors, ahead + i)
            sums += load(vectors, start + i, 32) * load(query, i, 32)
        scores[np.uint64(n)] = total(sums)


@inner
def score_items(scores: Any, table: ItemTable, query: Any, items: Any, first: int, stop: int) -> None:
    """Exactly, and whatever else is being scored. `query` is padded as the vectors are."""
    if len(table.half):
        _products(scores, items, first, stop, query, table.half)
    else:
        _products(scores, items, first, stop, query, table.single)
    bias = table.bias
    for n in range(first, stop):
        scores[np.uint64(n)] += at(bias, at(items, n))
