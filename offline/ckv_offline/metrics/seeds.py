"""A method beside its control on three seeds, and the rule that judges it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

SEEDS = (0, 1, 2)
MARGIN = 0.05  # Two plain seeds' NDCG@10 differ by about 4%.


@dataclass(frozen=True)
class Figures:
    """One for each seed, and none from a test split."""

    name: str
    ours: Sequence[float]
    control: Sequence[float]
    lower_is_better: bool

    @property
    def lead(self) -> int:
        """1 if ours is better on every seed and by the margin on average, −1 if it is so worse, or 0."""
        sign = -1 if self.lower_is_better else 1
        gains = [sign * (a - b) for a, b in zip(self.ours, self.control, strict=True)]
        large = abs(fmean(gains)) >= MARGIN * abs(fmean(self.control))
        return large * (int(min(gains) > 0) - int(max(gains) < 0))


@dataclass
class SeededRow:
    method: str
    control: str
    setup: str
    aim: Figures
    guard: Figures | None = None  # What must not suffer.
    facts: dict[str, Any] = field(default_factory=dict)
    verdict: str = field(init=False)

    def __post_init__(self) -> None:
        costly = self.guard is not None and self.guard.lead < 0
        if self.aim.lead > 0:
            self.verdict = "trades" if costly else "wins"
        else:
            self.verdict = "loses" if costly or self.aim.lead < 0 else "ties"
