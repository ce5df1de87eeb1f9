"""How far the large pools can shrink, by merging rows whose predictions are close (`methods/merging.py`)."""

import math
from dataclasses import replace

import torch

from ckv_models.config import LayerCode
from ckv_models.sequence import SequenceModel
from ckv_offline.research.studies.context import StudyContext, specs_of
from ckv_offline.research.studies.finding import Bars, Finding, NoChange, Setting
from ckv_offline.research.studies.validation import SLACK
from ckv_offline.tasks.next_item.methods.merging import merged_start, sample_gradients

QUESTION = "Can the pools be smaller?"

_FACTORS = (1.25, 2.0, 4.0)
_NEWEST = 8  # Of each user's predictions.


def run(context: StudyContext) -> Finding:
    plan, log = context.plan, context.histories
    fitting = log.without([*context.users["held"], *context.users["scoring"]])
    sampled = sample_gradients(context.full, fitting, context.options.sample, context.seed)

    def measured(factor: float, fisher: bool) -> dict[str, float]:
        codes = shrunk(context, factor)
        model = merged_start(context.full, codes, sampled, factor, context.seed, fisher=fisher)
        return {"factor": factor, "rows": plan.with_codes(codes).pool_rows, "kl": _divergence(context, model)}

    before, tried = _divergence(context, context.start(plan.codes)), list[dict[str, float]]()
    for factor in _FACTORS:
        tried.append(measured(factor, fisher=True))
        if tried[-1]["kl"] > before + SLACK:
            break
    best = [tried[0], *(each for each in tried if each["kl"] <= before + SLACK)][-1]
    control, smaller = (
        measured(best["factor"], fisher=False),
        plan.with_codes(shrunk(context, best["factor"])),
    )
    change = f"the pools' {plan.pool_rows:,} rows into {smaller.pool_rows:,}"
    found = f"Merging {change} takes the KL from {before:.4f} to {best['kl']:.4f} nats."
    each = {"the plan": before, "Fisher-Rao": best["kl"], "Euclidean": control["kl"]}
    return Finding(
        (found, f"By Euclidean distance it would be {control['kl']:.4f}; a smaller plan may add {SLACK}."),
        {"rows": plan.pool_rows, "kl": before, "merged": tried},
        {"euclidean": control},
        Bars("KL in nats", list(each), {"KL": list(each.values())}),
        Setting(f"Merge {change}.", smaller.with_settings({"methods.pool_merging": best["factor"]}))
        if best["kl"] <= before + SLACK and smaller.pool_rows < plan.pool_rows
        else NoChange(f"The pools have too little to spare. {found}"),
    )


def shrunk(context: StudyContext, factor: float) -> tuple[LayerCode, ...]:
    """Pools of over 256 rows take nearly all the memory, so the others shrink only if there are none."""
    spared = 256 if any(spec.pool_size > 256 for spec in specs_of(context.plan.codes)) else 0
    return context.revised(
        lambda _, spec: (
            replace(spec, pool_size=max(2, math.ceil(spec.pool_size / factor)))
            if spec.stages and spec.pool_size > spared
            else spec
        )
    )[0].codes


@torch.no_grad()
def _divergence(context: StudyContext, model: SequenceModel) -> float:
    each = []
    for batch in context.panels["held"]:
        full, ours = (
            (
                batch.outputs(m, _NEWEST)[batch.valid[:, -_NEWEST:]]
                @ m.output_head.item_vectors[context.scored_items].T
            ).log_softmax(1)
            for m in (context.full, model)
        )
        each.append((full.exp() * (full - ours)).sum(1))
    return float(torch.cat(each).mean())
