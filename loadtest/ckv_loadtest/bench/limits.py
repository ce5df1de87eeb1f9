"""One core's limits: multiply-adds in float32 and in bytes, and reads from its cache and from memory."""

from functools import partial
from typing import Any

import numpy as np
import torch

from ckv_kernels.cpu.integers import add_products, as_floats, start_sums
from ckv_kernels.cpu.linear import PANEL, aligned
from ckv_kernels.cpu.simd import at, jit, load, splat, total
from ckv_loadtest.bench.harness import Options, time_side_by_side

_PAIR, _ROUNDS = 2 * PANEL, 100_000
_LANES = 3 * _PAIR  # Twelve registers keep the multipliers busy.
_CACHED_BYTES, _UNCACHED_BYTES = 4 << 20, 512 << 20


@jit
def _floats(values: Any) -> float:
    a, b, c = load(values, 0, _PAIR), load(values, _PAIR, _PAIR), load(values, 2 * _PAIR, _PAIR)
    for n in range(_ROUNDS):
        factor = at(values, n & 7)
        a, b, c = a * factor + factor, b * factor + factor, c * factor + factor
    return total(a + b + c)


@jit
def _bytes(levels: Any, quads: Any) -> float:
    a = b = c = d = start_sums(quads[0], PANEL)
    for n in range(_ROUNDS):
        place = (n & 63) * 4 * PANEL
        a, b = add_products(a, levels, place, quads[0]), add_products(b, levels, place, quads[1])
        c, d = add_products(c, levels, place, quads[2]), add_products(d, levels, place, quads[3])
    return total(as_floats(a) + as_floats(b) + as_floats(c) + as_floats(d))


@jit
def _read(values: Any) -> float:
    sums = splat(0.0, 64)
    for n in range(0, len(values), 64):
        sums += load(values, n, 64)
    return total(sums)


def run(options: Options) -> dict[str, Any]:
    """Each figure is in billions a second."""
    levels, quads = aligned(np.ones(256 * PANEL, np.uint8)), np.arange(4, dtype=np.int32)
    sizes = {"cache_bytes": _CACHED_BYTES, "memory_bytes": _UNCACHED_BYTES}
    calls = {
        "float_multiply_adds": partial(_floats, np.full(_LANES, 0.5, np.float32)),
        "byte_multiply_adds": partial(_bytes, levels, quads),
        **{name: partial(_read, np.ones(size // 4, np.float32)) for name, size in sizes.items()},
    }
    counts = {"float_multiply_adds": _LANES * _ROUNDS, "byte_multiply_adds": 16 * PANEL * _ROUNDS, **sizes}
    timings = time_side_by_side(calls, counts, options.seconds, torch.device("cpu"))
    return {name: 1e-3 / timing["median_us"] for name, timing in timings.items()}
