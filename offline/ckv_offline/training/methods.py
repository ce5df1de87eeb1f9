"""The config file's `[methods]` table."""

import math
from dataclasses import dataclass, fields
from typing import Any

from ckv_models.config import LayerCode
from ckv_models.errors import InputError

_BELOW_ONE = ("private_dropout", "category_dropout", "private_clip", "lookalikes")
_CHOICES = {
    "bottleneck_prior": ("plain", "index"),
    "user_choice": ("random", "spice"),
    "augment_kind": ("energy", "crop"),
}
_NEED_PRIVATE = ("bottleneck", "private_dropout", "private_clip")


@dataclass(frozen=True)
class Methods:
    """docs/methods.md explains each one. A weight or a rate of zero is off."""

    structure: float = 0.0
    """Weights a loss on how attention outputs differ between events."""
    high_band: float = 0.0
    """Weights a loss on their quickest changes."""
    bottleneck: float = 0.0
    """The penalty for each nat in private values."""
    bottleneck_prior: str = "plain"
    """Or `"index"`: only information beyond the first index costs."""
    popularity: float = 0.0
    """Penalises what preferences say about popularity."""
    user_share: float = 1.0
    """The share of users to distil on."""
    user_choice: str = "random"
    """Or `"spice"`, the default once `user_share` is set."""
    private_dropout: float = 0.0
    """The share of histories that lose private values."""
    category_dropout: float = 0.0
    """For clicks: the share of items that lose their category."""
    private_clip: float = 0.0
    """The share of private values that int8 may clip."""
    taxonomy: bool = False
    """Items are placed by their category path too."""
    augment: bool = False
    """Sparse users get extra histories."""
    augment_kind: str = "energy"
    """Or `crop`."""
    lookalikes: float = 0.0
    """Groups of users at least this alike are left out of training."""
    pool_merging: float = 0.0
    """Pools start with this many times their rows, and merge down."""

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if wanted := _unmet(field.name, value):
                raise InputError(f"methods.{field.name} must be {wanted}, not {value!r}")

    @property
    def trades_accuracy(self) -> bool:
        """Whether distillation aims at something that validation accuracy does not show."""
        return bool(self.bottleneck or self.popularity or self.private_dropout)

    def check_codes(self, codes: tuple[LayerCode, ...]) -> None:
        chosen = [name for name in _NEED_PRIVATE if getattr(self, name)]
        if chosen and not any(code.keys.private or code.values.private for code in codes):
            raise InputError(f"methods.{chosen[0]} acts on private values, and these codes have none")
        if chosen and any(code.shared for code in codes):
            raise InputError(f"methods.{chosen[0]} needs separate codes for K and V, and these are shared")

    @classmethod
    def from_table(cls, table: Any) -> "Methods":
        if not isinstance(table, dict):
            raise InputError(f"methods must be a table, headed [methods], not {table!r}")
        if unknown := table.keys() - {field.name for field in fields(cls)}:
            raise InputError(
                f"the [methods] table has an unknown setting: {min(unknown)}; other settings go above it"
            )
        implied: dict[str, Any] = {"user_choice": "spice"} if "user_share" in table else {}
        implied |= {"augment": True} if "augment_kind" in table else {}
        return cls(**implied | table)


def _unmet(name: str, value: Any) -> str | None:
    """What the value should have been, if it is not."""
    if name in _CHOICES:
        return None if value in _CHOICES[name] else " or ".join(_CHOICES[name])
    if name in ("taxonomy", "augment"):
        return None if type(value) is bool else "true or false"
    if type(value) not in (int, float) or not math.isfinite(value) or value < 0:
        return "a number, zero or more"
    if name == "user_share" and not 0 < value <= 1:
        return "above zero and at most 1"
    if name == "pool_merging" and value and not 1 < value <= 4:
        return "zero, or above 1 and at most 4"
    return "below 1" if name in _BELOW_ONE and value >= 1 else None
