"""Two estimates of the rate-distortion curve, beside what the pools reach."""

import math

import numpy as np
import torch
from scipy.optimize import brentq
from torch import Tensor

from ckv_kernels.layout import CodeSpec
from ckv_offline.research.studies.context import StudyContext
from ckv_offline.research.studies.finding import Finding, Lines, NoChange, listed, spread
from ckv_offline.research.studies.sampling.ladder import TINY
from ckv_offline.research.studies.svd import spectrum

QUESTION = "Could a better quantiser do much more with these bits?"

_ROWS = 8192
_ROUNDS = 10
_SLOPES = (6, 10, 16, 64)  # Times one over the variance.
_STAGES = (1, 2, 3)
_CLEAR = 0.05


def run(context: StudyContext) -> Finding:
    size = min(256, context.options.max_pool)
    bits = [stages * math.log2(size) for stages in _STAGES]
    figures, control, reached, gaussian, beaten = {}, {}, {}, {}, []
    for slot, ladder in context.ladders.items():
        variances = spectrum(ladder.fitting - ladder.fitting.mean(0))[0] / ladder.variance
        ours = [ladder.error(CodeSpec(stages, size)) for stages in _STAGES]
        filled = [gaussian_distortion(variances, rate) for rate in bits]
        fitting, held = (x[:: max(1, len(x) // _ROWS)] for x in (ladder.fitting, context.held[slot]))
        atoms = [blahut_arimoto(fitting, held, ladder.stage(size)[0], s / ladder.variance) for s in _SLOPES]
        figures[str(slot)] = {
            "bits": bits,
            "pool_error": ours,
            "blahut_arimoto": [{"bits": r / math.log(2), "error": d / ladder.variance} for r, d in atoms],
        }
        control[str(slot)] = {"gaussian_error": filled}
        reached[str(slot)], gaussian[str(slot)] = (bits, ours), (bits, filled)
        if np.max(np.subtract(ours, filled)) > _CLEAR:
            beaten.append(str(slot))
    return Finding(
        (
            f"With {bits[1]:g} bits the pools leave {spread(ours[1] for _, ours in reached.values())} of the "
            "variance, where an ideal coder of Gaussian vectors with the same spectrum (dashed) would leave "
            f"{spread(filled[1] for _, filled in gaussian.values())}.",
            "The Gaussian is the hardest case and not a floor, so a pool below it is using clusters, and "
            "one well above it has room to improve.",
        ),
        figures,
        control,
        Lines("bits per event", "held-out error, share of variance", dict(reached), dict(gaussian)),
        NoChange(
            f"A better quantiser could gain in {listed(beaten)}, but no setting offers one."
            if beaten
            else "The pools do about as well as an ideal coder of Gaussian vectors, or better."
        ),
    )


def water_filling(variances: Tensor, level: float) -> tuple[float, float]:
    """A point on a Gaussian's curve: bits, and squared error."""
    return float((variances / level).clamp(min=1).log2().sum()) / 2, float(variances.clamp(max=level).sum())


def gaussian_distortion(variances: Tensor, bits: float) -> float:
    variances = variances.double() + TINY
    top = math.log2(variances.max())
    level = brentq(lambda exponent: water_filling(variances, 2**exponent)[0] - bits, top - 2 * bits - 1, top)
    return water_filling(variances, 2**level)[1]


def blahut_arimoto(
    fitting: Tensor, held: Tensor, atoms: Tensor, slope: float, rounds: int = _ROUNDS
) -> tuple[float, float]:
    """A held-out point on the curve, in nats and squared error. The rate stops at ln(atoms)."""
    weights = torch.full((len(atoms),), 1 / len(atoms))
    for _ in range(rounds):
        chances = (weights.log() - slope * torch.cdist(fitting, atoms).square_()).softmax(1)
        mass = chances.sum(0) + TINY
        weights, atoms = mass / mass.sum(), chances.T @ fitting / mass[:, None]
    distances = torch.cdist(held, atoms).square_()
    scores = weights.log() - slope * distances
    error = float((scores.softmax(1) * distances).sum(1).mean())
    return max(0.0, -float(scores.logsumexp(1).mean()) - slope * error), error
