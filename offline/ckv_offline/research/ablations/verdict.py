"""The rule that names a winner. It reads validation figures only."""

from dataclasses import dataclass

from torch import Tensor

from ckv_offline.metrics.intervals import bootstrap
from ckv_offline.metrics.seeds import MARGIN

FORMAT_MARGIN = 0.2  # A new cache format costs new kernels, so it must gain more.


@dataclass(frozen=True)
class Contrast:
    """A method's figure and its control's, with a 95% interval for the difference."""

    ours: float
    control: float
    low: float
    high: float
    lower_is_better: bool

    @classmethod
    def paired(cls, ours: Tensor, control: Tensor, *, lower_is_better: bool) -> "Contrast":
        """From each user's figure."""
        _, low, high = bootstrap(ours - control)
        return cls(float(ours.mean()), float(control.mean()), low, high, lower_is_better)

    def better(self, margin: float) -> bool:
        return self._moved(-1 if self.lower_is_better else 1, margin)

    def worse(self, margin: float) -> bool:
        return self._moved(1 if self.lower_is_better else -1, margin)

    def _moved(self, sign: int, margin: float) -> bool:
        clear = min(sign * self.low, sign * self.high) > 0
        return clear and sign * (self.ours - self.control) >= margin * abs(self.control)


def verdict(aim: Contrast, quality: Contrast, divergence: Contrast | None, margin: float = MARGIN) -> str:
    """`aim` is what the method is for. It must gain there, and lose neither quality nor closeness."""
    costly = quality.worse(0) or (divergence is not None and divergence.worse(MARGIN))
    if aim.better(margin):
        return "trades" if costly else "wins"
    return "loses" if costly or aim.worse(MARGIN) else "ties"
