"""Attention on codes, and their expansion.

Tables and histograms interleave the heads, as [entry, head]. All heads share an event's indices, so
one vector instruction does a lookup or a histogram update for all of them. A `spec` is the tuple
(stages, pool size, index bytes, private values).
"""

from typing import Any

import numpy as np

from ckv_kernels.cpu.simd import (
    aligned_floats,
    at,
    jit,
    join,
    lanes_times,
    leaf,
    load,
    load_second_bytes,
    prefetch,
    repeat,
    splat,
    store,
    transpose,
)
from ckv_kernels.cpu.weights import activate, score_buffers, start_scores

# Looking a private value up takes one instruction, and converting and broadcasting it takes three.
INT8 = np.arange(256).astype(np.int8).astype(np.float32)


@leaf
def copy_span(arena: Any, pages: Any, start: int, length: int, page_size: int, out: Any) -> None:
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


@leaf
def _prefetch_span(arena: Any, pages: Any, start: int, length: int, page_size: int) -> None:
    page_bytes = page_size * arena.shape[1]
    for page in range(start // page_size, (start + length - 1) // page_size + 1):
        for line in range(0, page_bytes, 64):
            prefetch(arena, np.int64(at(pages, page)) * page_bytes + line)


@leaf
def index_at(codes: Any, offset: int, index_bytes: int) -> Any:
    low = np.int64(at(codes, offset))
    return low if index_bytes == 1 else low | np.int64(at(codes, offset + 1)) << 8


@leaf
def _default_scores(
    scores: Any, table: Any, codes: Any, length: int, spec: Any, lag_bias: Any, event_bias: Any, heads: Any
) -> int:
    """Whole scores in one pass, four events to a vector, if the code is an index and a private value.

    Returns how many events that covered.
    """
    stages, pool_size, index_bytes, private = spec
    if stages != 1 or index_bytes != 1 or private != 1:
        return 0
    size, skipped, four = len(heads), len(lag_bias) - length, lanes_times(heads, 4)
    slope = load(table, pool_size * size, heads)
    slopes = join(join(slope, slope), join(slope, slope))
    for t in range(0, length - 3, 4):
        first = load(table, np.int64(at(codes, 2 * t)) * size, heads)
        second = load(table, np.int64(at(codes, 2 * t + 2)) * size, heads)
        third = load(table, np.int64(at(codes, 2 * t + 4)) * size, heads)
        fourth = load(table, np.int64(at(codes, 2 * t + 6)) * size, heads)
        score = slopes * repeat(load_second_bytes(codes, 2 * t), heads)
        score += load(lag_bias, (skipped + t) * size, four)
        if len(event_bias):
            score += repeat(load(event_bias, skipped + t, 4), heads)
        store(scores, t * size, score + join(join(first, second), join(third, fourth)))
    return length - length % 4


@leaf
def _add_scores(scores: Any, table: Any, codes: Any, first: int, length: int, spec: Any, heads: Any) -> None:
    stages, pool_size, index_bytes, private = spec
    size, code_bytes = len(heads), stages * index_bytes + private
    for stage in range(stages):
        for t in range(first, length):
            entry = stage * pool_size + index_at(codes, t * code_bytes + stage * index_bytes, index_bytes)
            store(scores, t * size, load(scores, t * size, heads) + load(table, entry * size, heads))
    for value in range(private):
        slope = load(table, (stages * pool_size + value) * size, heads)
        for t in range(first, length):
            amount = at(INT8, at(codes, t * code_bytes + stages * index_bytes + value))
            store(scores, t * size, slope * amount + load(scores, t * size, heads))


@leaf
def _add_mass(mass: Any, weights: Any, codes: Any, length: int, spec: Any, heads: Any) -> None:
    stages, pool_size, index_bytes, private = spec
    size, code_bytes = len(heads), stages * index_bytes + private
    done = 0
    if stages == 2 and code_bytes == 2:  # The default code: both stages in one pass, with a known stride.
        done, upper = length - length % 4, pool_size * size
        for group in range(0, done, 4):
            for i in range(4):
                t = group + i
                weight = load(weights, t * size, heads)
                first, second = np.int64(at(codes, 2 * t)) * size, np.int64(at(codes, 2 * t + 1)) * size
                store(mass, first, load(mass, first, heads) + weight)
                store(mass, upper + second, load(mass, upper + second, heads) + weight)
    for stage in range(stages):
        for t in range(done, length):
            entry = stage * pool_size + index_at(codes, t * code_bytes + stage * index_bytes, index_bytes)
            store(mass, entry * size, load(mass, entry * size, heads) + load(weights, t * size, heads))
    for value in range(private):
        summed = splat(0.0, heads)
        for t in range(length):
            amount = at(INT8, at(codes, t * code_bytes + stages * index_bytes + value))
            summed += load(weights, t * size, heads) * amount
        store(mass, (stages * pool_size + value) * size, summed)


@leaf
def _split_heads(out: Any, first: int, stride: int, mass: Any, scale: Any, scratch: Any, heads: Any) -> None:
    """Writes each head's scaled mass as a row. The compiler would use gathers, at ten times the cost."""
    size, entries = len(heads), out.shape[1]
    whole = entries - entries % 16
    for entry in range(0, whole, 16):
        store(scratch, 0, transpose(load(mass, entry * size, lanes_times(heads, 16)), heads))
        for head in range(size):
            store(out, first + head * stride + entry, load(scratch, head * 16, 16) * at(scale, head))
    for entry in range(whole, entries):
        for head in range(size):
            store(out, first + head * stride + entry, load(mass, entry * size + head, 1) * at(scale, head))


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
    table, mass = aligned_floats(key_entries * size), aligned_floats(value_entries * size)
    for query in range(queries):
        n = chosen[query]
        held, first, events = pages[n], np.int64(start[n]), np.int64(length[n])
        _prefetch_span(key_codes, held, first, events, page_size)
        for entry in range(key_entries):
            for head in range(size):
                table[np.uint64(entry * size + head)] = at(
                    tables, (head * queries + query) * key_entries + entry
                )
        copy_span(key_codes, held, first, events, page_size, codes)
        _prefetch_span(value_codes, held, first, events, page_size)
        done = _default_scores(scores, table, codes, events, key_spec, lag_bias, event_bias[query], heads)
        start_scores(scores, done, events, lag_bias, event_bias[query], heads)
        _add_scores(scores, table, codes, done, events, key_spec, heads)
        activate(scores, scale, events, softmax, window, heads)
        for i in range(len(mass)):
            mass[i] = 0
        copy_span(value_codes, held, first, events, page_size, codes)
        _add_mass(mass, scores, codes, events, value_spec, heads)
        _split_heads(out, query * value_entries, queries * value_entries, mass, scale, scores, heads)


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
                entry = stage * pool_size + index_at(codes, code + stage * index_bytes, index_bytes)
                vector += load(rows, entry * width + column, lanes)
            for value in range(private):
                amount = np.int8(at(codes, code + stages * index_bytes + value))
                vector += load(rows, (stages * pool_size + value) * width + column, lanes) * amount
            store(out, n * width + column, vector)
