"""Where users' vectors lay in training, and how far a sample of live users has moved from there."""

from dataclasses import dataclass

import torch
from torch import Tensor

_MEAN, _WHITENING = "drift.mean", "drift.whitening"


@dataclass(frozen=True)
class DriftReference:
    """In training, `(vector − mean) @ whitening` had zero mean and unit covariance."""

    mean: Tensor  # [width]
    whitening: Tensor  # [width, directions]

    def squared_distance(self, vectors: Tensor) -> float:
        """The squared Mahalanobis distance to the mean of the population that `vectors` were drawn from.

        It averages products of different rows only, so a small sample is noisy but not biased upwards, and
        estimates can be averaged. It may be a little below zero. It needs two rows, of different users.
        """
        white = (vectors.double().cpu() - self.mean) @ self.whitening.double()
        pairs = len(white) * (len(white) - 1)
        return float(white.sum(0).square().sum() - white.square().sum()) / pairs

    def tensors(self) -> dict[str, Tensor]:
        return {_MEAN: self.mean, _WHITENING: self.whitening}

    @classmethod
    def take(cls, tensors: dict[str, Tensor], width: int) -> "DriftReference | None":
        """Removes it from a bundle's tensors, if it is among them."""
        if not {_MEAN, _WHITENING} <= tensors.keys():
            return None
        mean, whitening = tensors.pop(_MEAN), tensors.pop(_WHITENING)
        shaped = mean.shape == whitening.shape[:-1] == (width,)
        if not shaped or not all(t.dtype == torch.float32 and t.isfinite().all() for t in (mean, whitening)):
            raise ValueError("the drift reference has the wrong shape, type or values")
        return cls(mean, whitening)
