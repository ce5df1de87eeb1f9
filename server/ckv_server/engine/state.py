"""What the engine keeps for one user."""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from ckv_models.cache_layout import SPARE_EVENTS, CacheRows
from ckv_server.engine.pasts import NO_PAST, Past, Token

# The state, its four arrays, its version, its id and its place in the cache, as measured on CPython 3.11.
_FIXED_BYTES = 900

Order = Sequence[int] | None
"""Each event number's place among events at one time. None puts those in the order of their arrival."""


@dataclass(slots=True)
class UserState:
    """The newest `held` events lie in `pages`, from the first page's first slot."""

    history_version: Hashable = None  # Names the exact history that this state encodes.
    pages: array = field(default_factory=lambda: array("i"))
    held: int = 0
    recent_times: array = field(default_factory=lambda: array("q"))  # The last SPARE_EVENTS + 1.
    recent_items: array = field(default_factory=lambda: array("i"))
    seen: array = field(default_factory=lambda: array("i"))  # Sorted, and from the whole history.
    past: Past = NO_PAST
    charged: int = 0  # Host bytes that the cache has counted.

    @property
    def host_bytes(self) -> int:
        words = len(self.pages) + 3 * len(self.recent_items) + len(self.seen)
        return _FIXED_BYTES + 4 * words + self.past.nbytes

    def can_place(self, tokens: Sequence[Token], order: Order) -> bool:
        """False if an event is so late that the codes before it are gone."""
        if not tokens or len(self.recent_times) <= SPARE_EVENTS:
            return True
        if order is None:
            return min(tokens)[0] >= self.recent_times[0]
        return min((t, order[item]) for t, item in tokens) >= (
            self.recent_times[0],
            order[self.recent_items[0]],
        )

    def place(self, tokens: Sequence[Token], order: Order) -> int:
        """Puts the events in time order, and returns how many of the newest to encode.

        That is at least one, since the newest event is the query. Call `forget_old` once they are read.
        """
        times, items = self.recent_times, self.recent_items
        first = len(times) - (not tokens)
        for time, item in tokens:
            position = bisect_right(times, time)
            while (
                order
                and position
                and times[position - 1] == time
                and order[items[position - 1]] > order[item]
            ):
                position -= 1
            times.insert(position, time)
            items.insert(position, item)
            first = min(first, position)
        self.held += len(tokens)
        return len(times) - first

    def add_seen(self, tokens: Sequence[Token]) -> None:
        """Replaces the array and never changes it, so that a result can refer to it without a copy."""
        for _, item in tokens:
            position = bisect_left(self.seen, item)
            if position == len(self.seen) or self.seen[position] != item:
                self.seen = self.seen[:position] + array("i", [item]) + self.seen[position:]

    def forget_old(self) -> None:
        del self.recent_times[: -SPARE_EVENTS - 1], self.recent_items[: -SPARE_EVENTS - 1]


@dataclass(frozen=True)
class Snapshot:
    """A user's state outside the paged cache. It belongs to the bundle that encoded it."""

    history_version: Hashable
    records: CacheRows
    recent: list[Token]
    seen: array
    past: Past = NO_PAST

    def state(self) -> UserState:
        """With no pages yet."""
        return UserState(
            self.history_version,
            held=len(self.records),
            recent_times=array("q", [time for time, _ in self.recent]),
            recent_items=array("i", [item for _, item in self.recent]),
            seen=self.seen,
            past=self.past,
        )
