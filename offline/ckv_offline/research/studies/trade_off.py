"""What compression costs and saves against the full cache, and the plan against the default code."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from ckv_models.bundle import Bundle
from ckv_offline.metrics.intervals import Estimate, event_mean
from ckv_offline.research.studies.context import StudyContext
from ckv_offline.research.studies.validation import Validation

ServingCosts = Callable[[dict[str, Bundle]], dict[str, dict[str, float]]]
"""Each bundle's `step_us`, `bytes_per_user` and `pool_bytes`. Offline code cannot import the engine."""


class Comparison(NamedTuple):
    figures: dict[str, dict[str, Any]]  # The rival's, and then ours.
    lines: list[str]


def trade_offs(
    context: StudyContext, validation: Validation, costs: ServingCosts | None
) -> tuple[Comparison, Comparison]:
    """The second is empty if the plan is the default code."""
    models = {"full": context.full, "compressed": context.compressed}
    if context.plan != context.default:
        distilled = bool(context.plan.settings)
        models["default"] = validation.model(context.default, distilled)
        models["plan"] = validation.model(context.plan, distilled)
    each = {name: validation.scores(model).ndcg for name, model in models.items()}
    timed = costs({name: replace(context.bundle, model=m) for name, m in models.items()}) if costs else {}
    figures = {
        name: {"ndcg@10": float(each[name].mean()), "kv_bytes_per_event": model.config.kv_bytes_per_event}
        | timed.get(name, {})
        for name, model in models.items()
    }

    def compared(rival: str, ours: str, lines: Callable[..., list[str]]) -> Comparison:
        if ours not in models:
            return Comparison({}, [])
        change = event_mean(each[ours] - each[rival], validation.users)
        pair = {name: figures[name] for name in (rival, ours)}
        return Comparison(pair, lines(context, *pair.values(), change, len(validation.users)))

    return compared("full", "compressed", _against_full), compared("default", "plan", _against_default)


def _against_full(
    context: StudyContext, full: dict[str, Any], ours: dict[str, Any], change: Estimate, cases: int
) -> list[str]:
    subject = "the plan" if context.plan.settings else "the plan before distillation"
    subject = "the compressed bundle" if context.given else subject
    lines = [
        f"Validation NDCG@10 is {ours['ndcg@10']:.4f} for {subject}, "
        f"and {full['ndcg@10']:.4f} with the full cache: a change of {change:+.4f} over {cases:,} cases."
    ]
    if "step_us" in ours:
        saved = full["bytes_per_user"] - ours["bytes_per_user"]
        repaid = f", which {ours['pool_bytes'] // saved + 1:,} users repay" if saved > 0 else ""
        lines += [
            f"A user with a full window takes {ours['bytes_per_user']:,} bytes in all, against "
            f"{full['bytes_per_user']:,}. The pools take {ours['pool_bytes']:,} bytes{repaid}.",
            f"A request takes {ours['step_us']:,.0f} µs in the engine on this CPU, against "
            f"{full['step_us']:,.0f} µs with the full cache.",
        ]
    return lines


def _against_default(
    _: StudyContext, default: dict[str, Any], plan: dict[str, Any], change: Estimate, cases: int
) -> list[str]:
    def both(key: str, unit: str) -> str:
        return f"{plan[key]:,.0f} {unit} against {default[key]:,.0f} ({plan[key] / default[key] - 1:+.0%})"

    lines = [f"Codes take {both('kv_bytes_per_event', 'bytes an event')} with the default code."]
    if "step_us" in plan:
        lines += [
            f"A user takes {both('bytes_per_user', 'bytes in all')}, "
            f"the pools {both('pool_bytes', 'bytes')}, and a request {both('step_us', 'µs')}."
        ]
    return [
        *lines,
        f"Validation NDCG@10 is {plan['ndcg@10']:.4f} against {default['ndcg@10']:.4f}: {change:+.4f} over "
        f"{cases:,} cases.",
    ]
