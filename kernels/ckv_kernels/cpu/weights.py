"""From biases to attention weights, for one query. Shared by the code and full-cache kernels.

Scores interleave the heads, as [event, head], and `heads` is a vector length (see `simd`). Kernels take
`spans` as (pages, start, length, which of those spans each query has, page size).
"""

from typing import Any

import numpy as np

from ckv_kernels.cpu.simd import aligned_floats, at, exp, inner, leaf, load, maximum, splat, store, widen

_PADDING = 64  # Events of slack after the scores, so that wide loops need no remainder.
_NO_EVENT = np.float32(-1e30)


@inner
def score_buffers(window: int, heads: Any) -> tuple[Any, Any]:
    """Scratch for the scores, and for each head's scale."""
    return aligned_floats((window + _PADDING) * len(heads)), aligned_floats(_PADDING * len(heads))


@leaf
def start_scores(scores: Any, first: int, length: int, lag_bias: Any, event_bias: Any, heads: Any) -> None:
    """Sets the scores from event `first` on to their biases. An empty `event_bias` means none."""
    size, skipped = len(heads), len(lag_bias) - length
    if len(event_bias):
        for t in range(first, length):
            store(scores, t * size, load(lag_bias, (skipped + t) * size, heads) + at(event_bias, skipped + t))
    else:
        for i in range(first * size, length * size):
            scores[np.uint64(i)] = at(lag_bias, skipped * size + i)
    for i in range(length * size, (length + _PADDING) * size):
        scores[np.uint64(i)] = _NO_EVENT


@leaf
def activate(scores: Any, scale: Any, length: int, softmax: bool, window: int, heads: Any) -> None:
    """Turns scores into weights in place, all but a factor for each head, which goes in `scale`."""
    size, wide = len(heads), widen(heads)
    if not softmax:
        for i in range(0, length * size, len(wide)):
            x = load(scores, i, wide)
            store(scores, i, x / (exp(x * -1.0) + 1.0))
        store(scale, 0, splat(1.0 / window, heads))
        return

    peaks = splat(_NO_EVENT, wide)
    for i in range(0, length * size, len(wide)):
        peaks = maximum(peaks, load(scores, i, wide))
    store(scale, 0, peaks)
    peak = load(scale, 0, heads)
    for i in range(size, len(wide), size):
        peak = maximum(peak, load(scale, i, heads))
    for i in range(0, len(wide), size):
        store(scale, i, peak)

    peaks, sums = load(scale, 0, wide), splat(0.0, wide)
    for i in range(0, length * size, len(wide)):
        weights = exp(load(scores, i, wide) - peaks)
        store(scores, i, weights)
        sums += weights
    store(scale, 0, sums)
    summed = splat(1e-30, heads)  # Not zero, for a span with no events.
    for i in range(0, len(wide), size):
        summed += load(scale, i, heads)
    store(scale, 0, splat(1.0, heads) / summed)
