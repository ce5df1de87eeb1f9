"""A whole decode step in one call, which never returns to Python or takes the GIL between layers.

Numba needs every layer to have one type, so the parts that a layer does not use are empty arrays.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ckv_kernels.cpu import codes, decode, vectors
from ckv_kernels.cpu.linear import ACCUMULATE, IDENTITY, RELU, SILU, Floats, Linear, multiply_into
from ckv_kernels.cpu.record import Record
from ckv_kernels.cpu.simd import at, inner, jit


class Norm(NamedTuple):
    gain: Floats
    shift: Floats
    epsilon: float


class Side(Record):
    """How a layer keeps its keys, or its values."""

    vectors: NDArray[np.int16]  # The full cache's arena, or a pool's rows if they are gathered.
    codes: NDArray[np.uint8]
    spec: tuple[int, int, int, int]
    reader: Linear  # With `overlaps`, what `decode.write_codes` needs.
    overlaps: Floats
    by_item: NDArray[np.uint8]  # A first layer's codes depend on the item alone, so they are looked up.
    book: Linear  # For each head: from a query to its table, or from mass to its output.


class Layer(Record):
    hstu: bool
    norm: Norm
    projection: Linear  # Query, key, value and gate, or the query alone if the readers take the input.
    keys: Side
    values: Side
    lag_bias: Floats
    time_bias: Floats
    output: Linear
    second_norm: Norm
    up: Linear
    down: Linear


class Model(Record):
    embedding: Floats
    type_vectors: Floats  # Already scaled. No rows for a model without event types.
    norm: Norm
    times: NDArray[np.int32]  # The arena's.
    bucket_edges: NDArray[np.int64]
    page_size: int


@inner
def multiply(x: Any, linear: Linear, mode: int) -> Any:
    """The groups' results, one below another."""
    out = np.empty((len(linear.bias) * len(x), linear.outputs), np.float32)
    multiply_into(out, x, len(x), linear, mode)
    return out


@inner
def take_rows(matrix: Any, chosen: Any, factor: float) -> Any:
    out = np.empty((len(chosen), matrix.shape[1]), np.float32)
    for n in range(len(chosen)):
        for i in range(matrix.shape[1]):
            out[n, i] = at(matrix, chosen[n] * matrix.shape[1] + i) * np.float32(factor)
    return out


@jit
def step(
    model: Model,
    layers: Any,
    events: Any,
    slots: Any,
    pages: Any,
    start: Any,
    length: Any,
    newest: Any,
    times: Any,
    request_times: Any,
    heads: Any,
    lanes: Any,
) -> Any:
    """Stores each token's codes, and returns the outputs of the `newest` tokens.

    `heads` and `lanes` are vector lengths: the number of heads, and a divisor of the head size.
    Numba optimises a function again inside each of its callers, so a deeper tree of calls than this
    one takes several times as long to compile.
    """
    tokens, (known, width) = len(events), model.embedding.shape
    asked, items = np.empty(tokens, np.int64), np.empty(tokens, np.int64)
    for n in range(tokens):
        if not 0 <= events[n] < known * max(1, len(model.type_vectors)):
            raise IndexError("no such item")
        asked[n], items[n] = n, events[n] % known
    for n in range(len(times)):
        model.times[slots[n]] = times[n]
    hidden = take_rows(model.embedding, items, width**0.5)
    for number in range(len(layers)):
        layer = layers[number]
        keys, values = layer.keys, layer.values
        normed = decode.layer_norm(hidden, layer.norm)
        parts = multiply(normed, layer.projection, SILU if layer.hstu else IDENTITY)

        for part in range(1, 3):
            side = keys if part == 1 else values
            source = parts[part * tokens : (part + 1) * tokens] if len(parts) > tokens else normed
            if not len(side.codes):
                decode.store_half(side.vectors, slots, source, lanes)
            elif len(side.by_item):
                decode.copy_codes(side.codes, slots, side.by_item, items)
            else:
                decode.write_codes(
                    side.codes, slots, multiply(source, side.reader, IDENTITY), side.overlaps, side.spec
                )

        if number == 0 and len(model.type_vectors):
            for n in range(tokens):
                for i in range(width):
                    hidden[n, i] += at(model.type_vectors, events[n] // known * width + i)
        if number == len(layers) - 1:  # Nothing stores this layer's output, so only the queries go on.
            hidden, asked, times = take_rows(hidden, newest, 1.0), newest, request_times
        rows, lags, softmax = len(asked), layer.lag_bias, not layer.hstu
        own_start, own_length = np.empty_like(start), np.empty_like(length)
        for n in range(tokens):  # The layer's window may be shorter than the longest.
            own_length[n] = min(length[n], len(lags))
            own_start[n] = start[n] + length[n] - own_length[n]
        spans = pages, own_start, own_length, asked, model.page_size
        bias = decode.gap_bias(model.times, spans, len(lags), times, model.bucket_edges, layer.time_bias)
        query = take_rows(parts, asked, (width // len(heads)) ** -0.5)
        out = np.empty((rows, width), np.float32)
        if len(keys.vectors):
            vectors.attend_vectors(
                out,
                query,
                keys.vectors,
                values.vectors,
                keys.codes,
                values.codes,
                spans,
                lags,
                bias,
                softmax,
                heads,
                lanes,
            )
        else:
            table = multiply(query, keys.book, IDENTITY)
            mass = np.empty((len(table), values.spec[0] * values.spec[1] + values.spec[3]), np.float32)
            codes.weigh_entries(
                mass,
                table,
                keys.codes,
                values.codes,
                keys.spec,
                values.spec,
                spans,
                lags,
                bias,
                softmax,
                heads,
            )
            multiply_into(out, mass, rows, values.book, IDENTITY)

        if layer.hstu:
            out = decode.layer_norm(out, layer.second_norm)
            for n in range(rows):
                for i in range(width):
                    out[n, i] *= at(parts, (3 * tokens + asked[n]) * width + i)
        multiply_into(hidden, out, rows, layer.output, ACCUMULATE)
        if not layer.hstu:
            out = multiply(decode.layer_norm(hidden, layer.second_norm), layer.up, RELU)
            multiply_into(hidden, out, rows, layer.down, ACCUMULATE)
    return decode.layer_norm(hidden, model.norm)
