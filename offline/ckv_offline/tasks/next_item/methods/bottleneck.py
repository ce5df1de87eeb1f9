"""An information bottleneck on private values. After the concept bottlenecks CIBM and MCBM."""

import math

import torch
from torch import Tensor, nn

from ckv_kernels.layout import CodeSpec

_UNIT = 16  # In int8 steps: about one standard deviation of a private value when its pool is started.
_FIRST_NOISE = 0.25
_SPEED = 20  # These few parameters must move far in a short distillation.


def divergence(offset: Tensor, log_noise: Tensor) -> Tensor:
    """KL(N(offset, noise²) ‖ N(0, 1)) in nats."""
    return 0.5 * (offset.square() + (2 * log_noise).exp() - 1) - log_noise


class Bottleneck(nn.Module):
    """Adds noise to one pool's private values, and bounds the information that they still carry.

    With `by_index` the prior has a mean for each row of the first stage, so that only information
    beyond the index is charged for.
    """

    def __init__(self, spec: CodeSpec, by_index: bool) -> None:
        super().__init__()
        self.log_noise = nn.Parameter(torch.full((spec.private,), math.log(_FIRST_NOISE) / _SPEED))
        self.means = (
            nn.Parameter(torch.zeros(spec.pool_size, spec.private)) if by_index and spec.stages else None
        )

    def forward(self, private: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
        """The noisy values, and each event's rate in nats."""
        log_noise = _SPEED * self.log_noise
        prior = 0.0 if self.means is None else _SPEED * nn.functional.embedding(indices[:, 0], self.means)
        rates = divergence(private / _UNIT - prior, log_noise).sum(1)
        noisy = private + _UNIT * log_noise.exp() * torch.randn_like(private)
        return noisy, rates
