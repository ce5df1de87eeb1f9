"""Attention on fp16 vectors. It streams each of K and V from memory once.

They are a paged full cache, or the rows of a pool so wide that gathering them beats building its table.
"""

from typing import Any

import numpy as np

from ckv_kernels.cpu.simd import at, jit, leaf, load, prefetch, splat, store, total
from ckv_kernels.cpu.weights import activate, score_buffers, start_scores

_AHEAD = 8  # Events to prefetch: the CPU's own prefetcher stops at every page.


@leaf
def _offsets(out: Any, pages: Any, start: int, length: int, page_size: int, width: int, codes: Any) -> None:
    """Where each event's vector starts: at its slot, or at the row that its two-byte code names."""
    page, offset = divmod(start, page_size)
    for t in range(length):
        row = np.int64(at(pages, page)) * page_size + offset
        if len(codes):
            row = np.int64(at(codes, 2 * row)) | np.int64(at(codes, 2 * row + 1)) << 8
        out[t] = row * width
        offset += 1
        if offset == page_size:
            page, offset = page + 1, 0
    for t in range(length, length + _AHEAD):
        out[t] = 0


@jit
def attend_vectors(
    out: Any,
    queries: Any,
    keys: Any,
    values: Any,
    key_codes: Any,
    value_codes: Any,
    spans: Any,
    lag_bias: Any,
    event_bias: Any,
    softmax: bool,
    heads: Any,
    lanes: Any,
) -> None:
    """Queries and `out` are [n, width]. `lanes` divides the head size. A full cache has no codes."""
    pages, start, length, chosen, page_size = spans
    size, window, width = len(heads), len(lag_bias), keys.shape[1]
    head_size = width // size
    scores, scale = score_buffers(window, heads)
    offsets = np.empty(window + _AHEAD, np.int64)
    for query in range(len(chosen)):
        n = chosen[query]
        events, row = np.int64(length[n]), query * width
        _offsets(offsets, pages[n], np.int64(start[n]), events, page_size, width, key_codes)
        start_scores(scores, 0, events, lag_bias, event_bias[query], heads)
        for t in range(events):
            for line in range(0, width, 32):
                prefetch(keys, at(offsets, t + _AHEAD) + line)
            for head in range(size):
                product = splat(0.0, lanes)
                for column in range(head * head_size, (head + 1) * head_size, len(lanes)):
                    product += load(queries, row + column, lanes) * load(keys, at(offsets, t) + column, lanes)
                scores[np.uint64(t * size + head)] += total(product)
        activate(scores, scale, events, softmax, window, heads)
        _offsets(offsets, pages[n], np.int64(start[n]), events, page_size, width, value_codes)
        for column in range(width):
            out[query, column] = 0
        for t in range(events):
            for line in range(0, width, 32):
                prefetch(values, at(offsets, t + _AHEAD) + line)
            for head in range(size):
                weight = at(scores, t * size + head) * at(scale, head)
                for column in range(head * head_size, (head + 1) * head_size, len(lanes)):
                    weighted = load(values, at(offsets, t) + column, lanes) * weight
                    store(out, row + column, weighted + load(out, row + column, lanes))
