"""What the engine keeps for one user."""

from array import array
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ckv_kernels.cpu.users import HELD, NUMBERS, RECENT, RECENTS, SEEN, SEEN_COUNT, SEEN_ROOM, TIMES
from ckv_models.cache_layout import SPARE_EVENTS, CacheRows
from ckv_server.engine.pasts import NO_PAST, Past, Token

assert RECENT == SPARE_EVENTS + 1

# The state, its two arrays, its version, its id and its place in the cache, as measured on CPython 3.11.
_FIXED_BYTES = 700

Order = Sequence[int] | None
"""Each event number's place among events at one time. None puts those in the order of their arrival."""


def host_bytes(pages: int, seen: int, past: Past) -> int:
    """Of a user with room for that many seen items."""
    return _FIXED_BYTES + 4 * (pages + SEEN + seen) + past.nbytes


def seen_room(seen: int) -> int:
    """With some to spare, so that few steps have to make more."""
    return seen + 8 + min(seen // 32, 56)


class UserState:
    """The newest `held` events lie in `pages`, from the first page's first slot.

    `ckv_kernels.cpu.users` changes its array in place, so `seen` and `recent` hold until its next step.
    """

    __slots__ = (
        "_words",
        "address",
        "charged",
        "history_version",
        "newest_time",
        "pages",
        "past",
        "room",
        "row",
    )

    def __init__(
        self,
        history_version: Hashable = None,
        held: int = 0,
        recent: Sequence[Token] = (),
        seen: Sequence[int] = (),
        past: Past = NO_PAST,
    ) -> None:
        self.history_version = history_version  # Names the exact history that this state encodes.
        self.pages, self.past = array("i"), past
        self.charged = 0  # Host bytes that the cache has counted.
        self.room = 0  # Events that it can take with no change to its pages or its array.
        self.row: int | None = (
            None  # In its last step's vectors. None if it has no event that the model knows.
        )
        self.newest_time = recent[-1][0] if recent else -(2**63)
        words = np.zeros(SEEN + seen_room(len(seen)), np.int32)
        words[[HELD, RECENTS, SEEN_COUNT]] = held, len(recent), len(seen)
        words[SEEN : SEEN + len(seen)] = seen
        self._keep(words)
        if recent:
            self.recent_times[:], self.recent[:] = zip(*recent, strict=True)

    def _keep(self, words: NDArray[np.int32]) -> None:
        words[SEEN_ROOM] = len(words) - SEEN
        self._words, self.address = words, words.ctypes.data

    @property
    def held(self) -> int:
        return self._words.item(HELD)

    @held.setter
    def held(self, events: int) -> None:
        self._words[HELD] = events

    @property
    def seen(self) -> NDArray[np.int32]:
        """Sorted, and from the whole history."""
        return self._words[SEEN : SEEN + self._words.item(SEEN_COUNT)]

    @property
    def recent(self) -> NDArray[np.int32]:
        """The numbers of the last SPARE_EVENTS + 1 events."""
        return self._words[NUMBERS : NUMBERS + self._words.item(RECENTS)]

    @property
    def recent_times(self) -> NDArray[np.int64]:
        return self._words[TIMES : TIMES + 2 * self._words.item(RECENTS)].view(np.int64)

    @property
    def trail(self) -> NDArray[np.uint32]:
        return np.frombuffer(self.past.trail, np.uint32)

    @property
    def host_bytes(self) -> int:
        return host_bytes(len(self.pages), len(self._words) - SEEN, self.past)

    @property
    def seen_to_spare(self) -> int:
        return len(self._words) - SEEN - self._words.item(SEEN_COUNT)

    def make_room(self, seen: int) -> None:
        """For that many more seen items."""
        if seen > self.seen_to_spare:
            words = np.zeros(SEEN + seen_room(len(self.seen) + seen), np.int32)
            words[: len(self._words)] = self._words
            self._keep(words)

    def can_place(self, tokens: Sequence[Token], order: Order) -> bool:
        """False if an event is so late that the codes before it are gone."""
        if not tokens or min(tokens)[0] > self.newest_time or len(recent := self.recent) <= SPARE_EVENTS:
            return True
        oldest = self.recent_times.item(0)
        if order is None:
            return min(tokens)[0] >= oldest
        return min((time, order[item]) for time, item in tokens) >= (oldest, order[recent.item(0)])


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
        return UserState(self.history_version, len(self.records), self.recent, self.seen, self.past)
