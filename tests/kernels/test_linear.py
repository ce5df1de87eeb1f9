import numpy as np
import pytest
import torch

from ckv_kernels.cpu.linear import RELU, SILU, Linear


@pytest.mark.parametrize("narrow", [False, True])
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"), [(1, 1, 1), (2, 7, 33), (3, 64, 257), (17, 5, 64), (139, 33, 40)]
)
def test_products_match_numpy_at_ragged_sizes(rows, inputs, outputs, narrow):
    rng = np.random.default_rng(0)
    x, weights, bias = (
        rng.standard_normal(s, np.float32) for s in ((rows, inputs), (outputs, inputs), outputs)
    )
    if narrow:
        weights = weights.astype(np.float16).astype(np.float32)
    linear, expected = Linear(weights, bias), x.astype(float) @ weights.T + bias
    close = {"rtol": 1e-5, "atol": 1e-5}
    np.testing.assert_allclose(linear(x), expected, **close)
    np.testing.assert_allclose(linear(x, RELU), np.maximum(expected, 0), **close)
    np.testing.assert_allclose(linear(x, SILU), torch.nn.functional.silu(torch.from_numpy(expected)), **close)

    framed = np.ones((rows + 1, outputs + 1), np.float32)
    linear.add_to(framed[:-1, :-1], x)
    np.testing.assert_allclose(framed[:-1, :-1], expected + 1, **close)
    assert (framed[-1] == 1).all() and (framed[:, -1] == 1).all()


def test_weights_are_halved_only_when_that_loses_nothing():
    weights = np.full((32, 4), 0.5, np.float32)
    assert Linear(weights).nbytes == weights.nbytes // 2
    assert Linear(weights + 1e-6).nbytes == weights.nbytes
