"""Checks the kernels whose vectors depend on the CPU. It needs only NumPy and Numba, so an emulator will do.

With `wide` they take AVX-512's shapes, whatever the CPU. With `assembly` one is only compiled, and printed.
"""

import sys

import numpy as np
from llvmlite import binding
from numba import njit

if "wide" in sys.argv:
    features = binding.get_host_cpu_features
    binding.get_host_cpu_features = lambda: {"avx512f": True}
    import ckv_kernels.cpu.simd  # noqa: F401

    binding.get_host_cpu_features = features

from ckv_kernels.cpu.integers import add_products, as_floats, at_least, start_sums
from ckv_kernels.cpu.linear import IDENTITY, PANEL, multiply_into, pack
from ckv_kernels.cpu.screen import item_table
from ckv_kernels.cpu.search import search
from ckv_kernels.cpu.simd import splat


def products(levels, quad):
    return at_least(as_floats(add_products(start_sums(quad, PANEL), levels, 0, quad)), splat(1.0, PANEL))


if "assembly" in sys.argv:
    print(*njit("int64(uint8[::1], int32)")(products).inspect_asm().values())
    sys.exit()

rng = np.random.default_rng(0)
vectors, queries = (rng.normal(size=(rows, 70)).astype(np.float16).astype(np.float32) for rows in (3001, 15))
exact, found = queries.astype(float) @ vectors.T, np.empty((15, 3001), np.float32)
multiply_into(found, queries, 15, pack(vectors), IDENTITY)
np.testing.assert_allclose(found, exact, atol=1e-4)

seen = np.arange(0, 3001, 3, dtype=np.int32)
requests = np.array([[20, 0, len(seen), 0, 0, -1, -1, 0, 0]] * 15)
items, _, _ = search(item_table(vectors), queries, requests, seen, np.empty((0, 2), int), np.empty(0, "f"))
exact[:, seen] = -np.inf
assert items.tolist() == np.argsort(-exact)[:, :20].ravel().tolist()
print("right, with panels of", PANEL)
