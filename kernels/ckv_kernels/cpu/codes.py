"""Attention on codes, and their expansion.

Tables and histograms interleave the heads, as [entry, head]. All heads share an event's indices, so
one vector instruction does a lookup or a histogram update for all of them. A `spec` is the tuple
(stages, pool size, index bytes, private values).
"""

from typing import Any

import numpy as np

from ckv_kernels.cpu.simd import at, inner, jit, load, prefetch, splat, store
from ckv_kernels.cpu.weights import activate, score_buffers, start_scores

# Looking a private value up takes one instruction, and converting and broadcasting it takes three.
_INT8 = np.arange(256).astype(np.int8).astype(np.float32)


@inner
def _copy_span(arena: Any, pages: Any, start: int, length: int, page_size: int, out: Any) -> None:
    """Gathers a span's codes from their pages, so that the loops over events need not know of pages."""
    size = arena.shape[1]
    page, offset = divmod(start, page_size)
    done = 0
    while done < length:
        count = min(page_size - offset, length - done)
        source = (np.int64(at(pages, page)) * page_size + offset) * size
        for i in range(count * size):
            out[np.uint64(done * size + i)] = at(arena, source + i)
        done, page, offset = done + count, page + 1, 0


@inner
def _prefetch_span(arena: Any, pages: Any, start: int, length: int, page_size: int) -> None:
    page_bytes = page_size * arena.shape[1]
    for page in range(start // page_size, (start + length - 1) // page_size + 1):
        for line in range(0, page_bytes, 64):
            prefetch(arena, np.int64(at(pages, page)) * page_bytes + line)


@inner
def _index(codes: Any, offset: int, index_bytes: int) -> Any:
    low = np.int64(at(codes, offset))
    return low if index_bytes == 1 else low | np.int64(at(codes, offset + 1)) << 8


@inner
def _add_scores(scores: Any, table: Any, codes: Any, length: int, spec: Any, heads: Any) -> None:
    stages, pool_size, index_bytes, private = spec
    size, code_bytes = len(heads), stages * index_bytes + private
    # The first index and private value share a pass, since that is the whole of the default code.
    fused = min(stages, private, 1) if index_bytes == 1 else 0
    if fused:
        slope = load(table, stages * pool_size * size, heads)
        for t in range(length):
            pooled = load(table, np.int64(at(codes, t * code_bytes)) * size, heads)
            amount = at(_INT8, at(codes, t * code_bytes + stages))
            store(scores, t * size, slope * amount + pooled + load(scores, t * size, heads))
    for stage in range(fused, stages):
        for t in range(length):
            entry = stage * pool_size + _index(codes, t * code_bytes + stage * index_bytes, index_bytes)
            store(scores, t * size, load(scores, t * size, heads) + load(table, entry * size, heads))
    for value in range(fused, private):
        slope = load(table, (stages * pool_size + value) * size, heads)
        for t in range(length):
            amount = at(_INT8, at(codes, t * code_bytes + stages * index_bytes + value))
            store(scores, t * size, slope * amount + load(scores, t * size, heads))


@inner
def _add_mass(mass: Any, weights: Any, codes: Any, length: int, spec: Any, heads: Any) -> None:
    stages, pool_size, index_bytes, private = spec
    size, code_bytes = len(heads), stages * index_bytes + private
    fused = 2 if stages >= 2 and index_bytes == 1 else 0
    if fused:
        for t in range(length):
            weight = load(weights, t * size, heads)
            first = np.int64(at(codes, t * code_bytes)) * size
            second = (pool_size + np.int64(at(codes, t * code_bytes + 1))) * size
            store(mass, first, load(mass, first, heads) + weight)
            store(mass, second, load(mass, second, heads) + weight)
    for stage in range(fused, stages):
        for t in range(length):
            entry = stage * pool_size + _index(codes, t * code_bytes + stage * index_bytes, index_bytes)
            store(mass, entry * size, load(mass, entry * size, heads) + load(weights, t * size, heads))
    for value in range(private):
        summed = splat(0.0, heads)
        for t in range(length):
            amount = at(_INT8, at(codes, t * code_bytes + stages * index_bytes + value))
            summed += load(weights, t * size, heads) * amount
        store(mass, (stages * pool_size + value) * size, summed)


@jit
def weigh_entries(
    out: Any,
    tables: Any,
    key_codes: Any,
    value_codes: Any,
    key_spec: Any,
    value_spec: Any,
    spans: Any,
    lag_bias: Any,
    event_bias: Any,
    softmax: bool,
    heads: Any,
) -> None:
    """From `tables` [heads × queries, key entries], fills `out` [heads × queries, value entries]."""
    pages, start, length, chosen, page_size = spans
    size, window = len(heads), len(lag_bias)
    queries, key_entries, value_entries = len(chosen), tables.shape[1], out.shape[1]
    scores, scale = score_buffers(window, heads)
    codes = np.empty(window * max(key_codes.shape[1], value_codes.shape[1]), np.uint8)
    table, mass = np.empty(key_entries * size, np.float32), np.empty(value_entries * size, np.float32)
    for query in range(queries):
        n = chosen[query]
        held, first, events = pages[n], np.int64(start[n]), np.int64(length[n])
        _prefetch_span(key_codes, held, first, events, page_size)
        for entry in range(key_entries):
            for head in range(size):
                table[np.uint64(entry * size + head)] = at(
                    tables, (head * queries + query) * key_entries + entry
                )
        start_scores(scores, events, lag_bias, event_bias[query], heads)
        _copy_span(key_codes, held, first, events, page_size, codes)
        _prefetch_span(value_codes, held, first, events, page_size)
        _add_scores(scores, table, codes, events, key_spec, heads)
        activate(scores, scale, events, softmax, window, heads)
        for i in range(len(mass)):
            mass[i] = 0
        _copy_span(value_codes, held, first, events, page_size, codes)
        _add_mass(mass, scores, codes, events, value_spec, heads)
        for head in range(size):
            factor, row = scale[head], out[head * queries + query]
            for entry in range(value_entries):
                row[np.uint64(entry)] = at(mass, entry * size + head) * factor


@jit
def expand(out: Any, codes: Any, slots: Any, rows: Any, spec: Any, lanes: Any) -> None:
    """`lanes` divides the width. Each output vector is summed in registers and written once."""
    stages, pool_size, index_bytes, private = spec
    width = rows.shape[1]
    for n in range(len(slots)):
        code = slots[n] * codes.shape[1]
        for column in range(0, width, len(lanes)):
            vector = splat(0.0, lanes)
            for stage in range(stages):
                entry = stage * pool_size + _index(codes, code + stage * index_bytes, index_bytes)
                vector += load(rows, entry * width + column, lanes)
            for value in range(private):
                amount = np.int8(at(codes, code + stages * index_bytes + value))
                vector += load(rows, (stages * pool_size + value) * width + column, lanes) * amount
            store(out, n * width + column, vector)
