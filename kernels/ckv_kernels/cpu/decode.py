"""The small row-by-row pieces of a decode step on a CPU."""

from typing import Any

import numpy as np

from ckv_kernels.cpu.simd import at, jit, load, store


@jit
def layer_norm(x: Any, gain: Any, shift: Any, epsilon: float) -> Any:
    out = np.empty_like(x)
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


@jit
def route(
    codes: Any, slots: Any, column: int, index_bytes: int, scores: Any, rows: Any, residual: Any
) -> None:
    """Writes each best-scoring pool index at `column` of its slot's code, and subtracts that pool row."""
    for n in range(len(slots)):
        best, peak = 0, scores[n, 0]
        for index in range(scores.shape[1]):
            if scores[n, index] > peak:
                best, peak = index, scores[n, index]
        for byte in range(index_bytes):
            codes[slots[n], column + byte] = best >> 8 * byte & 255
        for i in range(rows.shape[1]):
            residual[n, i] -= rows[best, i]


@jit
def quantise(codes: Any, slots: Any, residual: Any, encoder: Any, step: Any, limit: int) -> None:
    """Writes the private values, which end each code."""
    column = codes.shape[1] - len(step)
    for n in range(len(slots)):
        for value in range(len(step)):
            amount = np.float32(0)
            for i in range(encoder.shape[1]):
                amount += residual[n, i] * encoder[value, i]
            codes[slots[n], column + value] = (
                np.int64(np.rint(min(max(amount / step[value], -limit), limit))) & 255
            )


@jit
def store_half(arena: Any, slots: Any, vectors: Any, lanes: Any) -> None:
    width = arena.shape[1]
    for n in range(len(slots)):
        for column in range(0, width, len(lanes)):
            store(arena, slots[n] * width + column, load(vectors, n * width + column, lanes))


@jit
def gap_bias(
    times: Any,
    pages: Any,
    start: Any,
    length: Any,
    page_size: int,
    window: int,
    now: Any,
    edges: Any,
    bias: Any,
) -> Any:
    """[queries, window] time biases. Times only rise along a span, so its buckets only fall."""
    out = np.zeros((len(start), window), np.float32)
    for query in range(len(start)):
        page, offset = divmod(int(start[query]), page_size)
        bucket = len(edges)
        for t in range(window - length[query], window):
            gap = np.int64(now[query]) - at(times, np.int64(pages[query, page]) * page_size + offset)
            while bucket and gap < at(edges, bucket - 1):
                bucket -= 1
            out[query, t] = at(bias, bucket)
            page, offset = (page + 1, 0) if offset + 1 == page_size else (page, offset + 1)
    return out


@jit
def _holds(ordered: Any, value: int) -> bool:
    first, count = 0, len(ordered)
    while count > 1:
        half = count // 2
        first += half * (at(ordered, first + half) <= value)
        count -= half
    return bool(count and at(ordered, first) == value)


@jit
def first_eligible(items: Any, scores: Any, seen: Any, excluded: Any, k: int) -> tuple[Any, Any]:
    """The first k of the ranked `items` in neither sorted array, and their scores. −1 is no item."""
    kept, kept_scores, count = np.empty(k, np.int64), np.empty(k, np.float32), 0
    for rank in range(len(items)):
        if count == k:
            break
        item = items[rank]
        if item >= 0 and not _holds(seen, item) and not _holds(excluded, item):
            kept[count], kept_scores[count] = item, scores[rank]
            count += 1
    return kept[:count], kept_scores[:count]
