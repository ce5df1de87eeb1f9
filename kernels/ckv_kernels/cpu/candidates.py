"""Attention of many candidates on one user's codes.

The candidates share every index, so they lie side by side in a vector, one head at a time. A block of them
is also a panel of weights to the table's product, and its histogram one to the output's. Nothing needs
transposing between the three, and all of it stays in the CPU's cache.
"""

from typing import Any

import numpy as np

from ckv_kernels.cpu import factors
from ckv_kernels.cpu.codes import INT8, copy_span, index_at
from ckv_kernels.cpu.linear import IDENTITY, PANEL, product
from ckv_kernels.cpu.simd import (
    aligned_floats,
    at,
    exp,
    inner,
    jit,
    join,
    lane,
    leaf,
    load,
    maximum,
    splat,
    store,
)

_PAIR = 2 * PANEL
_NO_EVENT = np.float32(-1e30)


@inner
def code_terms(arena: Any, spec: Any, span: Any) -> tuple[Any, Any]:
    """Each event as a weighted sum of codebook rows: their offsets in a table, and how much of each."""
    pages, start, length, page_size = span
    stages, pool_size, index_bytes, private = spec
    code_bytes, terms = arena.shape[1], stages + private
    codes = np.empty(length * code_bytes, np.uint8)
    copy_span(arena, pages, start, length, page_size, codes)
    rows, amounts = np.empty(length * terms, np.int32), np.empty(length * terms, np.float32)
    for t in range(length):
        for stage in range(stages):
            index = index_at(codes, t * code_bytes + stage * index_bytes, index_bytes)
            rows[t * terms + stage], amounts[t * terms + stage] = (stage * pool_size + index) * PANEL, 1
        for value in range(private):
            rows[t * terms + stages + value] = (stages * pool_size + value) * PANEL
            amounts[t * terms + stages + value] = at(INT8, at(codes, (t + 1) * code_bytes - private + value))
    return rows, amounts


@leaf
def _scores(scores: Any, length: int, table: Any, rows: Any, amounts: Any, bias: Any, terms: Any) -> Any:
    """Returns each candidate's highest score."""
    peaks = splat(_NO_EVENT, PANEL)
    for t in range(length):
        score = splat(at(bias, t), PANEL)
        for i in range(len(terms)):
            term = t * len(terms) + i
            score += load(table, at(rows, term), PANEL) * at(amounts, term)
        store(scores, t * PANEL, score)
        peaks = maximum(peaks, score)
    store(scores, length * PANEL, splat(_NO_EVENT, PANEL))
    return peaks


@leaf
def weigh(
    mass: Any, scores: Any, length: int, peaks: Any, rows: Any, amounts: Any, softmax: bool, terms: Any
) -> Any:
    """Returns the sums of the weights. Two events go through `exp` together, to hide its latency."""
    sums = splat(1e-30, PANEL)  # Not zero, for a span with no events.
    for entry in range(mass.shape[2]):
        store(mass, entry * PANEL, splat(0.0, PANEL))
    for t in range(length):
        if t % 2 == 0:
            x = load(scores, t * PANEL, _PAIR)
            store(scores, t * PANEL, exp(x - join(peaks, peaks)) if softmax else x / (exp(x * -1.0) + 1.0))
        weight = load(scores, t * PANEL, PANEL)
        sums += weight
        for i in range(len(terms)):
            term = t * len(terms) + i
            row = at(rows, term)
            store(mass, row, weight * at(amounts, term) + load(mass, row, PANEL))
    return sums


@jit
def attend(
    out: Any,
    queries: Any,
    keys: Any,
    values: Any,
    span: Any,
    lag_bias: Any,
    event_bias: Any,
    softmax: bool,
) -> None:
    """`queries` and `out` are [candidates, heads, head_size], and `span` is as `code_terms` reads it.

    Each side is its arena, its spec, its book, and a tuple as long as a code has terms. The books are
    [heads, entries, head_size] for keys, and [heads, head_size, entries] for values.
    """
    key_codes, key_spec, key_book, key_terms = keys
    value_codes, value_spec, value_book, value_terms = values
    key_rows, key_amounts = code_terms(key_codes, key_spec, span)
    value_rows, value_amounts = code_terms(value_codes, value_spec, span)
    (candidates, heads, size), length, window = queries.shape, span[2], len(lag_bias)
    key_entries, value_entries, panel = key_book.shape[1], value_book.shape[2], np.int64(PANEL)
    block = aligned_floats(size * PANEL).reshape(1, 1, size, PANEL)
    table = aligned_floats(key_entries * PANEL).reshape(key_entries, PANEL)
    scores = aligned_floats((length + 1) * PANEL)
    mass = aligned_floats(value_entries * PANEL).reshape(1, 1, value_entries, PANEL)
    result = aligned_floats(size * PANEL).reshape(size, PANEL)
    no_bias, bias = np.zeros((1, PANEL), np.float32), np.empty(length, np.float32)
    by_entry, offsets = factors.prepare(key_rows, key_amounts, key_spec, length, softmax)
    factored, by_event = (offsets, key_terms), np.empty(length if len(offsets) else 0, np.float32)
    for head in range(heads):
        peak = _NO_EVENT
        for t in range(window - length, window):
            bias[t - window] = lag_bias[t, head] + (event_bias[t] if len(event_bias) else 0)
            peak = max(peak, bias[t - window])
        for t in range(len(by_event)):
            store(by_event, t, exp(splat(bias[t] - peak, 1)) * factors.LIFT)
        for first in range(0, candidates, PANEL):
            count = min(PANEL, candidates - first)
            for n in range(PANEL):
                source = ((first + min(n, count - 1)) * heads + head) * size
                for i in range(size):
                    store(block, i * PANEL + n, load(queries, source + i, 1))
            product(table, key_book[head], key_entries, panel, block, no_bias, IDENTITY)
            sums = splat(0.0, PANEL)
            if len(offsets):
                factors.fill(by_entry, table, key_spec)
                code = value_rows, value_amounts, value_terms
                sums = factors.weigh(mass, length, by_entry, factored, code, by_event, np.int64(-1))
            if not factors.holds_up(sums, count):
                peaks = _scores(scores, length, table, key_rows, key_amounts, bias, key_terms)
                sums = weigh(mass, scores, length, peaks, value_rows, value_amounts, softmax, value_terms)
            product(result, value_book[head], size, panel, mass, no_bias, IDENTITY)
            scale = splat(1.0, PANEL) / sums if softmax else splat(1.0 / window, PANEL)
            for n in range(count):
                target, factor = ((first + n) * heads + head) * size, lane(scale, n)
                for i in range(size):
                    store(out, target + i, load(result, i * PANEL + n, 1) * factor)
