"""InfoNCE-anchor: a critic whose extra class fixes its scale, so that it estimates the log density ratio."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ckv_offline.research.studies.estimators.networks import Networks, Pairs, minimise, steps_for

_BATCH = 128
_WIDTH, _EMBEDDING = 64, 16
_CHECKS = 8


@torch.no_grad()
def infonce_anchor(train: Pairs, test: Pairs, seed: int) -> Tensor:
    """[problems, test samples] in nats. Their mean estimates the mutual information; it is not a bound."""
    generator, problems = torch.Generator().manual_seed(seed), len(train.x)
    towers = [Networks(problems, (side.shape[2], _WIDTH, _EMBEDDING), generator) for side in train[:2]]
    steps = steps_for(train)
    stopping = train.user % 5 == 0
    train, check = train.take(~stopping), train.take(stopping)

    def losses(pairs: Pairs, samples: Tensor) -> Tensor:
        x, y, user = pairs.take(samples)
        return anchor_loss(towers[0](x) @ towers[1](y).mT, user)

    def draw(pairs: Pairs) -> Tensor:
        return torch.randint(len(pairs.user), (_BATCH,), generator=generator)

    checks = [draw(check) for _ in range(16)]
    best, estimates = torch.full((problems,), torch.inf), torch.zeros(problems, len(test.user))
    parameters = towers[0].parameters + towers[1].parameters
    for step in minimise(lambda: losses(train, draw(train)).sum(), parameters, steps, rate=1e-2):
        if (steps - step) % (steps // _CHECKS) == 0:
            loss = torch.stack([losses(check, samples) for samples in checks]).mean(0)
            estimates[loss < best] = (towers[0](test.x) * towers[1](test.y)).sum(2)[loss < best]
            best = best.minimum(loss)
    return estimates


def anchor_loss(critic: Tensor, user: Tensor) -> Tensor:
    """`critic` is [problems, batch, batch], with the true pairs on its diagonal.

    A row's K negatives come from other users. Its true pair competes with K − 1 of them, taken here as
    their sum scaled down, and the anchor competes with all K. The anchor weighs K and not 1: the optimum
    is the same, and a light anchor holds the scale so loosely that short training overshoots twofold.
    """
    others = user[:, None] != user
    count = others.sum(1).clamp(min=1)
    true = critic.diagonal(dim1=1, dim2=2)
    negatives = (critic.clamp(-30, 30).exp() * others).sum(2) / count
    return (F.softplus((count + negatives * (count - 1)).log() - true) + negatives.log1p()).mean(1) / 2
