"""Whether the pools' rows are all in use, and how far the model's outputs have collapsed onto classes."""

import torch
from torch import Tensor

from ckv_offline.research.studies.context import StudyContext
from ckv_offline.research.studies.finding import Bars, Check, Finding, listed, spread
from ckv_offline.research.studies.sampling.ladder import TINY

QUESTION = "Is the pool healthy?"

_LEAST_USE = 0.1
_CLASSES = 32
_NEGLIGIBLE = 1e-3  # Of the variance. A stage that adds no more has nothing left to tell apart.


def run(context: StudyContext) -> Finding:
    trace, usage = context.compressed_held, {}
    for slot in context.slots:
        pool = slot.pool(context.compressed)
        # A first layer has one vector for each item, and no pool can use more rows than it saw events.
        possible = min(pool.spec.pool_size, perplexity(trace.item) if slot.layer == 0 else len(trace.item))
        variance = float(context.held[slot].var(0, correction=0).sum())
        for stage, index in enumerate(pool.spec.unpack(trace.codes(slot))[0].T):
            # A first stage that gives the common items a row each leaves later stages little to do.
            spent = slot.layer == 0 and context.config.items < 4 * pool.spec.pool_size
            idle = stage and (spent or float(pool.rows[stage][index].var(0).sum()) < _NEGLIGIBLE * variance)
            if not idle and variance > _NEGLIGIBLE:
                usage[f"{slot}, stage {stage + 1}"] = {
                    "rows": pool.spec.pool_size,
                    "rows_used": len(index.unique()),
                    "perplexity": perplexity(index),
                    "share": perplexity(index) / possible,
                }
    if not usage:
        return Finding.inconclusive("This model has no pool in use.", "There is nothing to check.")
    classes = context.item_classes(trace.next_item, _CLASSES)
    shuffled = classes[torch.randperm(len(classes), generator=torch.Generator().manual_seed(context.seed))]
    full, compressed, null = (
        collapse(*pair)
        for pair in ((context.held.output, classes), (trace.output, classes), (trace.output, shuffled))
    )
    starved = [name for name, found in usage.items() if found["share"] < _LEAST_USE]
    return Finding(
        (
            f"The pools' indices reach {spread(found['share'] for found in usage.values())} of the "
            f"perplexity that they could, and the gate is {_LEAST_USE:.0%}.",
            f"Outputs vary {compressed['nc1']:.1f} times as much within a next-item class as between "
            f"classes, and {full['nc1']:.1f} times with the full cache; a rise means that compression blurs "
            "the classes.",
        ),
        {"usage": usage, "collapse": {"full": full, "compressed": compressed}},
        {"collapse_shuffled": null},
        Bars.of("share of the possible perplexity", usage, {"share": "perplexity"}),
        Check(
            not starved,
            f"Few rows are in use in {listed(starved)}: lower that pool_size in plan.json, or compress with "
            "another --seed."
            if starved
            else "Every pool's rows are in use.",
        ),
    )


def perplexity(index: Tensor) -> float:
    """How many equally used rows would have this entropy."""
    return float(torch.special.entr(index.bincount() / len(index)).sum().exp())


def collapse(vectors: Tensor, classes: Tensor) -> dict[str, float]:
    """The variance within classes, over that between them (NC1) and over the squared mean norm (RNC1)."""
    sizes = classes.bincount().clamp(min=1)
    means = vectors.new_zeros(len(sizes), vectors.shape[1]).index_add_(0, classes, vectors) / sizes[:, None]
    within = float((vectors - means[classes]).square().sum(1).mean())
    between = float((means[classes] - vectors.mean(0)).square().sum(1).mean())
    return {
        "nc1": within / (between + TINY),
        "rnc1": within / (float(vectors.norm(dim=1).mean()) ** 2 + TINY),
    }
