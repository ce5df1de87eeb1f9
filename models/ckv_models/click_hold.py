"""When a click model that holds a user's level lets new events move it.

A user's level is their mean logit for some typical items. Each click raises it and each non-click lowers it,
for all candidates alike. Holding it changes no reply's order, and keeps separate replies comparable.

One number is added to all of a reply's logits, which takes the level back to what it was when the request's
period began. So GAUC gains only within a period, and the probabilities get a little worse.
"""

from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

MOST_HELD = 15
"""Events. An older one moves the level whatever its time, since the cache keeps no more beyond the window."""

_NEWCOMERS_EVENTS = 3

_Times = TypeVar("_Times", int, NDArray[np.int64])


@dataclass(frozen=True)
class Hold:
    """Time is cut into periods, and a level is that of the events before the request's period."""

    boundary: int  # Unix microseconds: the last moment of one period.
    period: int
    items: tuple[int, ...]  # The typical ones.

    def __post_init__(self) -> None:
        numbers = self.boundary, self.period, *self.items
        if any(type(x) is not int for x in numbers) or self.period < 1 or min(self.items, default=-1) < 0:
            raise ValueError("a hold needs a boundary, a period above zero, and some items")

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "Hold":
        return cls(fields["boundary"], fields["period"], tuple(fields["items"]))

    @property
    def hours(self) -> float:
        return self.period / 3.6e9

    def settled_until(self, time: _Times) -> _Times:
        """The end of the period before that of `time`."""
        return time - 1 - (time - 1 - self.boundary) % self.period


def held_events(new: NDArray[np.integer], events: NDArray[np.integer], window: int) -> NDArray[np.integer]:
    """How many of a history's `events` leave its level alone, if `new` of them are in the request's period.

    None do if they outnumber the earlier ones by more than a few: a newcomer has no level worth holding.
    """
    held = np.minimum(new, MOST_HELD)
    return held * (held <= np.minimum(events - held, window) + _NEWCOMERS_EVENTS)
