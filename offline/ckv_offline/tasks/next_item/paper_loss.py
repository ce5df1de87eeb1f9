"""The paper's objective for training a model and its pools together, from scratch.

It was written from descriptions of the paper, so the two losses' weights are ours. The router and the private
values read the layer's key or value, where the paper's read the layer's input. Validation and serving leave
the gate out.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ckv_models.linear_pool import LinearPool
from ckv_models.sequence import SequenceModel
from ckv_offline.tasks.next_item.batches import TrainingBatch
from ckv_offline.tasks.next_item.objectives import SoftmaxLoss


def peak_loss(best_scores: Tensor) -> Tensor:
    """Drives the gate to 1, so that serving can leave it out."""
    return -F.logsigmoid(best_scores).mean()


def balance_loss(scores: Tensor) -> Tensor:
    """The KL divergence of the rows' mean usage from uniform. `scores` is [events, rows]."""
    usage = scores.softmax(1).mean(0)
    return (usage * (usage * len(usage)).clamp(min=1e-12).log()).sum()


class PaperLoss:
    """Each chosen pool row is scaled by the sigmoid of its score, which gives the router a gradient."""

    def __init__(self, loss: SoftmaxLoss, peak_weight: float, balance_weight: float) -> None:
        self._loss, self._peak_weight, self._balance_weight = loss, peak_weight, balance_weight

    def __call__(self, model: SequenceModel, batch: TrainingBatch) -> Tensor:
        penalties = []

        def gated(pool: torch.nn.Module, vectors: Tensor) -> Tensor:
            assert isinstance(pool, LinearPool)
            scores = pool.router(vectors)
            best, index = scores.max(-1)
            penalties.append(
                self._peak_weight * peak_loss(best[batch.real])
                + self._balance_weight * balance_loss(scores[batch.real])
            )
            private = (pool.private_values(vectors) * pool.step) @ pool.basis
            return best.sigmoid()[..., None] * F.embedding(index, pool.rows[0]) + private

        def cache(layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
            return gated(model.blocks[layer].keys, key), gated(model.blocks[layer].values, value)

        loss = self._loss(model, batch, cache)
        return loss + torch.stack(penalties).mean()
