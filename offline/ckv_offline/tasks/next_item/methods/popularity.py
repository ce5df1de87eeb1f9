"""A penalty on what the model's preferences say about popularity. After DIR."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ckv_offline.tasks.next_item.methods.term import LossTerm, Pass

_CRITIC_STEPS = 5
_RIDGE = 0.01
_FEWEST_PAIRS = 16


def club(logits: Tensor, labels: Tensor) -> Tensor:
    """The CLUB bound for a binary label: mean log q(own label) − mean log q(anyone's label).

    The normalisers cancel, which leaves the covariance of the label and the critic's logit.
    """
    return ((labels - labels.mean()) * logits).mean()


@torch.no_grad()
def fit_critic(features: Tensor, labels: Tensor) -> Tensor:
    """Ridge logistic regression by Newton's method. Fitted afresh to each batch, it has no state."""
    scale = features.square().mean().sqrt() + 1e-12
    features, weights = features / scale, features.new_zeros(features.shape[1])
    ridge = _RIDGE * len(labels) * torch.eye(len(weights), device=weights.device)
    for _ in range(_CRITIC_STEPS):
        chances = (features @ weights).sigmoid()
        curvature = features.T * (chances * (1 - chances)) @ features + ridge
        weights -= torch.linalg.solve(curvature, features.T @ (chances - labels) + ridge @ weights)
    return weights / scale


def popularity_information(hidden: Tensor, item_vectors: Tensor, targets: Tensor, counts: Tensor) -> Tensor:
    """How well `hidden ⊙ (target − rival)` tells which of the two items is more popular, in nats.

    Each rival is another event's target, so that either answer is as likely.
    """
    rivals = targets[torch.randperm(len(targets), device=targets.device)]
    unequal = counts[targets] != counts[rivals]
    hidden, targets, rivals = hidden[unequal], targets[unequal], rivals[unequal]
    if len(targets) < _FEWEST_PAIRS:
        return hidden.new_zeros(())
    features = hidden * (F.embedding(targets, item_vectors) - F.embedding(rivals, item_vectors))
    labels = (counts[targets] > counts[rivals]).to(features.dtype)
    return club(features @ fit_critic(features, labels), labels)


class PopularityTerm(LossTerm):
    def forward(self, seen: Pass) -> Tensor:
        items = seen.model.output_head.item_vectors
        return popularity_information(
            seen.output.flatten(0, 1)[seen.batch.sources], items, seen.batch.targets, self.counts
        )
