"""What compression costs in accuracy and time, and saves in memory: the first lines of the verdict."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ckv_models.bundle import Bundle
from ckv_offline.data.histories import Cases
from ckv_offline.metrics.intervals import bootstrap
from ckv_offline.metrics.ranks import gains
from ckv_offline.research.studies.context import StudyContext
from ckv_offline.tasks.next_item.ranking import model_ranks

ServingCosts = Callable[[dict[str, Bundle]], dict[str, dict[str, float]]]
"""Each bundle's `step_us`, `bytes_per_user` and `pool_bytes`. Offline code cannot import the engine."""

_MOST_CASES = 5000


def trade_off(
    context: StudyContext, validation: Cases, costs: ServingCosts | None
) -> tuple[dict[str, Any], list[str]]:
    """The figures, and their lines."""
    models = {"full": context.full, "compressed": context.compressed}
    cases = validation.take(validation.groups % -(-len(validation.firsts) // _MOST_CASES) == 0)
    include_seen = context.bundle.rules.include_seen
    each = {name: gains(model_ranks(m, cases, include_seen), 10, cases.groups) for name, m in models.items()}
    figures = {name: {"ndcg@10": float(values.mean())} for name, values in each.items()}
    full, ours = figures.values()
    change = bootstrap(each["compressed"] - each["full"])
    subject = "the compressed bundle" if context.given else "the plan before distillation"
    lines = [
        f"Validation NDCG@10 is {ours['ndcg@10']:.4f} for {subject}, and {full['ndcg@10']:.4f} with the full "
        f"cache: a change of {change:+.4f} over {len(cases.firsts):,} cases."
    ]
    if costs:
        for name, found in costs({n: replace(context.bundle, model=m) for n, m in models.items()}).items():
            figures[name] |= found
        saved = full["bytes_per_user"] - ours["bytes_per_user"]
        repaid = f", which {ours['pool_bytes'] // saved + 1:,} users repay" if saved > 0 else ""
        lines += [
            f"A user with a full window takes {ours['bytes_per_user']:,} bytes in all, against "
            f"{full['bytes_per_user']:,}. The pools take {ours['pool_bytes']:,} bytes{repaid}.",
            f"A request takes {ours['step_us']:,.0f} µs in the engine on this CPU, against "
            f"{full['step_us']:,.0f} µs with the full cache.",
        ]
    return figures, lines
