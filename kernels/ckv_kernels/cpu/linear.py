"""Matrix products for a decode step: few rows, against weights that were packed once.

A BLAS call repacks the weights every time and reads them in fp32, which is most of its cost at these
sizes. Here weights lie in column panels, in fp16 whenever that loses nothing, and the bias, activation
and residual are applied while a tile is still in registers.
"""

from typing import Any

import numpy as np
from llvmlite import binding
from numba import njit, types
from numpy.typing import NDArray

from ckv_kernels.cpu.simd import JIT_OPTIONS, at, exp, jit, load, maximum, prefetch, splat, store

Floats = NDArray[np.float32]

IDENTITY, RELU, SILU, ACCUMULATE = range(4)

# A tile is eight rows of one panel, and must fit in the vector registers.
_PANEL = 32 if binding.get_host_cpu_features().get("avx512f") else 8
_AHEAD = 2048  # Weights to prefetch ahead.
_STRIDED = types.Array(types.float32, 3, "A")
_SIGNATURES = [
    types.void(_STRIDED, _STRIDED, types.Array(stored, 4, "C"), types.float32[:, ::1], types.intp)
    for stored in (types.float32, types.int16)
]


@jit
def _finish(out: Any, offset: int, columns: int, sums: Any, mode: int, scratch: Any) -> None:
    if mode == RELU:
        sums = maximum(sums, 0.0)
    elif mode == SILU:
        sums = sums / (exp(sums * -1.0) + 1.0)
    if columns >= _PANEL:
        store(out, offset, sums + load(out, offset, _PANEL) if mode == ACCUMULATE else sums)
        return
    store(scratch, 0, sums)
    for i in range(columns):
        value = load(scratch, i, 1)
        store(out, offset + i, value + load(out, offset + i, 1) if mode == ACCUMULATE else value)


@jit
def _eight_rows(x: Any, first: int, stride: int, last: int, weights: Any, panel: int, bias: Any) -> Any:
    """Rows past `last` repeat it, and the caller drops them."""
    x0, x1, x2, x3 = (
        first,
        min(first + stride, last),
        min(first + 2 * stride, last),
        min(first + 3 * stride, last),
    )
    x4, x5 = min(first + 4 * stride, last), min(first + 5 * stride, last)
    x6, x7 = min(first + 6 * stride, last), min(first + 7 * stride, last)
    s0 = s1 = s2 = s3 = s4 = s5 = s6 = s7 = bias
    depth = weights.shape[2]
    for k in range(depth):
        prefetch(weights, panel + (depth + k) * _PANEL)
        w = load(weights, panel + k * _PANEL, _PANEL)
        s0 += w * at(x, x0 + k)
        s1 += w * at(x, x1 + k)
        s2 += w * at(x, x2 + k)
        s3 += w * at(x, x3 + k)
        s4 += w * at(x, x4 + k)
        s5 += w * at(x, x5 + k)
        s6 += w * at(x, x6 + k)
        s7 += w * at(x, x7 + k)
    return s0, s1, s2, s3, s4, s5, s6, s7


@jit
def _one_row(x: Any, first: int, weights: Any, panel: int, bias: Any) -> Any:
    """Two running sums, so that each multiply-add need not wait for the one before."""
    depth = weights.shape[2]
    even, odd = bias, splat(0.0, _PANEL)
    for k in range(0, depth - 1, 2):
        prefetch(weights, panel + k * _PANEL + _AHEAD)
        prefetch(weights, panel + (k + 1) * _PANEL + _AHEAD)
        even += load(weights, panel + k * _PANEL, _PANEL) * at(x, first + k)
        odd += load(weights, panel + (k + 1) * _PANEL, _PANEL) * at(x, first + k + 1)
    if depth % 2:
        even += load(weights, panel + (depth - 1) * _PANEL, _PANEL) * at(x, first + depth - 1)
    return even + odd


@njit(_SIGNATURES, **JIT_OPTIONS)
def _product(out: Any, x: Any, weights: Any, bias: Any, mode: int) -> None:
    groups, rows, columns = out.shape
    x_stride, out_stride = x.strides[1] // 4, out.strides[1] // 4
    scratch = np.empty(_PANEL, np.float32)
    for block in range(0, rows, 128):  # These rows stay in the cache while every panel passes over them.
        end = min(block + 128, rows)
        for group in range(groups):
            x_start, out_start = group % len(x) * (x.strides[0] // 4), group * (out.strides[0] // 4)
            for column in range(0, columns, _PANEL):
                panel = (group * weights.shape[1] * _PANEL + column) * weights.shape[2]
                start, row = load(bias, group * bias.shape[1] + column, _PANEL), block
                while row < end:
                    first, target = x_start + row * x_stride, out_start + row * out_stride + column
                    if end - row < 3:
                        sums = _one_row(x, first, weights, panel, start)
                        _finish(out, target, columns - column, sums, mode, scratch)
                        row += 1
                        continue
                    tile = _eight_rows(
                        x, first, x_stride, x_start + (end - 1) * x_stride, weights, panel, start
                    )
                    for i in range(min(8, end - row)):
                        _finish(out, target + i * out_stride, columns - column, tile[i], mode, scratch)
                    row += 8


def _aligned(array: NDArray[Any]) -> NDArray[Any]:
    """A copy that starts on a cache line, so that no vector load straddles two."""
    raw = np.empty(array.nbytes + 64, np.uint8)
    copy = raw[-raw.ctypes.data % 64 :][: array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


class Linear:
    """x · weightsᵀ + bias, for [outputs, inputs] weights, or for a stack of them: one for each group."""

    def __init__(self, weights: Floats, bias: Floats | None = None) -> None:
        weights = weights.reshape(-1, *weights.shape[-2:])
        groups, self.outputs, self._inputs = weights.shape
        padding = -self.outputs % _PANEL
        padded = np.pad(weights, ((0, 0), (0, padding), (0, 0)))
        panels = padded.reshape(groups, -1, _PANEL, self._inputs).swapaxes(2, 3)
        with np.errstate(over="ignore"):
            narrow = panels.astype(np.float16)
        self._weights = _aligned(narrow.view(np.int16) if (narrow == panels).all() else panels)
        self._bias = np.zeros(padded.shape[:2], np.float32)
        self._bias[:, : self.outputs] = 0 if bias is None else bias

    @property
    def nbytes(self) -> int:
        return self._weights.nbytes

    def __call__(self, x: Floats, mode: int = IDENTITY) -> Floats:
        out = np.empty((len(x), self.outputs), np.float32)
        self.into(out[None], x[None], mode)
        return out

    def add_to(self, out: Floats, x: Floats) -> None:
        self.into(out[None], x[None], ACCUMULATE)

    def into(self, out: Floats, x: Floats, mode: int = IDENTITY) -> None:
        """Both are [groups, rows, columns], contiguous in the last axis. One group of `x` serves all."""
        if x.shape[2] != self._inputs or out.shape != (len(self._weights), x.shape[1], self.outputs):
            raise ValueError(f"cannot multiply {x.shape} into {out.shape} with these weights")
        _product(out, x, self._weights, self._bias, mode)
