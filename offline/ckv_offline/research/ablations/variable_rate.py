"""Caches that spend more on some events than on others. After InfoTok, and work on sink tokens.

No bundle can store these. They stand in for a layer's pools, to measure whether a format would be worth it.
A threshold is fixed beforehand, so that an event's code depends on nothing after it.
"""

import torch
from torch import Tensor, nn

from ckv_models.blocks import Block
from ckv_models.pool import Pool

MASK_BYTES = 1 / 8


def threshold_for(scores: Tensor, share: float) -> float:
    """The value that `share` of the scores exceed."""
    return float(torch.quantile(scores, 1 - share))


class HardEvents(nn.Module):
    """The `rich` code where it removes most error, and the `lean` one elsewhere, for `nbytes` on average."""

    def __init__(self, lean: Pool, rich: Pool, nbytes: float, calibration: Tensor) -> None:
        super().__init__()
        self.lean, self.rich = lean, rich
        self._extra = rich.spec.nbytes - lean.spec.nbytes
        share = (nbytes - lean.spec.nbytes - MASK_BYTES) / self._extra
        self._threshold = threshold_for(self._choices(calibration)[0], share)

    def forward(self, vectors: Tensor) -> Tensor:
        gains, lean, rich = self._choices(vectors)
        return rich.where(gains[..., None] > self._threshold, lean)

    def mean_bytes(self, vectors: Tensor) -> float:
        share = float((self._choices(vectors)[0] > self._threshold).float().mean())
        return self.lean.spec.nbytes + MASK_BYTES + share * self._extra

    def _choices(self, vectors: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        lean, rich = self.lean(vectors), self.rich(vectors)
        return (lean - vectors).square().sum(-1) - (rich - vectors).square().sum(-1), lean, rich


class ExactSinks:
    """Makes a block keep fp16 K and V for the events whose hidden states have the largest `norms`."""

    def __init__(self, block: Block, keys: Pool, values: Pool, nbytes: float, norms: Tensor) -> None:
        self._coded = keys.spec.nbytes + values.spec.nbytes
        self._extra = 4 * block.config.width - self._coded
        self._threshold = threshold_for(norms, min(1, (nbytes - self._coded - MASK_BYTES) / self._extra))
        block.keys, block.values = keys, values
        block.norm.register_forward_pre_hook(self._mark)
        for pool in (keys, values):
            pool.register_forward_hook(self._keep)

    def mean_bytes(self, norms: Tensor) -> float:
        return self._coded + MASK_BYTES + float((norms > self._threshold).float().mean()) * self._extra

    def _mark(self, _: nn.Module, inputs: tuple[Tensor]) -> None:
        self._sinks = inputs[0].norm(dim=-1, keepdim=True) > self._threshold

    def _keep(self, _: nn.Module, inputs: tuple[Tensor], coded: Tensor) -> Tensor:
        return inputs[0].half().to(coded.dtype).where(self._sinks, coded)
