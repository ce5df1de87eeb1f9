"""The keys' pool of a shared code, fitted by least squares to the code that the values chose."""

import torch
from torch import Tensor

from ckv_models.pool import Pool

_SWEEPS = 4


@torch.no_grad()
def fit_shared_keys(keys: Pool, values: Pool, key: Tensor, value: Tensor) -> None:
    """`values` is already fitted. Each sweep moves every row by the mean error of the keys that use it."""
    indices, _, private = values.parts(value)
    residual = key.clone()
    keys.rows.zero_()
    for _ in range(_SWEEPS if keys.spec.stages > 1 else 1):
        for rows, index in zip(keys.rows, indices.T, strict=True):
            counts = torch.bincount(index, minlength=len(rows)).clamp(min=1)
            change = torch.zeros_like(rows).index_add_(0, index, residual) / counts[:, None]
            rows += change
            residual -= change[index]
    keys.step.copy_(values.step)
    if keys.spec.private:
        amounts = private * keys.step
        ridge = 1e-3 * len(amounts) * keys.step.square().diag()
        keys.basis.copy_(torch.linalg.solve(amounts.T @ amounts + ridge, amounts.T @ residual))
