"""One code for both K and V.

They are two projections of the same vector, so the indices that describe V also say much about K.

K's own pool starts from a least-squares fit. A query does as many look-ups as it would with separate codes.
"""

import torch.nn.functional as F
from torch import Tensor

from ckv_models.pool import Pool


def shared_round_trip(keys: Pool, values: Pool, value: Tensor) -> tuple[Tensor, Tensor]:
    """The key and the value that `value`'s code stands for, differentiable in both pools."""
    indices, _, private = values.parts(value)
    return _restored(keys, indices, private).view_as(value), _restored(values, indices, private).view_as(
        value
    )


def _restored(pool: Pool, indices: Tensor, private: Tensor) -> Tensor:
    rows = (F.embedding(index, stage) for index, stage in zip(indices.T, pool.rows, strict=True))
    return sum(rows, (private * pool.step) @ pool.basis)
