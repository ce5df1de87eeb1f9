"""Awkward shapes that every kernel backend must get right, and the comparison with the reference."""

from dataclasses import replace

import torch

from ckv_kernels import ops
from ckv_kernels.layout import CodeSpec
from ckv_kernels.problems import random_problem

CASES = {
    "default": (CodeSpec(1, 256, 1), CodeSpec(2, 256, 0), 2, 64, True),
    "paper, silu": (CodeSpec(1, 256, 1), CodeSpec(1, 256, 1), 2, 64, False),
    "wide indices": (CodeSpec(2, 300, 3), CodeSpec(2, 2048, 2), 3, 6, True),
    "private only": (CodeSpec(0, 256, 2), CodeSpec(0, 256, 4), 3, 6, False),
    "six heads, split pool": (CodeSpec(1, 600, 0), CodeSpec(1, 600, 0), 6, 4, True),
    "one head": (CodeSpec(4, 256, 2), CodeSpec(4, 256, 2), 1, 8, False),
    "three small stages": (CodeSpec(3, 7, 2), CodeSpec(3, 7, 0), 2, 64, True),
}
LENGTHS = [0, 1, 15, 16, 17, 149, 150]


def problem(name, device="cpu"):
    keys, values, heads, head_size, softmax = CASES[name]
    return random_problem(
        keys,
        values,
        LENGTHS,
        heads=heads,
        head_size=head_size,
        window=150,
        page_size=16,
        softmax=softmax,
        event_bias=not softmax,
        device=device,
    )


def check_backend(name, backend, device="cpu"):
    case = problem(name, device)
    expected = case.attend_codes("torch")
    assert expected[1:].abs().amax((1, 2)).min() > 1e-4
    close = {"rtol": 1e-4, "atol": 1e-5 * expected.abs().max().item()}
    torch.testing.assert_close(case.attend_codes(backend), expected, **close)
    torch.testing.assert_close(case.attend_expanded(backend), expected, **close)

    arguments = case.query, *case.full_cache("torch"), case.spans, case.scoring
    expected = ops.attend_vectors(*arguments, "torch")
    torch.testing.assert_close(ops.attend_vectors(*arguments, backend), expected, **close)

    # Triton treats candidates as ordinary queries, and Numba compiles for each number of terms.
    crowds = [(0, 1), (3, 1), (5, 6)] if backend == "numba" else [(5, 1)]
    for row, copies in crowds if name in ("default", "paper, silu", "wide indices") else ():
        one, every = slice(row, row + 1), torch.full((copies * len(LENGTHS),), row, device=device)
        caches = case.query.repeat(copies, 1, 1), case.key_codes, case.value_codes, case.keys, case.values
        expected = ops.attend_codes(*caches, case.spans.take(every), case.scoring.take(every), "torch")
        found = ops.attend_candidates(*caches, case.spans.take(one), case.scoring.take(one), backend)
        torch.testing.assert_close(found, expected, **close)

    steep = replace(case, query=case.query * 100)
    expected = steep.attend_codes("torch")
    torch.testing.assert_close(steep.attend_codes(backend), expected, rtol=1e-3, atol=1e-3)
