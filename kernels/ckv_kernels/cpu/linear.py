"""Matrix products for a decode step: few rows, against weights that were packed once.

A BLAS call repacks the weights every time and reads them in fp32, which is most of its cost at these
sizes. Here weights lie in column panels, in fp16 whenever that loses nothing, and the bias, activation
and residual are applied while a tile is still in registers.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckv_kernels.cpu.record import Record
from ckv_kernels.cpu.simd import (
    WIDE_REGISTERS,
    at,
    exp,
    jit,
    lane,
    leaf,
    load,
    maximum,
    prefetch,
    splat,
    store,
)

Floats = NDArray[np.float32]

# Not Python ints, each of which Numba would treat as a type of its own and compile for.
IDENTITY, RELU, SILU, ACCUMULATE = np.arange(4)

# A tile is some rows of one panel, and must fit in the vector registers.
PANEL, _TILE = (32, 8) if WIDE_REGISTERS else (16, 6)
_ROWS_AT_ONCE = 144  # Whole tiles.
_AHEAD = 2048  # Weights to prefetch ahead.


@leaf
def _finish(out: Any, offset: int, columns: int, sums: Any, mode: int) -> None:
    if mode == RELU:
        sums = maximum(sums, 0.0)
    elif mode == SILU:
        sums = sums / (exp(sums * -1.0) + 1.0)
    if columns >= PANEL:
        store(out, offset, sums + load(out, offset, PANEL) if mode == ACCUMULATE else sums)
        return
    for i in range(columns):
        value = splat(lane(sums, i), 1)
        store(out, offset + i, value + load(out, offset + i, 1) if mode == ACCUMULATE else value)


@leaf
def _tile(
    x: Any, first: int, stride: int, last: int, weights: Any, panel: int, bias: Any, ahead: int, share: int
) -> Any:
    """Rows past `last` repeat it, and the caller drops them."""
    x0, x1 = first, min(first + stride, last)
    x2, x3 = min(first + 2 * stride, last), min(first + 3 * stride, last)
    x4, x5 = min(first + 4 * stride, last), min(first + 5 * stride, last)
    x6, x7 = min(first + 6 * stride, last), min(first + 7 * stride, last)
    s0 = s1 = s2 = s3 = s4 = s5 = s6 = s7 = bias
    depth = weights.shape[2]
    for k in range(depth):
        prefetch(weights, ahead + k * share)
        w = load(weights, panel + k * PANEL, PANEL)
        s0 += w * at(x, x0 + k)
        s1 += w * at(x, x1 + k)
        s2 += w * at(x, x2 + k)
        s3 += w * at(x, x3 + k)
        s4 += w * at(x, x4 + k)
        s5 += w * at(x, x5 + k)
        if _TILE > 6:
            s6 += w * at(x, x6 + k)
            s7 += w * at(x, x7 + k)
    return s0, s1, s2, s3, s4, s5, s6, s7


@leaf
def _one_row(x: Any, first: int, weights: Any, panel: int, bias: Any) -> Any:
    """Four running sums, so that each multiply-add need not wait for the one before."""
    depth = weights.shape[2]
    s0 = bias
    s1 = s2 = s3 = splat(0.0, PANEL)
    for k in range(0, depth - 3, 4):
        for line in range(0, 4 * PANEL, 64 // weights.itemsize):
            prefetch(weights, panel + k * PANEL + line + _AHEAD)
        s0 += load(weights, panel + k * PANEL, PANEL) * at(x, first + k)
        s1 += load(weights, panel + (k + 1) * PANEL, PANEL) * at(x, first + k + 1)
        s2 += load(weights, panel + (k + 2) * PANEL, PANEL) * at(x, first + k + 2)
        s3 += load(weights, panel + (k + 3) * PANEL, PANEL) * at(x, first + k + 3)
    for k in range(depth - depth % 4, depth):
        s0 += load(weights, panel + k * PANEL, PANEL) * at(x, first + k)
    return (s0 + s1) + (s2 + s3)


@leaf
def _group_stride(matrix: Any, rows: int, columns: int) -> int:
    """Groups lie side by side, or one below another, or all share the one that there is."""
    return columns if matrix.shape[1] > columns else rows * columns if len(matrix) > rows else 0


@leaf
def product(out: Any, x: Any, rows: int, columns: int, weights: Any, bias: Any, mode: int) -> None:
    groups, depth, x_stride, out_stride = len(weights), weights.shape[2], x.shape[1], out.shape[1]
    for block in range(
        0, rows, _ROWS_AT_ONCE
    ):  # These rows stay in the cache while every panel passes over them.
        end = min(block + _ROWS_AT_ONCE, rows)
        share = -(-PANEL // -(-(end - block) // _TILE))  # Each tile prefetches its share of the next panel.
        for group in range(groups):
            x_start, out_start = (
                group * _group_stride(x, rows, depth),
                group * _group_stride(out, rows, columns),
            )
            for column in range(0, columns, PANEL):
                panel = (group * weights.shape[1] * PANEL + column) * depth
                start, row = load(bias, group * bias.shape[1] + column, PANEL), block
                while row < end:
                    first, target = x_start + row * x_stride, out_start + row * out_stride + column
                    if end - row < 3:
                        sums = _one_row(x, first, weights, panel, start)
                        _finish(out, target, columns - column, sums, mode)
                        row += 1
                        continue
                    last, ahead = (
                        x_start + (end - 1) * x_stride,
                        (PANEL + (row - block) // _TILE * share) * depth,
                    )
                    tile = _tile(x, first, x_stride, last, weights, panel, start, panel + ahead, share)
                    for i in range(min(_TILE, end - row)):
                        _finish(out, target + i * out_stride, columns - column, tile[i], mode)
                    row += _TILE


class Linear(Record):
    """x · weightsᵀ + bias. Of `half` and `single`, one holds the panels and the other is empty."""

    half: NDArray[np.int16]  # [groups, panels, inputs, panel]
    single: Floats
    bias: Floats  # [groups, panels × panel]
    outputs: int


def pack(weights: NDArray[np.floating], bias: NDArray[np.floating] | None = None) -> Linear:
    """Takes [outputs, inputs] weights, or a stack of them: one for each group."""
    weights = weights.astype(np.float32).reshape(-1, *weights.shape[-2:])
    groups, outputs, inputs = weights.shape
    padded = np.pad(weights, ((0, 0), (0, -outputs % PANEL), (0, 0)))
    single = padded.reshape(groups, -1, PANEL, inputs).swapaxes(2, 3)
    biases = np.zeros(padded.shape[:2], np.float32)
    biases[:, :outputs] = 0 if bias is None else bias
    return Linear(*half_or_single(single), biases, outputs)


def half_or_single(single: Floats) -> tuple[NDArray[np.int16], Floats]:
    """A copy in fp16 if that loses nothing, or else in fp32. The other has no rows."""
    with np.errstate(over="ignore"):
        half = single.astype(np.float16)
    half, single = (half, single[:0]) if (half == single).all() else (half[:0], single)
    return aligned(half.view(np.int16)), aligned(single)


def aligned(array: NDArray[Any]) -> NDArray[Any]:
    """A copy that starts on a cache line, so that no vector load straddles two."""
    raw = np.empty(array.nbytes + 64, np.uint8)
    copy = raw[-raw.ctypes.data % 64 :][: array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


@jit
def multiply_into(out: Any, x: Any, rows: int, linear: Linear, mode: int) -> None:
    """Both are contiguous matrices, with `rows` rows for each group."""
    if len(linear.half):
        product(out, x, rows, linear.outputs, linear.half, linear.bias, mode)
    else:
        product(out, x, rows, linear.outputs, linear.single, linear.bias, mode)
