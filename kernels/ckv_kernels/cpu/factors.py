"""Softmax on codes with no exponential for each event, for a panel of queries.

A score is a sum of table entries, so its exponential is a product of theirs. Each factor is taken relative
to its own largest, which may put every weight far below one. The caller then needs the plain way.
"""

from typing import Any

import numpy as np

from ckv_kernels.cpu.integers import at_least, bit_count
from ckv_kernels.cpu.linear import PANEL
from ckv_kernels.cpu.simd import aligned_floats, at, exp, inner, leaf, load, maximum, splat, store

LIFT = np.float32(np.exp(38))  # The largest bias factor. It keeps small products clear of denormals.
_LEAST_SUM = LIFT * np.float32(np.exp(-18))  # Above this, `exp`'s floor of e⁻⁴⁰ changes nothing.
_AMOUNTS = 256  # That a private value can have.


@inner
def prepare(rows: Any, amounts: Any, spec: Any, length: int, softmax: bool) -> tuple[Any, Any]:
    """Scratch for the factors, and each term's offset in it. Both are empty if `length` is too short."""
    stages, pool_size, _, private = spec
    entries, terms = stages * pool_size + private * _AMOUNTS, stages + private
    pays = softmax and length >= 2 * entries
    offsets = rows[: len(rows) * pays].copy()
    for value in range(private):
        for term in range(stages + value, len(offsets), terms):
            offsets[term] = (stages * pool_size + value * _AMOUNTS + 128 + int(amounts[term])) * PANEL
    return aligned_floats(entries * PANEL * pays), offsets


@leaf
def fill(factors: Any, table: Any, spec: Any) -> None:
    stages, pool_size, _, private = spec
    for first in range(0, stages * pool_size * PANEL, pool_size * PANEL):
        peaks = load(table, first, PANEL)
        for row in range(first, first + pool_size * PANEL, PANEL):
            peaks = maximum(peaks, load(table, row, PANEL))
        for row in range(first, first + pool_size * PANEL, PANEL):
            store(factors, row, exp(load(table, row, PANEL) - peaks))
    for value in range(private):
        slope = load(table, (stages * pool_size + value) * PANEL, PANEL)
        peaks, first = maximum(slope, slope * -1.0) * 128.0, stages * pool_size + value * _AMOUNTS
        for amount in range(_AMOUNTS):
            store(factors, (first + amount) * PANEL, exp(slope * (amount - 128) - peaks))


@leaf
def weigh(mass: Any, length: int, factors: Any, keys: Any, values: Any, bias: Any, lag: int) -> Any:
    """Returns the weights' sums. `keys` are offsets and terms, and `values` are rows, amounts and terms.

    With a `lag`, the queries' bias factors for the oldest event start there, and move down by one for each
    later event. With −1, they all have `bias[t]`.
    """
    (offsets, key_terms), (rows, amounts, terms) = keys, values
    sums = splat(0.0, PANEL)
    for entry in range(mass.shape[2]):
        store(mass, entry * PANEL, sums)
    for t in range(length):
        weight = splat(at(bias, t), PANEL) if lag < 0 else load(bias, lag - t, PANEL)
        for i in range(len(key_terms)):
            weight *= load(factors, at(offsets, t * len(key_terms) + i), PANEL)
        sums += weight
        for i in range(len(terms)):
            row = at(rows, t * len(terms) + i)
            store(mass, row, weight * at(amounts, t * len(terms) + i) + load(mass, row, PANEL))
    return sums


@leaf
def holds_up(sums: Any, queries: int) -> bool:
    return bit_count(at_least(sums, splat(_LEAST_SUM, PANEL)) & (1 << queries) - 1) == queries
