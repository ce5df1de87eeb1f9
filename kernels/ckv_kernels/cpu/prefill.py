"""One layer for a run of one user's consecutive events, on the weights of the fused step.

Neighbouring events attend to almost the same codes, so they lie side by side in a vector, as candidates do.
A user's codes are one array here, without pages. `first` is the run's position in it.
"""

from typing import Any

import numpy as np

from ckv_kernels.cpu import decode, factors, vectors
from ckv_kernels.cpu.candidates import code_terms, weigh
from ckv_kernels.cpu.linear import ACCUMULATE, IDENTITY, PANEL, RELU, SILU, multiply_into, product
from ckv_kernels.cpu.simd import aligned_floats, at, jit, lane, leaf, load, maximum, splat, store
from ckv_kernels.cpu.step import Layer, multiply, take_rows

MASKED = np.float32(-1e30)
_LEAST_SILU_SCORE = np.float32(-40)  # Below this `exp` stops growing, and SiLU would not go to zero.


@jit
def project(
    layer: Layer, hidden: Any, items: Any, first: int, key_codes: Any, value_codes: Any, asks: bool
) -> Any:
    """Stores the events' codes. If it `asks`, it returns their projections, one below another.

    The keys of a shared code have no columns.
    """
    tokens = len(items)
    slots = np.empty(tokens, np.int64)
    for n in range(tokens):
        slots[n] = first + n
    parts = normed = decode.layer_norm(hidden, layer.norm)
    if asks or layer.hstu:
        parts = multiply(normed, layer.projection, SILU if layer.hstu else IDENTITY)
    for part in range(1, 3):
        side, codes = (layer.keys, key_codes) if part == 1 else (layer.values, value_codes)
        if len(side.by_item):
            decode.copy_codes(codes, slots, side.by_item, items)
        elif codes.shape[1]:
            source = parts[part * tokens : (part + 1) * tokens] if layer.hstu else normed
            readings = multiply(source, side.reader, IDENTITY)
            decode.write_codes(codes, slots, readings, side.overlaps, side.spec)
    return parts


@jit
def finish(layer: Layer, hidden: Any, attended: Any, parts: Any) -> None:
    """Turns `hidden` into the next layer's input."""
    rows, width = hidden.shape
    if layer.hstu:
        attended = decode.layer_norm(attended, layer.second_norm)
        for n in range(rows):
            for i in range(width):
                attended[n, i] *= at(parts, (3 * rows + n) * width + i)
    multiply_into(hidden, attended, rows, layer.output, ACCUMULATE)
    if not layer.hstu:
        raised = multiply(decode.layer_norm(hidden, layer.second_norm), layer.up, RELU)
        multiply_into(hidden, raised, rows, layer.down, ACCUMULATE)


@leaf
def _gap_biases(out: Any, oldest: int, length: int, first: int, last: int, clock: Any) -> None:
    """[events, queries]. Times only rise, so a gap's bucket falls down a column and rises along a row."""
    times, edges, bias = clock
    least = len(edges)
    for t in range(length):
        then = np.int64(at(times, oldest + t))
        while least and at(times, first) - then < at(edges, least - 1):
            least -= 1
        if least == len(edges) or at(times, last) - then < at(edges, least):
            store(out, t * PANEL, splat(at(bias, least), PANEL))
            continue
        bucket = least
        for n in range(PANEL):
            while bucket < len(edges) and at(times, min(first + n, last)) - then >= at(edges, bucket):
                bucket += 1
            store(out, t * PANEL + n, load(bias, bucket, 1))


@leaf
def _scores(
    scores: Any, length: int, table: Any, code: Any, lags: Any, lag: int, gaps: Any, softmax: bool, terms: Any
) -> Any:
    """Returns each query's highest score. `lag` is the first query's from the oldest event."""
    rows, amounts = code
    peaks = splat(MASKED, PANEL)
    for t in range(length):
        score = load(lags, PANEL + lag - t, PANEL)
        if len(gaps):
            score += load(gaps, t * PANEL, PANEL)
        for i in range(len(terms)):
            term = t * len(terms) + i
            score += load(table, at(rows, term), PANEL) * at(amounts, term)
        store(scores, t * PANEL, score if softmax else maximum(score, _LEAST_SILU_SCORE))
        peaks = maximum(peaks, score)
    store(scores, length * PANEL, splat(MASKED, PANEL))
    return peaks


@jit
def attend(
    out: Any, queries: Any, first: int, keys: Any, values: Any, lags: Any, clock: Any, softmax: bool
) -> None:
    """`out` is [events, width], and the unscaled `queries` begin with as many rows.

    The sides are as for `candidates.attend`. `lags` has each head's bias by lag, from zero, with a `PANEL`
    of `MASKED` at both ends, and then the same as `factors` has them. `clock` is every event's time, the
    buckets' edges, and their biases if any.
    """
    key_codes, key_spec, key_book, key_terms = keys
    value_codes, value_spec, value_book, value_terms = values
    (events, width), heads, window = out.shape, lags.shape[1], lags.shape[2] - 2 * PANEL
    size, base, panel = width // heads, max(0, first + 1 - window), np.int64(PANEL)
    span = (np.zeros(1, np.int32), base, first + events - base, len(value_codes))
    key_rows, key_amounts = code_terms(key_codes, key_spec, span)
    value_rows, value_amounts = code_terms(value_codes, value_spec, span)
    key_entries, value_entries, most = key_book.shape[1], value_book.shape[2], min(window + PANEL, span[2])
    block = aligned_floats(size * PANEL).reshape(1, 1, size, PANEL)
    table = aligned_floats(key_entries * PANEL).reshape(key_entries, PANEL)
    scores, gaps = aligned_floats((most + 1) * PANEL), aligned_floats(most * PANEL if len(clock[2]) else 0)
    mass = aligned_floats(value_entries * PANEL).reshape(1, 1, value_entries, PANEL)
    result, no_bias = aligned_floats(size * PANEL).reshape(size, PANEL), np.zeros((1, PANEL), np.float32)
    scale = np.float32(size**-0.5)
    by_entry, offsets = factors.prepare(key_rows, key_amounts, key_spec, most, softmax and not len(gaps))
    for row in range(0, events, PANEL):
        count, position = min(PANEL, events - row), first + row
        oldest = max(0, position + 1 - window)
        length, skipped = position + count - oldest, oldest - base
        key_code = key_rows[skipped * len(key_terms) :], key_amounts[skipped * len(key_terms) :]
        rows, amounts = value_rows[skipped * len(value_terms) :], value_amounts[skipped * len(value_terms) :]
        if len(gaps):
            _gap_biases(gaps, oldest, length, position, position + count - 1, clock)
        for head in range(heads):
            for n in range(PANEL):
                source = (row + min(n, count - 1)) * width + head * size
                for i in range(size):
                    store(block, i * PANEL + n, load(queries, source + i, 1) * scale)
            product(table, key_book[head], key_entries, panel, block, no_bias, IDENTITY)
            lag = position - oldest
            sums = splat(0.0, PANEL)
            if len(offsets):
                factors.fill(by_entry, table, key_spec)
                factored, code = (
                    (offsets[skipped * len(key_terms) :], key_terms),
                    (rows, amounts, value_terms),
                )
                sums = factors.weigh(mass, length, by_entry, factored, code, lags[1, head], PANEL + lag)
            if not factors.holds_up(sums, count):
                peaks = _scores(scores, length, table, key_code, lags[0, head], lag, gaps, softmax, key_terms)
                sums = weigh(mass, scores, length, peaks, rows, amounts, softmax, value_terms)
            product(result, value_book[head], size, panel, mass, no_bias, IDENTITY)
            scales = splat(1.0, PANEL) / sums if softmax else splat(1.0 / window, PANEL)
            for n in range(count):
                target, factor = (row + n) * width + head * size, lane(scales, n)
                for i in range(size):
                    store(out, target + i, load(result, i * PANEL + n, 1) * factor)


@jit
def attend_gathered(
    out: Any, queries: Any, first: int, layer: Layer, codes: Any, clock: Any, heads: Any, lanes: Any
) -> None:
    """The same for a layer whose pools are gathered from, one query at a time."""
    (events, width), window, (times, edges, bias) = out.shape, len(layer.lag_bias), clock
    start, length, chosen = np.empty(events, np.int32), np.empty(events, np.int32), np.empty(events, np.int64)
    for n in range(events):
        start[n], length[n], chosen[n] = max(0, first + n + 1 - window), min(window, first + n + 1), n
    spans = np.zeros((events, 1), np.int32), start, length, chosen, len(times)
    vectors.attend_vectors(
        out,
        take_rows(queries, chosen, (width // len(heads)) ** -0.5),
        layer.keys.vectors,
        layer.values.vectors,
        codes[0],
        codes[1],
        spans,
        layer.lag_bias,
        decode.gap_bias(times, spans, window, times[first:], edges, bias),
        not layer.hstu,
        heads,
        lanes,
    )
