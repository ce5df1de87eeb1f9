"""The contests' results as one Markdown table."""

from collections.abc import Iterable
from typing import Any

_HEADER = (
    *("Method", "Control", "Data, code", "Aim", "Ours / control", "Difference (95%)"),
    *("Quality", "KL", "Verdict", "Test quality"),
)


def draw(results: dict[str, dict[str, Any]], ablations: Iterable[str]) -> str:
    """`results` are by data set."""
    rows = [
        _cells(row, data)
        for name in ablations
        for data, found in results.items()
        for row in found["contests"].get(name, ())
    ]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (_HEADER, ["---"] * len(_HEADER), *rows))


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
