"""The ablations between ways to distil."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ckv_offline.research.ablations.context import AblationContext, Outcome
from ckv_offline.research.ablations.row import Row, contrasts, ranking_row
from ckv_offline.research.ablations.scoring import discount_for, score
from ckv_offline.research.ablations.verdict import Contrast, verdict
from ckv_offline.research.studies import readout
from ckv_offline.research.studies.context import StudyContext
from ckv_offline.research.studies.options import StudyOptions

_TENTH = 0.1
_DRAWS = 3
_AUDIT_SAMPLE = 32_768


def noise(context: AblationContext) -> Iterator[Row]:
    """Not methods: how far two plain runs differ, and what distillation does at all."""
    for name, code, ours in (
        ("Another seed", "default", context.distilled("default", draw=1)),
        ("No distillation", "default", context.start("default")),
        ("No distillation", "paper", context.start("paper")),
    ):
        row = ranking_row(context, (name, "plain distillation", code), ours, context.distilled(code))
        yield replace(row, verdict="reference")


def structure(context: AblationContext) -> Iterator[Row]:
    for methods in ({"structure": 0.5}, {"structure": 0.5, "high_band": 0.1}):
        names = _shown(methods), "plain distillation", "default"
        yield ranking_row(
            context, names, context.distilled("default", 0, **methods), context.distilled("default")
        )


def bottleneck(context: AblationContext) -> Iterator[Row]:
    plain = context.distilled("paper")
    before = _audit(context, plain)
    trials: tuple[dict[str, Any], ...] = (
        {"bottleneck": 0.01},
        {"bottleneck": 0.01, "bottleneck_prior": "index"},
        {"bottleneck": 0.1},
    )
    for methods in trials:
        ours = context.distilled("paper", 0, **methods)
        after = _audit(context, ours)
        change, reach = after["mean"] - before["mean"], math.hypot(after["reach"], before["reach"])
        read = Contrast(after["mean"], before["mean"], change - reach, change + reach, lower_is_better=True)
        names = _shown(methods), "no penalty", "paper"
        yield ranking_row(context, names, ours, plain, aim=("items read back", read), readout=[after, before])


def popularity(context: AblationContext) -> Iterator[Row]:
    """The control is discounted until it covers as many items. Both leave the teacher on purpose."""
    plain = context.distilled("default")
    for methods in ({"popularity": 1.0}, {"popularity": 5.0}):
        ours = context.distilled("default", 0, **methods)
        coverage = score(context, ours, "validation").coverage
        discount = discount_for(context, plain, coverage)
        quality = contrasts(context, ours, [plain], discount=discount)[0]
        test = contrasts(context, ours, [plain], "test", discount)[0] if len(context.cases["test"]) else None
        facts = {
            "coverage": coverage,
            "control_coverage": score(context, plain, "validation", discount).coverage,
            "plain_coverage": score(context, plain, "validation").coverage,
            "discount": discount,
        }
        names = _shown(methods), f"scores − {discount:.2f} × log popularity", "default"
        aim = f"NDCG@10 at {coverage:.0%} coverage"
        yield Row(
            *names, aim, quality, "NDCG@10", quality, None, verdict(quality, quality, None), test, facts
        )


def users(context: AblationContext) -> Iterator[Row]:
    """Choosing users also chooses how many events there are, so one control has as many."""
    methods = {"user_share": _TENTH, "user_choice": "spice"}
    ours = context.distilled("default", 0, **methods)
    events = ours.facts["event_share"]
    method = f"{_shown(methods)} ({events:.0%} of events, {_seconds(ours):.0f} s)"
    as_long = _seconds(ours) / _seconds(context.distilled("default"))
    for wanted, draws in ((_TENTH, _DRAWS), (as_long, 1), (events, _DRAWS)):
        share = min(1.0, max(0.01, round(wanted, 2)))
        controls = [
            context.distilled("default", draw, user_share=share, user_choice="random")
            for draw in range(draws)
        ]
        control = f"a random {share:.0%} ({sum(map(_seconds, controls)) / draws:.0f} s)"
        yield ranking_row(context, (method, control, "default"), ours, *controls)


def private_dropout(context: AblationContext) -> Iterator[Row]:
    methods = {"private_dropout": 0.25}
    missing = contrasts(
        context, context.without_private("paper", **methods), [context.without_private("paper")]
    )
    yield ranking_row(
        context,
        (_shown(methods), "no dropout", "paper"),
        *(context.distilled("paper", 0, **methods), context.distilled("paper")),
        aim=("KL with no private values", missing[1]),
        ndcg_with_no_private_values=missing[0],
    )


def private_clip(context: AblationContext) -> Iterator[Row]:
    """Neither side is distilled, so that nothing but the int8 step differs."""
    methods = {"private_clip": 0.01}
    names = _shown(methods), "min-max scaling", "paper"
    yield ranking_row(context, names, context.start("paper", **methods), context.start("paper"))


def _audit(context: AblationContext, outcome: Outcome) -> dict[str, Any]:
    """The share of items that the readout study gets from a layer's whole code, averaged over layers."""
    options = StudyOptions(sample=_AUDIT_SAMPLE, seed=context.settings.seed)
    found = readout.run(
        StudyContext(context.full, context.split.train, options, replace(context.full, model=outcome.model))
    )
    layers = [found.control[name]["whole code"] for name in found.figures["accuracy"]]
    return {
        "mean": sum(layer.value for layer in layers) / len(layers),
        "reach": sum(layer.high - layer.low for layer in layers) / (2 * len(layers)),
        **found.figures["accuracy"],
    }


def _seconds(outcome: Outcome) -> float:
    return float(outcome.facts["cpu_seconds"])


def _shown(methods: dict[str, Any]) -> str:
    """As in a config file."""
    return ", ".join(f"`{name} = {value!r}`".replace("'", '"') for name, value in methods.items())
