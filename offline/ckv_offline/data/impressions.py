"""Labelled impressions, each with the clicks that came before it."""

import hashlib
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from ckv_models.rules import Rules
from ckv_offline.data.histories import Histories


@dataclass(frozen=True)
class Impressions:
    """User by user, oldest first. Impression i may see `clicks.items[clicks.starts[users[i]]:ends[i]]`."""

    clicks: Histories  # The events that enter a history: those that a server counts.
    users: NDArray[np.int64]
    items: NDArray[np.int32]  # −1 is unknown to the model whose numbering this is.
    times: NDArray[np.int64]  # Unix microseconds if `timed`, or else places in the file.
    clicked: NDArray[np.bool_]
    ends: NDArray[np.int64]
    timed: bool
    categories: dict[str, str]  # By item id.

    @classmethod
    def from_rows(
        cls,
        user_ids: list[str],
        item_ids: list[str],
        rows: dict[str, NDArray],
        rules: Rules,
        categories: dict[str, str],
        timed: bool = True,
    ) -> "Impressions":
        """`rows` has `user`, `item`, `time`, `counts` and `labelled`, sorted by user and then time.

        An impression sees only strictly earlier clicks. Those at its own time were not yet known when it was
        shown, and one of them may be its own row, repeated.
        """
        users, items, times = rows["user"].astype(np.int64), rows["item"].astype(np.int32), rows["time"]
        counts, labelled = rows["counts"], rows["labelled"]
        before = np.concatenate(([0], np.cumsum(counts)))
        bounds = before[np.searchsorted(users, np.arange(len(user_ids) + 1))]
        clicks = Histories(user_ids, item_ids, items[counts], times[counts], bounds[:-1], bounds[1:], rules)
        new_moment = np.concatenate(([True], (np.diff(users) != 0) | (np.diff(times) != 0)))
        ends = np.maximum.accumulate(np.where(new_moment, before[:-1], 0))
        return cls(clicks, users, items, times, counts, ends, timed, categories).take(labelled)

    def __len__(self) -> int:
        return len(self.users)

    @property
    def history_lengths(self) -> NDArray[np.int64]:
        return self.ends - self.clicks.starts[self.users]

    def take(self, chosen: NDArray[np.bool_]) -> "Impressions":
        """Some of the impressions, with their histories whole."""
        columns = ("users", "items", "times", "clicked", "ends")
        return replace(self, **{name: getattr(self, name)[chosen] for name in columns})

    def without_history(self) -> "Impressions":
        return replace(self, ends=self.clicks.starts[self.users])

    def known_to(self, item_index: dict[str, int]) -> "Impressions":
        """The same impressions in a model's numbering. Their histories lose the items it does not know."""
        numbering = np.array([item_index.get(item, -1) for item in self.clicks.item_ids], np.int32)
        kept = np.concatenate(([0], np.cumsum(numbering[self.clicks.items] >= 0)))
        clicks = self.clicks.known_to(item_index)
        return replace(self, clicks=clicks, items=numbering[self.items], ends=kept[self.ends])

    def fingerprint(self) -> str:
        digest = hashlib.sha256(f"{self.clicks.fingerprint()}{sorted(self.categories.items())}".encode())
        for array in (self.users, self.items, self.times, self.clicked, self.ends):
            digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()[:16]
