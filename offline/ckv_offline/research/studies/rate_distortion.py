"""The plan: each code's measured cost in KL, and the best way to spend a budget across the layers."""

import logging
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ckv_kernels.layout import MAX_PRIVATE, MAX_STAGES, CodeSpec
from ckv_offline.compression.plan import describe, describe_codes
from ckv_offline.metrics.intervals import Estimate, bootstrap
from ckv_offline.research.studies.context import StudyContext, codes_of
from ckv_offline.research.studies.estimators.allocation import (
    Choice,
    Costs,
    cheapest,
    cheapest_uniform,
    with_size,
)
from ckv_offline.research.studies.finding import Finding, Lines, Setting
from ckv_offline.research.studies.sampling.probe import Probe, Swap
from ckv_offline.research.studies.sampling.trace import Slot

log = logging.getLogger(__name__)

QUESTION = "How do bytes buy accuracy?"

_SHORTLIST = 2  # Codes of each size that each slot nominates, by squared error.
_FINALISTS = 3  # Whole plans that are run, and as many uniform codes.
_EXACT, _NEGLIGIBLE = 1e-6, 1e-4
_EVENTS_PER_ROW = 12


def run(context: StudyContext) -> Finding:
    held, scoring = (
        Probe(context.full, context.panels[name], context.scored_items) for name in ("held", "scoring")
    )
    costs = _costs_alone(context, held)
    choosing, checking = _joint(context, held), _joint(context, scoring)
    ablations = {budget: _contest(costs, budget, choosing, checking) for budget in context.options.budgets}
    budget = context.options.budgets[0]
    plan, result = ablations[budget]
    compared = _compared(result["kl"], result["uniform_kl"], result["less_kl"])
    headline = f"With up to {budget} bytes per event and layer, {compared}."
    return Finding(
        (
            headline,
            f"They were chosen on {len(context.users['held']):,} users and scored on "
            f"{len(context.users['scoring']):,} others, and both codes are k-means starts, "
            "before distillation.",
        ),
        figures={
            "budgets": {str(size): found for size, (_, found) in ablations.items()},
            "kl_alone": {
                str(slot): {describe(spec): cost for spec, cost in found.items()}
                for slot, found in zip(context.slots, costs, strict=True)
            },
        },
        control={"less_kl": {str(size): found["less_kl"] for size, (_, found) in ablations.items()}},
        plot=Lines(
            "bytes per event",
            "KL with only this compressed (nats)",
            {str(slot): _frontier(found) for slot, found in zip(context.slots, costs, strict=True)},
            log_y=True,
        ),
        outcome=Setting(
            f"Spend the bytes where they cut KL most: {'; then '.join(result['plan'])}.",
            context.plan.with_codes(codes_of(plan)),
        ),
        verdict=headline,
    )


def _compared(ours: float, uniform: float, gain: Estimate) -> str:
    rival = "the best code that treats all layers alike"
    if max(ours, uniform) < _NEGLIGIBLE:
        return f"separate codes are as good as exact, and so is {rival}: their KL is under {_NEGLIGIBLE} nats"
    if abs(gain.value) < 0.005:
        comparison = "the same as"
    elif gain.low <= 0 <= gain.high:
        comparison = f"not clearly different from the {uniform:.3g} of"
    else:
        comparison = f"{abs(gain.value):.0%} {'less' if gain.value > 0 else 'more'} than the {uniform:.3g} of"
    return f"the best separate codes' KL from the full model is {ours:.3g} nats, {comparison} {rival}"


def candidates(context: StudyContext) -> list[CodeSpec]:
    """A pool takes all the rows that its index's bytes, the sample and `max_pool` allow."""
    budget, items = max(context.options.budgets), context.config.items
    most = min(budget * context.config.layers - len(context.slots) + 1, 2 * budget)
    large = 1 << (max(len(context.fitting.item) // _EVENTS_PER_ROW, 1).bit_length() - 1)
    if items <= context.options.max_pool:
        large = max(large, 1 << (items - 1).bit_length())
    sizes = sorted({min(size, context.options.max_pool) for size in (256, max(large, 256))})
    specs = [
        CodeSpec(stages, size, private)
        for size in sizes
        for stages in range(size != sizes[0], MAX_STAGES + 1)
        for private in range(stages == 0, min(MAX_PRIVATE, context.config.width) + 1)
    ]
    return [spec for spec in specs if spec.nbytes <= most]


def _costs_alone(context: StudyContext, probe: Probe) -> Costs:
    """KL with one slot compressed. Every layer tries every layer's nominees, as a uniform code needs."""
    specs, errors = candidates(context), {}
    for slot in context.slots:
        log.info("  fitting %d codes to %s", len(specs), slot)
        errors[slot] = _errors(context, slot, specs)
    nominees: dict[str, set[CodeSpec]] = {"key": set(), "value": set()}
    for slot, found in errors.items():
        for size in {spec.nbytes for spec in specs}:
            rivals = [spec for spec in specs if spec.nbytes == size]
            nominees[slot.side].update(sorted(rivals, key=found.__getitem__)[:_SHORTLIST])
    costs = []
    for slot in context.slots:
        log.info("  measuring %d codes in %s", len(nominees[slot.side]), slot)
        cost = {spec: 0.0 for spec in specs if spec in nominees[slot.side]}
        for spec in cost:
            if errors[slot][spec] > _EXACT:
                cost[spec] = float(probe.divergence({slot: _looked_up(context, slot, spec)}).mean())
        costs.append(cost)
    return costs


def _errors(context: StudyContext, slot: Slot, specs: list[CodeSpec]) -> dict[CodeSpec, float]:
    """Once a code is exact, so are those that extend it, and they need no fitting."""
    errors: dict[CodeSpec, float] = {}
    for spec in specs:
        errors[spec] = 0.0 if _exact_prefix(errors, spec) else context.ladders[slot].error(spec)
    return errors


def _exact_prefix(errors: dict[CodeSpec, float], spec: CodeSpec) -> bool:
    shorter = (CodeSpec(stages, spec.pool_size) for stages in range(1, spec.stages + 1))
    return any(errors.get(prefix, 1.0) <= _EXACT for prefix in shorter)


def _looked_up(context: StudyContext, slot: Slot, spec: CodeSpec) -> Swap:
    return swap_for(context, slot.layer, context.ladders[slot].restored(spec))


def swap_for(context: StudyContext, layer: int, restored: Tensor) -> Swap:
    """Given a ladder's rows. For a first layer, or for the held users while the layers below are exact."""
    if layer:
        return lambda batch, exact: restored[batch.rows[:, -exact.shape[1] :]]
    return lambda batch, _: restored[torch.searchsorted(context.held_items, batch.items.contiguous())]


def _joint(context: StudyContext, probe: Probe) -> Callable[[Choice], Tensor]:
    """Each user's KL with every slot compressed."""

    def swap(slot: Slot, spec: CodeSpec) -> Swap:
        if not slot.layer:
            return _looked_up(context, slot, spec)
        pool = context.ladders[slot].pool(spec)
        return lambda _, exact: torch.cat([pool(x) for x in exact.flatten(0, 1).split(256)]).view(exact.shape)

    return cache(
        lambda choice: probe.divergence(
            dict(zip(context.slots, map(swap, context.slots, choice), strict=True))
        )
    )


def _contest(
    costs: Costs, budget: int, choosing: Callable[[Choice], Tensor], checking: Callable[[Choice], Tensor]
) -> tuple[Choice, dict[str, Any]]:
    """The uniform code is picked on the scoring users themselves, so any luck favours it."""
    log.info("  comparing plans of %d bytes", budget)
    uniform = cheapest_uniform(costs, budget, _FINALISTS)
    finalists = cheapest(costs, budget * len(costs) // 2, _FINALISTS) + uniform[:1]
    plan = min(finalists, key=lambda choice: with_size(float(choosing(choice).mean()), choice))
    rival = min(uniform, key=lambda choice: float(checking(choice).mean()))
    ours, theirs = checking(plan), checking(rival)
    return plan, {
        "plan": describe_codes(codes_of(plan)),
        "kl": float(ours.mean()),
        "uniform": describe_codes(codes_of(rival))[0],
        "uniform_kl": float(theirs.mean()),
        "less_kl": bootstrap(ours, theirs, statistic=lambda a, b: (b - a) / (b + _EXACT)),
    }


def _frontier(costs: Mapping[CodeSpec, float]) -> tuple[list[int], list[float]]:
    sizes = sorted({spec.nbytes for spec in costs})
    return sizes, [
        max(1e-5, min(cost for spec, cost in costs.items() if spec.nbytes <= size)) for size in sizes
    ]
