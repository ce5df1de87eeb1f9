"""The contests between ways to distil."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ckv_offline.research.ablations.context import Arena, Outcome
from ckv_offline.research.ablations.row import Row, contrasts, ranking_row
from ckv_offline.research.ablations.scoring import discount_for, score
from ckv_offline.research.ablations.verdict import Contrast, verdict
from ckv_offline.research.studies import readout
from ckv_offline.research.studies.context import Lab
from ckv_offline.research.studies.options import StudyOptions

_TENTH = 0.1
_DRAWS = 3
_AUDIT_SAMPLE = 32_768


def noise(arena: Arena) -> Iterator[Row]:
    """Not methods: how far two plain runs differ, and what distillation does at all."""
    for name, code, ours in (
        ("Another seed", "default", arena.distilled("default", draw=1)),
        ("No distillation", "default", arena.start("default")),
        ("No distillation", "paper", arena.start("paper")),
    ):
        row = ranking_row(arena, (name, "plain distillation", code), ours, arena.distilled(code))
        yield replace(row, verdict="reference")


def structure(arena: Arena) -> Iterator[Row]:
    for methods in ({"structure": 0.5}, {"structure": 0.5, "high_band": 0.1}):
        names = _shown(methods), "plain distillation", "default"
        yield ranking_row(arena, names, arena.distilled("default", 0, **methods), arena.distilled("default"))


def bottleneck(arena: Arena) -> Iterator[Row]:
    plain = arena.distilled("paper")
    before = _audit(arena, plain)
    trials: tuple[dict[str, Any], ...] = (
        {"bottleneck": 0.01},
        {"bottleneck": 0.01, "bottleneck_prior": "index"},
        {"bottleneck": 0.1},
    )
    for methods in trials:
        ours = arena.distilled("paper", 0, **methods)
        after = _audit(arena, ours)
        change, reach = after["mean"] - before["mean"], math.hypot(after["reach"], before["reach"])
        read = Contrast(after["mean"], before["mean"], change - reach, change + reach, lower_is_better=True)
        names = _shown(methods), "no penalty", "paper"
        yield ranking_row(arena, names, ours, plain, aim=("items read back", read), readout=[after, before])


def popularity(arena: Arena) -> Iterator[Row]:
    """The control is discounted until it covers as many items. Both leave the teacher on purpose."""
    plain = arena.distilled("default")
    for methods in ({"popularity": 1.0}, {"popularity": 5.0}):
        ours = arena.distilled("default", 0, **methods)
        coverage = score(arena, ours, "validation").coverage
        discount = discount_for(arena, plain, coverage)
        quality = contrasts(arena, ours, [plain], discount=discount)[0]
        test = contrasts(arena, ours, [plain], "test", discount)[0] if len(arena.cases["test"]) else None
        facts = {
            "coverage": coverage,
            "control_coverage": score(arena, plain, "validation", discount).coverage,
            "plain_coverage": score(arena, plain, "validation").coverage,
            "discount": discount,
        }
        names = _shown(methods), f"scores − {discount:.2f} × log popularity", "default"
        aim = f"NDCG@10 at {coverage:.0%} coverage"
        yield Row(
            *names, aim, quality, "NDCG@10", quality, None, verdict(quality, quality, None), test, facts
        )


def users(arena: Arena) -> Iterator[Row]:
    """Choosing users also chooses how many events there are, so one control has as many."""
    methods = {"user_share": _TENTH, "user_choice": "spice"}
    ours = arena.distilled("default", 0, **methods)
    events = ours.facts["event_share"]
    method = f"{_shown(methods)} ({events:.0%} of events, {_seconds(ours):.0f} s)"
    as_long = _seconds(ours) / _seconds(arena.distilled("default"))
    for wanted, draws in ((_TENTH, _DRAWS), (as_long, 1), (events, _DRAWS)):
        share = min(1.0, max(0.01, round(wanted, 2)))
        controls = [
            arena.distilled("default", draw, user_share=share, user_choice="random") for draw in range(draws)
        ]
        control = f"a random {share:.0%} ({sum(map(_seconds, controls)) / draws:.0f} s)"
        yield ranking_row(arena, (method, control, "default"), ours, *controls)


def private_dropout(arena: Arena) -> Iterator[Row]:
    methods = {"private_dropout": 0.25}
    missing = contrasts(arena, arena.without_private("paper", **methods), [arena.without_private("paper")])
    yield ranking_row(
        arena,
        (_shown(methods), "no dropout", "paper"),
        *(arena.distilled("paper", 0, **methods), arena.distilled("paper")),
        aim=("KL with no private values", missing[1]),
        ndcg_with_no_private_values=missing[0],
    )


def private_clip(arena: Arena) -> Iterator[Row]:
    """Neither side is distilled, so that nothing but the int8 step differs."""
    methods = {"private_clip": 0.01}
    names = _shown(methods), "min-max scaling", "paper"
    yield ranking_row(arena, names, arena.start("paper", **methods), arena.start("paper"))


def _audit(arena: Arena, outcome: Outcome) -> dict[str, Any]:
    """The share of items that the readout study gets from a layer's whole code, averaged over layers."""
    options = StudyOptions(sample=_AUDIT_SAMPLE, seed=arena.settings.seed)
    found = readout.run(Lab(arena.full, arena.split.train, options, replace(arena.full, model=outcome.model)))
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
