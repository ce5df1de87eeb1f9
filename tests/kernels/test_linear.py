import numba
import numpy as np
import pytest

from ckv_kernels.cpu.linear import ACCUMULATE, IDENTITY, RELU, SILU, multiply_into, pack


@numba.njit
def reads_half(linear):
    return len(linear.half) > 0


@pytest.mark.parametrize("narrow", [False, True])
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"), [(1, 1, 1), (2, 7, 33), (3, 64, 257), (17, 5, 64), (139, 33, 40)]
)
def test_products_match_numpy_at_ragged_sizes_and_use_fp16_only_when_it_is_exact(
    rows, inputs, outputs, narrow
):
    rng = np.random.default_rng(0)
    x, weights, bias = (
        rng.standard_normal(s, np.float32) for s in ((rows, inputs), (outputs, inputs), outputs)
    )
    if narrow:
        weights = weights.astype(np.float16).astype(np.float32)
    linear = pack(weights, bias)
    assert reads_half(linear) == narrow
    y = x.astype(float) @ weights.T + bias
    for mode, expected in {
        IDENTITY: y,
        RELU: np.maximum(y, 0),
        SILU: y / (1 + np.exp(-y)),
        ACCUMULATE: y + 1,
    }.items():
        out = np.ones((rows + 1, outputs), np.float32)
        multiply_into(out[:-1], x, rows, linear, mode)
        np.testing.assert_allclose(out[:-1], expected, rtol=1e-5, atol=1e-5)
        assert (out[-1] == 1).all()
