"""The small row-by-row pieces of a decode step on a CPU."""

from typing import Any

import numpy as np

from ckv_kernels.cpu.simd import at, inner, largest, leaf, load, maximum, splat, store
from ckv_kernels.layout import PRIVATE_LIMIT


@inner
def layer_norm(x: Any, norm: Any) -> Any:
    gain, shift, epsilon = norm
    out = np.empty(x.shape, np.float32)
    rows, width = x.shape
    for row in range(rows):
        mean = variance = np.float32(0)
        for i in range(width):
            mean += x[row, i]
        mean /= np.float32(width)
        for i in range(width):
            variance += (x[row, i] - mean) * (x[row, i] - mean)
        scale = np.float32(1 / np.sqrt(variance / width + epsilon))
        for i in range(width):
            out[row, i] = (x[row, i] - mean) * scale * gain[i] + shift[i]
    return out


@leaf
def _argmax(values: Any, first: int, count: int) -> int:
    """The first of the largest. Finding the value and then its place lets both loops use vectors."""
    peaks, whole = splat(at(values, first), 16), count - count % 16
    for i in range(0, whole, 16):
        peaks = maximum(peaks, load(values, first + i, 16))
    peak = largest(peaks)
    for i in range(whole, count):
        peak = max(peak, at(values, first + i))
    best = np.int32(count - 1)
    for i in range(count):
        best = min(best, np.int32(i) if at(values, first + i) == peak else np.int32(count))
    return int(best)


@leaf
def write_codes(codes: Any, slots: Any, readings: Any, overlaps: Any, spec: Any) -> None:
    """Routes and quantises, as `Reader` describes. It overwrites `readings`."""
    stages, pool_size, index_bytes, private = spec
    entries = readings.shape[1]
    for n in range(len(slots)):
        row = readings[n]
        for stage in range(stages):
            index = _argmax(row, stage * pool_size, pool_size)
            for byte in range(index_bytes):
                codes[slots[n], stage * index_bytes + byte] = index >> 8 * byte & 255
            overlap = (stage * pool_size + index) * overlaps.shape[1] - pool_size
            for i in range((stage + 1) * pool_size, entries):
                row[np.uint64(i)] -= at(overlaps, overlap + i)
        for value in range(private):
            amount = np.rint(min(max(row[entries - private + value], -PRIVATE_LIMIT), PRIVATE_LIMIT))
            codes[slots[n], stages * index_bytes + value] = np.int64(amount) & 255


@leaf
def copy_codes(codes: Any, slots: Any, by_item: Any, items: Any) -> None:
    for n in range(len(slots)):
        for byte in range(codes.shape[1]):
            codes[slots[n], byte] = by_item[items[n], byte]


@leaf
def store_half(arena: Any, slots: Any, vectors: Any, lanes: Any) -> None:
    width = arena.shape[1]
    for n in range(len(slots)):
        for column in range(0, width, len(lanes)):
            store(arena, slots[n] * width + column, load(vectors, n * width + column, lanes))


@inner
def gap_bias(times: Any, spans: Any, window: int, now: Any, edges: Any, bias: Any) -> Any:
    """[queries, window] time biases, or no columns if `bias` is empty.

    Times only rise along a span, so its buckets only fall.
    """
    pages, start, length, chosen, page_size = spans
    out = np.empty((len(chosen), window if len(bias) else 0), np.float32)
    for query in range(len(chosen) if len(bias) else 0):
        span = chosen[query]
        page, offset = divmod(int(start[span]), page_size)
        bucket = len(edges)
        for t in range(window - length[span], window):
            gap = np.int64(now[query]) - at(times, np.int64(pages[span, page]) * page_size + offset)
            while bucket and gap < at(edges, bucket - 1):
                bucket -= 1
            out[query, t] = at(bias, bucket)
            page, offset = (page + 1, 0) if offset + 1 == page_size else (page, offset + 1)
    return out
