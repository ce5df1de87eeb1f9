"""What every study returns."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckv_offline.compression.plan import Plan


@dataclass(frozen=True)
class Bars:
    unit: str
    labels: Sequence[str]
    series: dict[str, Sequence[float]]

    @classmethod
    def of(cls, unit: str, rows: dict[str, dict[str, Any]], columns: dict[str, str]) -> "Bars":
        """A group of bars for each row. `columns` maps a row's keys to their names in the legend."""
        series = {name: [row[key] for row in rows.values()] for key, name in columns.items()}
        return cls(unit, list(rows), dict(series))


@dataclass(frozen=True)
class Lines:
    x_label: str
    y_label: str
    series: dict[str, tuple[Sequence[float], Sequence[float]]]
    dashed: dict[str, tuple[Sequence[float], Sequence[float]]] = field(default_factory=dict)  # Same keys.
    log_y: bool = False


@dataclass(frozen=True)
class Setting:
    """A change to the plan, which is kept only if validation agrees."""

    text: str  # What to do.
    plan: Plan
    needs_gain: bool = True  # If not, the study has shown the gain, and validation need only see no loss.
    users: NDArray[np.bool_] | None = None  # Those whose validation cases count, if not all.


@dataclass(frozen=True)
class Check:
    passed: bool
    text: str  # What held, or else what failed and its remedy.


@dataclass(frozen=True)
class NoChange:
    text: str  # The reason.
    inconclusive: bool = False


Outcome = Setting | Check | NoChange


@dataclass(frozen=True)
class Finding:
    summary: tuple[str, str]  # Two plain sentences: what was found, and how to read it.
    figures: dict[str, Any]
    control: dict[str, Any]  # Intervals, and the same figures where there is nothing to find.
    plot: Bars | Lines | None
    outcome: Outcome
    verdict: str | None = None  # A line for the report's main findings.
    listings: dict[str, list[list[str]]] = field(default_factory=dict)  # Long tables, each header first.

    @classmethod
    def inconclusive(cls, reason: str, remedy: str) -> "Finding":
        return cls((reason, remedy), {}, {}, None, NoChange(reason, inconclusive=True))


def spread(values: Iterable[float], form: str = ".0%") -> str:
    """The least and the greatest value, as in "18% to 28%"."""
    ordered = sorted(values)
    low, high = format(ordered[0], form), format(ordered[-1], form)
    return low if low == high else f"{low} to {high}"


def more_bytes(layers: Iterable[int], side: str = "keys and values") -> str:
    """The remedy for a part that compression harms. `layers` count from 1."""
    names = listed(f"layer {layer}" for layer in sorted(set(layers)))
    return f"add 1 to the stages of the {side} of {names} in plan.json, or raise --bytes"


def listed(names: Iterable[str]) -> str:
    *rest, last = names
    return f"{', '.join(rest)} and {last}" if rest else last
