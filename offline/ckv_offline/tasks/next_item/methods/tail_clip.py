"""Scaling private values to a fitted heavy tail, and not to the largest one seen. After ParetoVAE."""

import torch
from torch import Tensor

from ckv_models.pool import Pool
from ckv_models.sequence import SequenceModel
from ckv_offline.compression.pool_start import LayerSample, private_steps

_FITTED_VALUES = 8192


def tail_reach(values: Tensor, share: float) -> float:
    """The size that `share` of the values would exceed, by a Student's t centred on zero."""
    from scipy.stats import t  # Importing it takes half a second.

    freedom, _, scale = t.fit(values.double().numpy(), 5, floc=0, scale=float(values.std()))
    return float(t.isf(share / 2, freedom, scale=scale))


@torch.no_grad()
def clip_private(model: SequenceModel, samples: list[LayerSample], share: float) -> None:
    """Narrows the int8 steps of freshly started pools. A step is never widened."""
    for block, sample in zip(model.blocks, samples, strict=True):
        for pool, vectors in ((block.keys, sample.key), (block.values, sample.value)):
            assert isinstance(pool, Pool)
            if not pool.spec.private:
                continue
            thinned = vectors[:: max(1, len(vectors) // _FITTED_VALUES)].to(pool.step.device)
            for number, values in enumerate(pool.parts(thinned)[2].T.cpu()):
                # Values that mostly round to zero have no tail to fit.
                if values.abs().median() > 0:
                    step = private_steps(tail_reach(values, share) * pool.step[number])
                    pool.step[number] = step.minimum(pool.step[number])
