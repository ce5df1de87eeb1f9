"""The information estimators on synthetic problems with known answers, beside one that must fail."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ckv_offline.research.studies.context import StudyContext
from ckv_offline.research.studies.estimators.infobridge import infobridge
from ckv_offline.research.studies.estimators.infonce import infonce_anchor
from ckv_offline.research.studies.estimators.networks import Pairs
from ckv_offline.research.studies.finding import Bars, Check, Finding, listed

QUESTION = "Can the information estimators be trusted?"

_SAMPLES = 10_000
_SIZE = 8
_LEVELS = (1, 2, 4)
_SLICES, _BINS = 128, 16
_CONTROL = "sliced MI"

Problem = tuple[Tensor, Tensor, float]
"""x, y and their mutual information in nats."""


def run(context: StudyContext) -> Finding:
    problems = _problems(torch.Generator().manual_seed(context.seed))
    truth = {name: nats for name, (_, _, nats) in problems.items()}
    x, y = map(torch.stack, zip(*(problem[:2] for problem in problems.values()), strict=True))
    pairs = Pairs(x, y, torch.arange(2 * _SAMPLES))
    train, test = map(pairs.take, pairs.user.split(_SAMPLES))
    found = {
        "InfoNCE-anchor": infonce_anchor(train, test, context.seed).mean(1).tolist(),
        "InfoBridge": infobridge(train, test, context.seed).mean(1).tolist(),
        _CONTROL: [sliced_information(*pair, context.seed) for pair in zip(test.x, test.y, strict=True)],
    }
    estimates = {name: dict(zip(truth, values, strict=True)) for name, values in found.items()}
    failed = {name: _failures(values) for name, values in estimates.items()}
    ranges = {name: _validated_nats(values) for name, values in estimates.items()}
    ours = [name for name in found if name != _CONTROL]
    passed = bool(failed[_CONTROL]) and all(not failed[name] and ranges[name] for name in ours)
    outcomes = (
        f"{name} fails on {listed(failed[name])}"
        if failed[name]
        else f"{name} passes and is within 20% up to {ranges[name]} nats"
        for name in ours
    )
    return Finding(
        (
            f"On synthetic data in {_SIZE} dimensions, {', and '.join(outcomes)}.",
            "Sliced MI is the control that must fail, and it fails on "
            f"{listed(failed[_CONTROL] or ['nothing'])}.",
        ),
        figures={"truth": truth, "estimates": estimates, "failed": failed, "validated_nats": ranges},
        control={"independent": {name: values["independent"] for name, values in estimates.items()}},
        plot=Bars("nats", list(truth), {"truth": list(truth.values()), **found}),
        outcome=Check(
            passed,
            f"Estimates can be trusted up to {min(ranges[name] for name in ours)} nats."
            if passed
            else "The estimators miss known answers, so ignore the information study, and go by NDCG.",
        ),
    )


def gaussian_pair(nats: float, size: int, samples: int, generator: torch.Generator) -> Problem:
    """`size` pairs of correlated coordinates that share `nats` between them."""
    x, noise = torch.randn(2, samples, size, generator=generator)
    unexplained = math.exp(-2 * nats / size)
    return x, math.sqrt(1 - unexplained) * x + math.sqrt(unexplained) * noise, nats


def sliced_information(x: Tensor, y: Tensor, seed: int) -> float:
    """The mean information between random projections, from tables of quantiles, less the tables' bias."""
    generator = torch.Generator().manual_seed(seed)
    bins = []
    for side in (x, y):
        slices = torch.randn(_SLICES, side.shape[1], generator=generator) @ side.T
        edges = slices[:, :1024].sort().values[:, 1024 // _BINS :: 1024 // _BINS]
        bins.append(torch.searchsorted(edges.contiguous(), slices))
    cells = (torch.arange(_SLICES)[:, None] * _BINS + bins[0]) * _BINS + bins[1]
    joint = cells.flatten().bincount(minlength=_SLICES * _BINS**2).view(-1, _BINS, _BINS) / len(x)
    first, second, both = (float(torch.special.entr(p).sum()) for p in (joint.sum(1), joint.sum(2), joint))
    return (first + second - both) / _SLICES - (_BINS - 1) ** 2 / (2 * len(x))


def _problems(generator: torch.Generator) -> dict[str, Problem]:
    samples = 2 * _SAMPLES
    problems = {"independent": gaussian_pair(0, _SIZE, samples, generator)}
    problems |= {_named(nats): gaussian_pair(nats, _SIZE, samples, generator) for nats in _LEVELS}
    x, y, nats = problems[_named(1)]
    rotation = torch.linalg.qr(torch.randn(_SIZE, _SIZE, generator=generator)).Q
    problems["warped"] = (1.5 * x.asinh() @ rotation, y, nats)
    x, y, nats = gaussian_pair(1, 1, samples, generator)
    noise = torch.randn(2, samples, _SIZE - 1, generator=generator)
    y = torch.cat((y, noise[0]), 1)
    problems["one pair"] = (torch.cat((x, noise[1]), 1), y, nats)
    problems["duplicated"] = (x.expand(-1, _SIZE), y, nats)
    centres = 3 * F.one_hot(torch.randint(4, (samples,), generator=generator), _SIZE)
    x, y = centres - centres.float().mean(0) + 0.5 * torch.randn(2, samples, _SIZE, generator=generator)
    return problems | {"mixture": (x, y, math.log(4))}


def _named(nats: int) -> str:
    return f"Gaussian, {nats}"


def _failures(found: dict[str, float]) -> list[str]:
    """None of these asks for the right scale, so that an estimator in other units could pass."""
    one, two, four = (found[_named(nats)] for nats in _LEVELS)
    checks = {
        "independence": abs(found["independent"]) < 0.05,
        "rising with dependence": two > 1.5 * one > 0 and four > 1.5 * two,
        "invertible maps": abs(found["warped"] - one) < 0.2 * one,
        "dependence in one pair": abs(found["one pair"] - one) < 0.2 * one,
        "duplicated coordinates": found["duplicated"] < 1.2 * found["one pair"],
        "clusters": abs(found["mixture"] - math.log(4) * one) < 0.25 * math.log(4) * one,
    }
    return [name for name, holds in checks.items() if not holds]


def _validated_nats(found: dict[str, float]) -> int:
    reached = 0
    for nats in _LEVELS:
        if abs(found[_named(nats)] - nats) > 0.2 * nats:
            break
        reached = nats
    return reached
