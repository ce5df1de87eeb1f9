"""Users' histories as flat arrays, and the split that keeps their last events out of training."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from ckv_models.rules import Rules


@dataclass(frozen=True)
class Histories:
    """User u's events are `items[starts[u]:ends[u]]`, oldest first."""

    user_ids: list[str]
    item_ids: list[str]
    items: NDArray[np.int32]
    times: NDArray[np.int64]  # Unix microseconds; all zero when the log has no times.
    starts: NDArray[np.int64]
    ends: NDArray[np.int64]
    rules: Rules = field(default_factory=Rules)  # Those that chose these events from the file.

    @property
    def lengths(self) -> NDArray[np.int64]:
        return self.ends - self.starts

    def positions(self) -> NDArray[np.int64]:
        """Where every event is in `items`, user by user."""
        lengths = self.lengths
        return np.arange(lengths.sum()) + np.repeat(self.starts - (np.cumsum(lengths) - lengths), lengths)

    def item_counts(self) -> NDArray[np.int64]:
        return np.bincount(self.items[self.positions()], minlength=len(self.item_ids))

    def repeat_share(self) -> float:
        """The share of events whose item the same user had met before."""
        users = np.repeat(np.arange(len(self.starts)), self.lengths)
        pairs = np.sort(users * len(self.item_ids) + self.items[self.positions()])
        return float((pairs[1:] == pairs[:-1]).sum() / max(1, len(pairs)))

    def until(self, time: int | None) -> "Histories":
        """Without the events after `time`. Positions in `items` stay as they are."""
        if time is None:
            return self
        kept = np.concatenate(([0], np.cumsum(self.times <= time)))
        return replace(self, ends=self.starts + kept[self.ends] - kept[self.starts])

    def known_to(self, item_index: dict[str, int]) -> "Histories":
        """The same histories in a model's item numbering, without the events it does not know."""
        numbering = np.array([item_index.get(item, -1) for item in self.item_ids], dtype=np.int32)
        items = numbering[self.items]
        known = items >= 0
        before = np.concatenate(([0], np.cumsum(known)))
        return Histories(
            self.user_ids,
            list(item_index),
            items[known],
            self.times[known],
            before[self.starts],
            before[self.ends],
            self.rules,
        )

    def items_in_use(self, first: Sequence[str] = ()) -> dict[str, int]:
        """A numbering for a model: `first`, and then the other items that these events name."""
        used = (self.item_ids[item] for item in np.flatnonzero(self.item_counts()))
        return {item: number for number, item in enumerate(dict.fromkeys((*first, *used)))}

    def fingerprint(self) -> str:
        digest = hashlib.sha256("\0".join(self.item_ids).encode())
        for array in (self.items, self.times, self.starts, self.ends):
            digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()[:16]


@dataclass(frozen=True)
class Cases:
    """Predictions to score: the event at `targets[c]`, from the events between `starts[c]` and it."""

    histories: Histories
    users: NDArray[np.int64]
    targets: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.users)

    @property
    def starts(self) -> NDArray[np.int64]:
        return self.histories.starts[self.users]


@dataclass(frozen=True)
class Split:
    train: Histories
    validation: Cases
    test: Cases


def sample_users(histories: Histories, users: NDArray[np.int64], count: int) -> NDArray[np.int64]:
    """A hash of the id picks them, so that training and evaluation agree without storing any id."""
    if len(users) <= count:
        return users
    keys = [hashlib.blake2b(histories.user_ids[user].encode(), digest_size=8).digest() for user in users]
    return np.sort(users[np.argsort(np.frombuffer(b"".join(keys), dtype=">u8"))[:count]])


def leave_one_out(histories: Histories, max_users: int) -> Split:
    """Each held-out user's last event is a test case, and the one before it a validation case.

    Users with fewer than three events, and those past `max_users`, train on everything.
    """
    users = sample_users(histories, np.flatnonzero(histories.lengths >= 3), max_users)
    ends = histories.ends.copy()
    ends[users] -= 2
    return Split(
        replace(histories, ends=ends),
        Cases(histories, users, ends[users]),
        Cases(histories, users, ends[users] + 1),
    )
