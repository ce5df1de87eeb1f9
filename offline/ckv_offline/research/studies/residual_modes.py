"""Whether each pool entry's residuals vary along directions of their own."""

from typing import Any

import torch
from torch import Tensor

from ckv_kernels.layout import MAX_STAGES, CodeSpec
from ckv_offline.research.studies.context import StudyContext
from ckv_offline.research.studies.finding import Bars, Finding, NoChange, Outcome, Setting, listed, spread
from ckv_offline.research.studies.sampling.ladder import TINY
from ckv_offline.research.studies.sampling.trace import Slot
from ckv_offline.research.studies.svd import spectrum

QUESTION = "Would a private direction for each pool entry help?"

_MODES = 4
_LEAST_ROWS = 50
_CLEARLY = 0.9


def run(context: StudyContext) -> Finding:
    figures: dict[str, Any] = {}
    size, control = min(256, context.options.max_pool), {}
    generator = torch.Generator().manual_seed(context.seed)
    for slot, ladder in context.ladders.items():
        rows, fitted, held = ladder.stage(size)
        fitting, testing = ladder.fitting - rows[fitted], context.held[slot] - rows[held]
        shuffled = fitted[torch.randperm(len(fitted), generator=generator)]
        one, each, null = (
            (mode_errors(fitting, labels, testing, tested) / ladder.variance).tolist()
            for labels, tested in ((0 * fitted, 0 * held), (fitted, held), (shuffled, held))
        )
        second = ladder.stage(size, 1)
        staged = float((testing - second[0][second[2]]).square().sum(1).mean()) / ladder.variance
        figures[str(slot)] = {"one_basis_error": one, "per_entry_error": each, "second_stage_error": staged}
        control[str(slot)] = {"shuffled_entries_error": null}
    first = {
        name: {
            "one": found["one_basis_error"][0],
            "each": found["per_entry_error"][0],
            "stage": found["second_stage_error"],
            "null": control[name]["shuffled_entries_error"][0],
        }
        for name, found in figures.items()
    }
    wins = [
        name
        for name, e in first.items()
        if e["each"] < _CLEARLY * min(e["one"], e["stage"], e["null"]) - TINY
    ]
    basis_bytes = 2 * size * context.config.width
    columns = {
        "one": "one direction",
        "each": "one for each entry",
        "null": "entries shuffled",
        "stage": "second stage",
    }
    return Finding(
        (
            f"A second byte leaves {spread(e['one'] for e in first.values())} of the variance as a private "
            f"value, {spread(e['each'] for e in first.values())} with a direction for each entry, and "
            f"{spread(e['stage'] for e in first.values())} as a second stage.",
            f"Directions for each entry would add {basis_bytes:,} bytes to a pool, and the format does not "
            "have them, so this is a reported saving only.",
        ),
        {**figures, "basis_bytes_per_mode": basis_bytes},
        control,
        Bars.of("held-out error, share of variance", first, columns),
        _outcome(context, wins),
    )


def _outcome(context: StudyContext, wins: list[str]) -> Outcome:
    """A stage is the format's nearest thing to a direction for each entry, and costs the same byte."""

    def staged(slots: list[Slot], spec: CodeSpec) -> CodeSpec:
        if not spec.private or spec.index_bytes > 1 or spec.stages == MAX_STAGES:
            return spec
        other, ladder = (
            CodeSpec(spec.stages + 1, spec.pool_size, spec.private - 1),
            context.ladders[slots[-1]],
        )
        return other if ladder.error(other) < _CLEARLY * ladder.error(spec) else spec

    plan, changed = context.revised(staged)
    if changed:
        return Setting(f"Trade a private value for a stage in {listed(map(str, changed))}.", plan)
    modes = (
        f", and no setting offers the directions for each entry that would help {listed(wins)}"
        if wins
        else ""
    )
    return NoChange(f"The plan has no private value that a stage would beat{modes}.")


def mode_errors(fitting: Tensor, fitted: Tensor, held: Tensor, entries: Tensor) -> Tensor:
    """The held-out squared error left by 1, 2, … modes of each entry. A rare entry has the common modes."""
    common, removed = spectrum(fitting)[1][:, :_MODES], []
    for entry in entries.unique():
        own = fitting[fitted == entry]
        modes = spectrum(own)[1][:, :_MODES] if len(own) >= _LEAST_ROWS else common
        removed.append((held[entries == entry] @ modes).square().sum(0))
    return (held.square().sum() - torch.stack(removed).sum(0).cumsum(0)).clamp(min=0) / len(held)
