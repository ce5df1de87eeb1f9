"""The contests' results as Markdown tables."""

from collections.abc import Iterable
from statistics import fmean
from typing import Any

from ckv_offline.research.markdown import table

_HEADER = (
    *("Method", "Control", "Data, code", "Aim", "Ours / control", "Difference (95%)"),
    *("Quality", "KL", "Verdict", "Test quality"),
)
_SEEDED_HEADER = ("Method", "Control", "Data", "Aim: ours / control", "By seed", "Guard", "Verdict")


def draw(results: dict[str, dict[str, Any]], ablations: Iterable[str]) -> dict[str, str]:
    """Those tables that have rows, by their markers. `results` are by data set; `ablations` come first."""
    names = dict.fromkeys([*ablations, *(name for found in results.values() for name in found["contests"])])
    rows = [
        (row, data) for n in names for data, found in results.items() for row in found["contests"].get(n, ())
    ]
    tables = {
        "three-seeds": (_SEEDED_HEADER, [_seeded_cells(row, data) for row, data in rows if "setup" in row]),
        "methods": (_HEADER, [_cells(row, data) for row, data in rows if "setup" not in row]),
    }
    return {marker: table(header, body) for marker, (header, body) in tables.items() if body}


def _seeded_cells(row: dict[str, Any], data: str) -> list[str]:
    aim, guard = (
        f"{each['name']}: {fmean(each['ours']):.3g} / {fmean(each['control']):.3g}" if each else ""
        for each in (row["aim"], row["guard"])
    )
    pairs = zip(row["aim"]["ours"], row["aim"]["control"], strict=True)
    seeds = ", ".join(f"{ours - control:+.2g}" for ours, control in pairs)
    return [row["method"], row["control"], f"{data}, {row['setup']}", aim, seeds, guard, row["verdict"]]


def _cells(row: dict[str, Any], data: str) -> list[str]:
    aim = row["aim"]
    return [
        *(row["method"], row["control"], f"{data}, {row['code']}", row["aim_name"], _pair(aim)),
        f"{aim['low']:+.4f} to {aim['high']:+.4f}",
        *(_pair(row["quality"]), _pair(row["divergence"]), row["verdict"], _pair(row["test"])),
    ]


def _pair(contrast: dict[str, Any] | None) -> str:
    """A star marks a difference whose interval excludes zero."""
    if contrast is None:
        return ""
    star = " ∗" if contrast["low"] > 0 or contrast["high"] < 0 else ""
    return f"{contrast['ours']:.4f} / {contrast['control']:.4f}{star}"
