"""Whether one index could serve both keys and values."""

from typing import Any

import torch
from torch import Tensor

from ckv_offline.compression.plan import describe_codes
from ckv_offline.compression.pool_start import assign, fit_stage
from ckv_offline.metrics.intervals import event_mean
from ckv_offline.research.studies import shared_codes
from ckv_offline.research.studies.context import StudyContext
from ckv_offline.research.studies.finding import Bars, Finding, NoChange, Setting, spread
from ckv_offline.research.studies.sampling.trace import Slot

QUESTION = "Should K and V share an index?"

_SPLITS = ((0, 8), (4, 6), (8, 4), (10, 3))  # Bits in common, and for each of K and V: always 16 in all.
_ROWS = 24_576
_NEAR_EXACT = 0.01  # Less error than this is no gain.
_PRIORS = (1.0, 4.0, 16.0, 64.0, 256.0, 4096.0, 1e9)


def run(context: StudyContext) -> Finding:
    figures: dict[str, Any] = {}
    control, errors = {}, {}
    generator = torch.Generator().manual_seed(context.seed)
    for layer in range(context.config.layers):
        slots, name = (Slot(layer, "key"), Slot(layer, "value")), f"layer {layer + 1}"
        ladders = [context.ladders[slot] for slot in slots]
        fitting, held = (
            [
                trace[slot][:: -(-len(trace.item) // _ROWS)] / ladder.variance**0.5
                for slot, ladder in zip(slots, ladders, strict=True)
            ]
            for trace in (context.fitting, context.held)
        )
        errors[name] = {
            f"{common}+{own}+{own}": split_error(fitting, held, common, own, context.seed)
            for common, own in _SPLITS
        }
        (_, keys, held_keys), (_, values, held_values) = (ladder.stage(256) for ladder in ladders)
        saved = event_mean(saved_bits(keys, values, held_keys, held_values), context.held.user)
        shuffled = keys[torch.randperm(len(keys), generator=generator)]
        figures[name] = {"error": errors[name], "saved_bits": saved.value}
        control[name] = {
            "saved_bits": saved,
            "shuffled_bits": float(saved_bits(shuffled, values, held_keys, held_values).mean()),
        }
    gains = {
        name: 1 - max(min(e.values()), _NEAR_EXACT) / max(e["0+8+8"], _NEAR_EXACT)
        for name, e in errors.items()
    }
    costs = shared_codes.costs_alone(context)
    codes = shared_codes.chosen(context, costs)
    for found, by_code in zip(figures.values(), costs, strict=True):
        found["kl_alone"] = dict(zip(describe_codes(tuple(by_code)), by_code.values(), strict=True))
    return Finding(
        (
            f"Knowing K's 8-bit index saves {spread((f['saved_bits'] for f in figures.values()), '.1f')} "
            f"bits of V's, and the best split of 16 bits has {spread(gains.values())} less error than "
            "separate indices.",
            "The format can share a whole code, though not a part of one, so each layer tries those, by KL.",
        ),
        figures,
        control,
        Bars.of(
            "held-out error, share of variance", errors, {split: f"{split} bits" for split in errors[name]}
        ),
        Setting(f"Share codes: {'; then '.join(describe_codes(codes))}.", context.plan.with_codes(codes))
        if any(code.shared for code in codes)
        else NoChange("Separate codes do better than any that K and V would share."),
    )


def split_error(fitting: list[Tensor], held: list[Tensor], common: int, own: int, seed: int) -> float:
    """The mean of K's and V's squared errors, with one index of `common` bits and one each of `own` bits."""
    joint = torch.cat(fitting, 1), torch.cat(held, 1)
    if common:
        joint = _residuals(*joint, common, seed)
    sides = zip(*(part.chunk(2, dim=1) for part in joint), strict=True)
    return sum(float(_residuals(a, b, own, seed)[1].square().sum(1).mean()) for a, b in sides) / 2


def saved_bits(first: Tensor, second: Tensor, held_first: Tensor, held_second: Tensor) -> Tensor:
    """What knowing `first` takes off each held-out `second`'s code length.

    Counting would overstate the mutual information of so large a table. This saving is one that a coder
    could really make. The table's smoothing is chosen by leaving one out.
    """
    size = int(torch.cat((first, second, held_first, held_second)).max()) + 1
    table = (first * size + second).bincount(minlength=size**2).view(size, size).double()
    alone, totals = (table.sum(0) + 0.5) / (len(first) + 0.5 * size), table.sum(1)

    def gains(a: Tensor, b: Tensor, prior: float, own: int) -> Tensor:
        return ((table[a, b] - own + prior * alone[b]) / (totals[a] - own + prior) / alone[b]).log2()

    prior = max(_PRIORS, key=lambda prior: float(gains(first, second, prior, 1).mean()))
    return gains(held_first, held_second, prior, 0)


def _residuals(fitting: Tensor, held: Tensor, bits: int, seed: int) -> tuple[Tensor, Tensor]:
    rows = fit_stage(fitting.contiguous(), 2**bits, seed)
    return fitting - rows[assign(fitting, rows)], held - rows[assign(held, rows)]
