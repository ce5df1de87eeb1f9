"""Whether private values are on a scale that matters beside the pooled part, and that int8 holds."""

import torch
from torch import Tensor

from ckv_kernels.layout import CodeSpec
from ckv_models.pool import PRIVATE_LIMIT
from ckv_offline.metrics.intervals import Estimate, bootstrap
from ckv_offline.research.studies.context import StudyContext
from ckv_offline.research.studies.finding import Bars, Check, Finding, NoChange, Outcome, listed, spread
from ckv_offline.research.studies.sampling.ladder import TINY
from ckv_offline.research.studies.sampling.trace import decode

QUESTION = "Are the private and pooled parts in balance?"

_MOST_CLIPPED = 0.05
_MOST_ROUNDING = 0.02  # Of a stored vector's variance.
_FLAT = 0.01  # Vectors that vary less have nothing to lose.


def run(context: StudyContext) -> Finding:
    figures, control = {}, {}
    own = [slot for slot in context.slots if slot.pool(context.compressed).spec.private]
    for slot in own or context.slots:
        if own:
            pool, codes = slot.pool(context.compressed), context.compressed_held.codes(slot)
        else:
            pool = context.ladders[slot].pool(CodeSpec(1, min(256, context.options.max_pool), 1))
            codes = pool.encode(context.held[slot])
        pooled, private = decode(pool, codes)
        stored, share = pool.spec.unpack(codes)[1].float(), private_share(pooled, private, context.held.user)
        variance = float(context.held[slot].var(0, correction=0).sum())
        figures[str(slot)] = {
            "variance_share": share.value,
            "even_share": pool.spec.private / context.config.width,
            "clipped": float((stored.abs() >= PRIVATE_LIMIT).float().mean()),
            "levels": float(stored.std(0, correction=0).min()),
            "rounding": float((pool.step[:, None] * pool.basis).square().sum() / 12 / max(variance, _FLAT)),
        }
        control[str(slot)] = {"variance_share": share}

    def across(name: str, form: str) -> str:
        return spread((found[name] for found in figures.values()), form)

    subject = (
        "Private values carry"
        if own
        else "This code has no private values; one beside a single stage would carry"
    )
    return Finding(
        (
            f"{subject} {across('variance_share', '.1%')} of a stored vector's variance, where an even share "
            f"of the directions is {across('even_share', '.1%')}.",
            f"Their int8 values have a standard deviation of {across('levels', '.0f')} steps, and "
            f"{across('clipped', '.2%')} of them are clipped.",
        ),
        figures,
        control,
        Bars.of(
            "share of variance", figures, {"variance_share": "private values", "even_share": "an even share"}
        ),
        _outcome(context, figures) if own else NoChange("The code has no private values to check."),
    )


def _outcome(context: StudyContext, figures: dict[str, dict[str, float]]) -> Outcome:
    settings = context.given.training.get("collective", {}).get("settings", {}) if context.given else {}
    most_clipped = _MOST_CLIPPED + settings.get("methods", {}).get("private_clip", 0)
    clipped = [name for name, found in figures.items() if found["clipped"] > most_clipped]
    coarse = [name for name, found in figures.items() if found["rounding"] > _MOST_ROUNDING]
    faults = [
        f"The step is too {fault} in {listed(names)}: compress again, {verb} methods.private_clip."
        for fault, verb, names in (
            ("fine", "with a lower or no", clipped),
            ("coarse", "with a higher", coarse),
        )
        if names
    ]
    return Check(not faults, " ".join(faults) or "Private values fit their int8 steps.")


def private_share(pooled: Tensor, private: Tensor, user: Tensor) -> Estimate:
    shared, own = (user.bincount((part - part.mean(0)).square().sum(1)) for part in (pooled, private))
    return bootstrap(own, shared + own + TINY, statistic=torch.div)
