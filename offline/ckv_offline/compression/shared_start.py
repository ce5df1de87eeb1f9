"""The keys' pool of a shared code, fitted by least squares to the code that the values chose."""

import torch
from torch import Tensor

from ckv_models.pool import Pool
from ckv_offline.tasks.next_item.activations import LayerSample

_SWEEPS = 4


@torch.no_grad()
def fit_shared_keys(
    keys: Pool, values: Pool, sample: LayerSample, catalogue: tuple[Tensor, Tensor] | None
) -> None:
    """`values` is already fitted. Each sweep moves every row by the mean error of the keys that use it.

    `catalogue` has a first layer's key and value for every item, so that rare items get rows too.
    """
    key, value = sample.key, sample.value
    if catalogue:
        key, value = torch.cat((key, catalogue[0])), torch.cat((value, catalogue[1]))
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
