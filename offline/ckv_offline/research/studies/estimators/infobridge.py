"""InfoBridge: mutual information from how much knowing x changes the drift of a Brownian bridge to y."""

import torch
from torch import Tensor

from ckv_offline.research.studies.estimators.networks import Networks, Pairs, minimise, steps_for

_BATCH = 128
_WIDTH = 64
_LATEST = 0.999


@torch.no_grad()
def infobridge(train: Pairs, test: Pairs, seed: int) -> Tensor:
    """[problems, test samples] in nats. Their mean estimates the mutual information, with a small floor.

    The network is given x, so the bridge may start at 0 and not at x: both drifts move by the same amount.
    """
    generator = torch.Generator().manual_seed(seed)
    problems, samples, size = train.y.shape
    network = Networks(problems, (train.x.shape[2] + size + 1, _WIDTH, _WIDTH, 2 * size), generator)

    def bridge(y: Tensor) -> tuple[Tensor, Tensor]:
        time = _LATEST * torch.rand(y.shape[1], 1, generator=generator)
        return time * y + (time * (1 - time)).sqrt() * torch.randn(y.shape[1:], generator=generator), time

    def drifts(point: Tensor, x: Tensor, time: Tensor) -> Tensor:
        """[problems, samples, 2, size]: if the pair is true, and if it is shuffled."""
        return network(torch.cat((point, x, (4 * time - 2).expand(problems, -1, 1)), 2)).unflatten(
            2, (2, size)
        )

    def loss() -> Tensor:
        x, y, _ = train.take(torch.randint(samples, (_BATCH,), generator=generator))
        point, time = bridge(y)
        found = torch.stack((drifts(point, x, time)[:, :, 0], drifts(point, x.roll(1, 1), time)[:, :, 1]))
        # The target's variance grows as 1 / (1 − t). This weight evens it out, and leaves the optimum alone.
        return ((found - (y - point) / (1 - time)).square() * (1 - time)).mean((0, 2)).sum()

    for _ in minimise(loss, network.parameters, steps_for(train), rate=1e-2):
        pass
    point, time = bridge(test.y)
    return drifts(point, test.x, time).diff(dim=2).square().sum((2, 3)) / 2
