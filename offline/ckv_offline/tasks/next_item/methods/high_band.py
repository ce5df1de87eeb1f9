"""A loss on the quickest changes along a history, which compression may smooth away. After RetMAE."""

import math

import torch
from torch import Tensor

from ckv_offline.tasks.next_item.methods.term import LossTerm, Pass

_RUN = 16
_BANDS = 4


def band_errors(student: Tensor, teacher: Tensor, real: Tensor) -> Tensor:
    """The error's energy over the teacher's, in four bands of a cosine transform, slowest first.

    Features are [batch, n, width]. They are cut into runs of 16 events, and a run with padding is left out.
    """
    length = real.shape[1] // _RUN * _RUN
    whole = real[:, :length].unflatten(1, (length // _RUN, _RUN)).all(2)
    error, exact = (
        band_energy(x[:, :length].unflatten(1, (length // _RUN, _RUN))[whole])
        for x in (student - teacher, teacher)
    )
    return error / (exact + 1e-6)


def band_energy(runs: Tensor) -> Tensor:
    """Of [runs, 16, width] features. Unlike the study's, it has a gradient, and keeps the mean."""
    steps = torch.arange(_RUN, device=runs.device, dtype=runs.dtype)
    waves = torch.cos(math.pi / _RUN * steps[:, None] * (steps + 0.5))
    transform = waves / waves.norm(dim=1, keepdim=True)
    return (transform @ runs).square().sum((0, 2)).view(_BANDS, -1).sum(1)


class HighBandTerm(LossTerm):
    def forward(self, seen: Pass) -> Tensor:
        return torch.stack([band_errors(*pair, seen.batch.real)[-1] for pair in seen.attended]).mean()
