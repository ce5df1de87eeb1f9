"""Which heads the model needs for the order of events, and whether compression keeps what order is worth."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ckv_models.sequence import SequenceModel
from ckv_offline.metrics.intervals import bootstrap
from ckv_offline.research.studies.context import StudyContext
from ckv_offline.research.studies.finding import Bars, Check, Finding, NoChange, Outcome, more_bytes
from ckv_offline.research.studies.sampling.panel import Batch, Panel, make_panel

QUESTION = "Does one head carry the order of events?"

_USERS = 1000
_SPAN = 48
_LEAST_HEADS = 4
_LEAST_WORTH = 0.02
_MOST_LOST = 0.2

Head = tuple[int, int]
"""A layer, and a head in it."""


def run(context: StudyContext) -> Finding:
    ordered = make_panel(context.histories, context.users["fitting"][:_USERS], min(context.span, _SPAN))
    generator = torch.Generator().manual_seed(context.seed)
    shuffled = [shuffle_past(batch, generator) for batch in ordered]

    def worth_of_order(model: SequenceModel, silenced: Head | None = None) -> Tensor:
        return _losses(model, shuffled, context.scored_items, silenced) - _losses(
            model, ordered, context.scored_items, silenced
        )

    full, compressed = worth_of_order(context.full), worth_of_order(context.compressed)
    heads = {
        f"layer {layer + 1} head {head + 1}": bootstrap(full - worth_of_order(context.full, (layer, head)))
        for layer in range(context.config.layers)
        for head in range(context.config.heads)
    }
    worth, lost = bootstrap(full), bootstrap(full - compressed)
    top, share = (
        max(heads, key=lambda name: heads[name].value),
        concentration([e.value for e in heads.values()]),
    )
    outcome: Outcome = NoChange("The order of a history is worth too little to check.", inconclusive=True)
    if worth.low > _LEAST_WORTH:
        rests = share > 0.5 and heads[top].low > 0 and len(heads) >= _LEAST_HEADS
        where = f"Order rests on {top}" if rests else "No one head is seen to carry the order"
        layers = [int(top.split()[1])] if rests else range(1, context.config.layers + 1)
        outcome = Check(True, f"{where}, and compression keeps most of its worth.")
        if lost.low > _MOST_LOST * worth.value:
            taken = f"{lost.value / worth.value:.0%}"
            outcome = Check(
                False, f"{where}, and compression takes {taken} of its worth: {more_bytes(layers)}."
            )
    return Finding(
        (
            f"The order of a history is worth {worth:.2f} nats of next-item loss, and compression takes away "
            f"{lost:.2f} of that.",
            f"Silencing {top} removes the most, {share:.0%} of what all heads remove one at a time."
            if heads[top].low > 0
            else "Silencing no single head removes a clear part of it.",
        ),
        {
            "order_nats": worth.value,
            "by_head": {name: e.value for name, e in heads.items()},
            "concentration": share,
        },
        {"order_nats": worth, "lost_to_compression": lost, "by_head": heads},
        Bars(
            "nats of order's worth lost without it", list(heads), {"head": [e.value for e in heads.values()]}
        ),
        outcome,
    )


def concentration(effects: list[float]) -> float:
    """The largest effect's share of the positive ones."""
    positive = [effect for effect in effects if effect > 0]
    return max(positive) / sum(positive) if positive else 0.0


def shuffle_past(batch: Batch, generator: torch.Generator) -> Batch:
    """The newest event stays, since it is the query, and so do the padding and the times."""
    keys = torch.rand(batch.items.shape, generator=generator) + batch.valid
    keys[:, -1] = 3
    order = keys.argsort(1)
    return replace(batch, items=batch.items.gather(1, order), numbers=batch.numbers.gather(1, order))


def _losses(model: SequenceModel, panel: Panel, items: Tensor, silenced: Head | None) -> Tensor:
    def cache(layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        key, value = model.as_cached(layer, key, value)
        if silenced and layer == silenced[0]:
            value.unflatten(-1, (model.config.heads, -1))[..., silenced[1], :] = 0
        return key, value

    outputs = torch.cat([batch.outputs(model, 1, cache)[:, 0] for batch in panel])
    targets = torch.cat([batch.next_items[:, -1] for batch in panel])
    vectors = model.output_head.item_vectors
    others = (outputs @ vectors[items].T).masked_fill_(targets[:, None] == items, -torch.inf)
    return F.softplus(others.logsumexp(1) - (outputs * vectors[targets]).sum(1))
