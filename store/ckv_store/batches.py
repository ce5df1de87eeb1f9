"""Many users' events as columns, so that a bulk load makes no Python object for each."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress, groupby
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ckv_store.base import Store
from ckv_store.events import Event, Status

MOST_EVENTS = 1 << 16
"""In one batch."""

_APPEND_EVENTS = 5000  # Few enough that a running server's writes wait only briefly for each commit.


class Texts(NamedTuple):
    padded: NDArray[np.uint8]  # [texts, the longest], in UTF-8. Any bytes may pad them.
    lengths: NDArray[np.int64]

    @classmethod
    def of(cls, texts: Sequence[bytes]) -> "Texts":
        lengths = np.fromiter(map(len, texts), np.int64, len(texts))
        return cls(np.array(texts, f"S{lengths.max(initial=1)}")[:, None].view(np.uint8), lengths)

    def take(self, chosen: NDArray) -> "Texts":
        return Texts(self.padded[chosen], self.lengths[chosen])

    def decoded(self) -> list[str]:
        data, starts = self.padded.tobytes(), np.arange(len(self.lengths)) * self.padded.shape[1]
        spans = zip(starts.tolist(), (starts + self.lengths).tolist(), strict=True)
        return [data[start:end].decode() for start, end in spans]


@dataclass(frozen=True)
class EventBatch:
    """User by user, each once, and oldest first. Every event has an id, and all or none have a time."""

    user_ids: list[str]
    counts: NDArray[np.int64]  # Of each user's events.
    item_ids: Texts
    times: NDArray[np.int64] | None
    event_ids: Texts
    event_types: Texts

    def __len__(self) -> int:
        return len(self.item_ids.lengths)

    @classmethod
    def of(cls, events: Sequence[Event]) -> "EventBatch":
        runs = {user_id: len([*run]) for user_id, run in groupby(map(attrgetter("user_id"), events))}
        _, items, times, *others = zip(*events, strict=True)
        item_ids, event_ids, types = (Texts.of([*map(str.encode, texts)]) for texts in (items, *others))
        given = None if times[0] is None else np.array(times, np.int64)
        return cls([*runs], np.array([*runs.values()]), item_ids, given, event_ids, types)

    def of_users(self, chosen: NDArray[np.bool_]) -> "EventBatch":
        if chosen.all():
            return self
        rows = np.repeat(chosen, self.counts)
        return EventBatch(
            [*compress(self.user_ids, chosen)],
            self.counts[chosen],
            self.item_ids.take(rows),
            None if self.times is None else self.times[rows],
            self.event_ids.take(rows),
            self.event_types.take(rows),
        )

    def events(self) -> list[Event]:
        users = np.repeat(np.array(self.user_ids, object), self.counts).tolist()
        times = [None] * len(self) if self.times is None else self.times.tolist()
        items, ids, types = (texts.decoded() for texts in (self.item_ids, self.event_ids, self.event_types))
        return [*map(Event._make, zip(users, items, times, ids, types, strict=True))]


def load(store: Store, batch: EventBatch) -> Counter[Status]:
    """As `store.append` would, but users who are new to an embedded store go in at once."""
    counts: Counter[Status] = Counter()
    if add_new_users := getattr(store, "add_new_users", None):
        added = add_new_users(batch)
        counts[Status.ACCEPTED], batch = int(batch.counts[added].sum()), batch.of_users(~added)
    events = batch.events()
    for first in range(0, len(events), _APPEND_EVENTS):
        counts.update(status for status, _ in store.append(events[first : first + _APPEND_EVENTS]).outcomes)
    return counts
