"""Distilling how events relate to each other, and not only what is predicted. After iREPA."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ckv_models.sequence import SequenceModel
from ckv_offline.tasks.next_item.methods.term import LossTerm, Pass

_MEAN_SHARE = 0.6
_TAPS = 3


def moments(features: Tensor, real: Tensor, mean_share: float = _MEAN_SHARE) -> tuple[Tensor, Tensor]:
    """The shift and scale that normalise [batch, n, width] features across each history's real events.

    Most of the mean goes, because what a user's events have in common hides how they differ.
    """
    weights = (real / real.sum(1, keepdim=True))[..., None]
    mean = (weights * features).sum(1, keepdim=True)
    deviation = (weights * (features - mean).square()).sum(1, keepdim=True).sqrt()
    return mean_share * mean, deviation + 1e-6


class StructureLoss(nn.Module):
    """One minus the cosine between the teacher's normalised features and a projection of the student's.

    Both sides use the teacher's moments and the causal projection starts as the identity, so a perfect
    student starts with no loss. Distillation is too short to learn a projection from nothing.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.taps = nn.Parameter(torch.zeros(_TAPS * width, width))

    def forward(self, student: Tensor, teacher: Tensor, real: Tensor) -> Tensor:
        shift, scale = moments(teacher, real)
        student, teacher = (student - shift) / scale, (teacher - shift) / scale
        recent = F.pad(student, (0, 0, _TAPS - 1, 0)).unfold(1, _TAPS, 1).flatten(2)
        return 1 - F.cosine_similarity(student + recent @ self.taps, teacher, dim=-1)[real].mean()


class StructureTerm(LossTerm):
    def __init__(self, student: SequenceModel, counts: Tensor) -> None:
        super().__init__(student, counts)
        self.layers = nn.ModuleList(StructureLoss(student.config.width) for _ in student.blocks)

    def forward(self, seen: Pass) -> Tensor:
        pairs = zip(self.layers, seen.attended, strict=True)
        return torch.stack([loss(*pair, seen.batch.real) for loss, pair in pairs]).mean()
