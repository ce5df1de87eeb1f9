"""What scoring needs of a user's past beside the codes: the trail, and the items that the encoder lacks.

Those items may get a score later, from a refresh or the catalogue, and the cached state must hold then too.
"""

from array import array
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ckv_models.cache_layout import SPARE_EVENTS
from ckv_models.config import ModelConfig
from ckv_models.trail import GAP_BITS, gap_bucket, short_trail, trail

_BYTES_PER_ID = 64  # Beside its text: a pointer and the string's header.

Token = tuple[int, int]
"""An event that the encoder knows: (time in Unix microseconds, number). See `ModelConfig.event_numbers`."""


class UnknownEvent(NamedTuple):
    """One that counts by its type, on an item that the encoder lacks."""

    time: int
    item_id: str
    type: int


Arrival = Token | UnknownEvent


class Past(NamedTuple):
    """It is replaced and never changed, so a result can refer to it without a copy."""

    trail: array = array("I")  # An item past the encoder's last is one of `unknown`, in their order.
    times: array = array("q")  # Of the trail's last SPARE_EVENTS + 1 events.
    unknown: tuple[str, ...] = ()  # From the whole history.
    unknown_bytes: int = 0

    @property
    def nbytes(self) -> int:
        return 4 * len(self.trail) + 8 * len(self.times) + self.unknown_bytes

    def knowing(self, item_ids: Iterable[str]) -> "Past":
        """`item_ids` are not among `unknown` yet."""
        if not (new := tuple(dict.fromkeys(item_ids))):
            return self
        size = sum(_BYTES_PER_ID + len(item_id.encode()) for item_id in new)
        return self._replace(unknown=self.unknown + new, unknown_bytes=self.unknown_bytes + size)


NO_PAST = Past()


def known_only(events: Sequence[Arrival]) -> list[Token]:
    return [event for event in events if len(event) == 2]


class Pasts:
    """Makes and extends pasts. In a model of visits, events at one time go by item id and then by type."""

    def __init__(self, config: ModelConfig, item_ids: Sequence[str]) -> None:
        self._config, self._item_ids, self._length = config, item_ids, config.history or 0

    def whole(self, events: Sequence[Arrival], unknown: Iterable[str]) -> Past:
        """`events` are a history's newest, in time order. `unknown` is of all the history."""
        past = NO_PAST.knowing((*unknown, *(event[1] for event in events if len(event) == 3)))
        if not self._length:
            return past
        entries = self._entries(past, events)
        if self._config.visits:
            entries.sort(key=lambda entry: self._place(past, entry))
        times, numbers = np.array(entries[-self._length :], np.int64).reshape(-1, 2).T
        newest = array("q", times[-SPARE_EVENTS - 1 :].tolist())
        return past._replace(trail=array("I", trail(numbers, times).tobytes()), times=newest)

    def appended(self, past: Past, token: Token) -> Past | None:
        """`after`, quickly, for a known event that follows all the others. None if it does not."""
        (time, number), (entries, times, unknown, unknown_bytes) = token, past
        if not times or time <= times[-1]:
            return None
        kind, item = divmod(number, self._config.items)
        entries = entries[-self._length :]
        entries[-1] |= gap_bucket(time - times[-1])
        entries.append((item * self._config.type_count + kind) << GAP_BITS)
        (times := times[:]).append(time)
        del entries[: -self._length], times[: -min(SPARE_EVENTS + 1, self._length)]
        return Past(entries, times, unknown, unknown_bytes)

    def after(self, past: Past, events: Sequence[Arrival]) -> Past | None:
        """`events` are in the order of their arrival. None if one is too late to place."""
        past = past.knowing(e[1] for e in events if len(e) == 3 and e[1] not in past.unknown)
        if not (self._length and (entries := self._entries(past, events))):
            return past
        held = len(past.times)
        newest = [*zip(past.times, (entry >> GAP_BITS for entry in past.trail[-held:]), strict=True)]
        is_all, first = held < min(SPARE_EVENTS + 1, self._length), held
        for entry in entries:
            place = bisect_right(newest, self._place(past, entry), key=lambda each: self._place(past, each))
            if not (place or is_all):
                return None
            newest.insert(place, entry)
            first = min(first, max(place - 1, 0))  # The event before it has a new gap.
        times, numbers = zip(*newest, strict=True)
        changed = array("I", short_trail(numbers[first:], times[first:]))
        whole = past.trail[: len(past.trail) - held + first] + changed
        return past._replace(
            trail=whole[-self._length :], times=array("q", times[-min(SPARE_EVENTS + 1, self._length) :])
        )

    def _entries(self, past: Past, events: Sequence[Arrival]) -> list[Token]:
        """Their times, and their numbers in a trail."""
        items, types = self._config.items, self._config.type_count
        if not self._config.own_new_items:
            events = known_only(events)
        lacks = any(len(event) == 3 for event in events)
        numbers = {item_id: number for number, item_id in enumerate(past.unknown, items)} if lacks else {}
        return [
            (e[0], numbers[e[1]] * types + e[2] if len(e) == 3 else e[1] % items * types + e[1] // items)
            for e in events
        ]

    def _place(self, past: Past, entry: Token) -> tuple:
        if not self._config.visits:
            return entry[:1]
        item, kind = divmod(entry[1], self._config.type_count)
        later = item - self._config.items
        return entry[0], self._item_ids[item] if later < 0 else past.unknown[later], kind
