"""The losses: next-item cross-entropy, and distillation from the full model."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ckv_models.sequence import KVTransform, SequenceModel
from ckv_offline.tasks.next_item.batches import TrainingBatch

_CPU_ROWS = 256  # Events whose logits are held at once: few enough to stay in the CPU's cache.


class _Vectors(NamedTuple):
    hidden: Tensor  # [events, width]
    targets: Tensor  # [events, width]
    candidates: Tensor  # [candidates, width]


class SoftmaxLoss:
    """Cross-entropy of the next item.

    A small catalogue is used whole. Otherwise the batch shares negatives drawn in proportion to the
    square root of popularity, and their logits are corrected so that their sum estimates the full one.
    """

    def __init__(self, popularity: Tensor, negatives: int) -> None:
        self._negatives = negatives
        weights = (popularity.double() + 1).sqrt()
        self._cumulative = weights.cumsum(0) / weights.sum()
        self._correction = -(negatives * weights / weights.sum()).log().float()

    def __call__(
        self,
        model: SequenceModel,
        batch: TrainingBatch,
        cache: KVTransform | None = None,
        teacher: SequenceModel | None = None,
        teacher_weight: float = 0.0,
    ) -> Tensor:
        """The gradient aims at a blend of the true item and the teacher; the value is the true item's loss.

        The gradient of a softmax is its probabilities minus the wanted ones. Applying that here, a few
        rows at a time, spares autograd several copies of all the logits.
        """
        columns, correction = self._draw()
        vectors = _vectors(model, batch, columns, cache)
        with torch.no_grad():
            taught = _vectors(teacher, batch, columns, None) if teacher and teacher_weight else None
            gradients, value = _Vectors(*map(torch.zeros_like, vectors)), correction.new_zeros(())
            events = len(batch.targets)
            step = _CPU_ROWS if columns.is_cpu else events
            for rows in (slice(first, first + step) for first in range(0, events, step)):
                hits = batch.targets[rows, None] == columns
                error = _probabilities(vectors, rows, correction, hits)
                value -= error[:, 0].clamp(min=1e-30).log().sum()
                error[:, 0] -= 1 - teacher_weight
                if taught:
                    error.sub_(_probabilities(taught, rows, correction, hits), alpha=teacher_weight)
                gradients.targets[rows] = error[:, :1] * vectors.hidden[rows]
                gradients.hidden[rows] = error[:, :1] * vectors.targets[rows]
                error[:, 0] = 0
                gradients.hidden[rows].addmm_(error, vectors.candidates)
                gradients.candidates.addmm_(error.T, vectors.hidden[rows])
        carrier = torch.stack(
            [x.flatten() @ g.flatten() for x, g in zip(vectors, gradients, strict=True)]
        ).sum()
        return (value + (carrier - carrier.detach())) / max(events, 1)

    def _draw(self) -> tuple[Tensor, Tensor]:
        """The candidates and their corrections, after a first column that is kept for the target."""
        items, device = len(self._cumulative), self._cumulative.device
        if items <= 2 * self._negatives:
            return F.pad(torch.arange(items, device=device), (1, 0)), torch.zeros(items + 1, device=device)
        points = torch.rand(self._negatives + 1, dtype=torch.float64, device=device)
        columns = torch.searchsorted(self._cumulative[:-1], points)
        return columns, self._correction[columns]


def _vectors(
    model: SequenceModel, batch: TrainingBatch, columns: Tensor, cache: KVTransform | None
) -> _Vectors:
    hidden = model(batch.items, batch.times, batch.target_times, cache=cache).flatten(0, 1)
    items = F.embedding(torch.cat((batch.targets, columns)), model.output_head.item_vectors)
    return _Vectors(hidden.index_select(0, batch.sources), *items.split([len(batch.targets), len(columns)]))


def _probabilities(vectors: _Vectors, rows: slice, correction: Tensor, hits: Tensor) -> Tensor:
    logits = torch.addmm(correction, vectors.hidden[rows], vectors.candidates.T).masked_fill_(
        hits, -torch.inf
    )
    logits[:, 0] = (vectors.hidden[rows] * vectors.targets[rows]).sum(1)
    return logits.softmax(1)


class Distillation:
    """Cross-entropy against a blend of the teacher's distribution and the true item.

    Gradients pass straight through the router, to both the pool and the projections. The commitment
    term keeps the two together, which straight-through gradients alone do not.
    """

    def __init__(
        self, loss: SoftmaxLoss, teacher: SequenceModel, teacher_weight: float, commitment: float
    ) -> None:
        self._loss, self.teacher = loss, teacher
        self._teacher_weight, self._commitment = teacher_weight, commitment

    def __call__(
        self, model: SequenceModel, batch: TrainingBatch, stored: KVTransform | None = None
    ) -> Tensor:
        """`stored` replaces the round trip through the model's own pools."""
        errors = []

        def straight_through(exact: Tensor, cached: Tensor) -> Tensor:
            fixed = exact.detach()
            errors.append(F.mse_loss(cached, exact) / ((fixed - fixed.mean((0, 1))).square().mean() + 1e-3))
            return cached + (exact - fixed)

        def cache(layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
            cached_key, cached_value = (stored or model.as_cached)(layer, key, value)
            return straight_through(key, cached_key), straight_through(value, cached_value)

        loss = self._loss(model, batch, cache, self.teacher, self._teacher_weight)
        return loss + self._commitment * torch.stack(errors).mean()
