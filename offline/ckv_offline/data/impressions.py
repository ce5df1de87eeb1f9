"""Labelled impressions, each with its context and the events that came before it."""

import hashlib
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ckv_models.click_outcomes import Outcome
from ckv_models.rules import Rules
from ckv_offline.data.histories import Histories


class Labels(NamedTuple):
    """A column of text: row i has `values[numbers[i]]`. The empty value stands for none."""

    values: list[str]
    numbers: NDArray[np.int32]


@dataclass(frozen=True)
class Impressions:
    """User by user, oldest first. Impression i may see `events.items[events.starts[users[i]]:ends[i]]`."""

    events: Histories  # All that may enter a history.
    outcomes: NDArray[np.int8]  # Of each of those.
    users: NDArray[np.int64]
    items: NDArray[np.int32]  # −1 is unknown to the model whose numbering this is.
    times: NDArray[np.int64]  # Unix microseconds if `timed`, or else places in the file.
    clicked: NDArray[np.bool_]
    ends: NDArray[np.int64]
    timed: bool
    categories: dict[str, str]  # By item id.
    context: dict[str, Labels] = field(default_factory=dict)  # By column.

    @classmethod
    def from_rows(
        cls,
        user_ids: list[str],
        item_ids: list[str],
        rows: dict[str, NDArray],
        rules: Rules,
        categories: dict[str, str],
        timed: bool = True,
        context: dict[str, Labels] | None = None,
    ) -> "Impressions":
        """`rows` has `user`, `item`, `time`, `counts` and `labelled`, sorted by user and then time.

        An impression sees only strictly earlier events. Those at its own time were not yet known when it was
        shown, and one of them may be its own row, repeated.
        """
        users, items, times = rows["user"].astype(np.int64), rows["item"].astype(np.int32), rows["time"]
        counts, labelled = rows["counts"], rows["labelled"]
        bounds = np.searchsorted(users, np.arange(len(user_ids) + 1))
        events = Histories(user_ids, item_ids, items, times, bounds[:-1], bounds[1:], rules)
        outcomes = np.select((~labelled, counts), (Outcome.UNLABELLED, Outcome.CLICKED), Outcome.PASSED_OVER)
        new_moment = np.concatenate(([True], (np.diff(users) != 0) | (np.diff(times) != 0)))
        ends = np.maximum.accumulate(np.where(new_moment, np.arange(len(users)), 0))
        kinds = outcomes.astype(np.int8)
        return cls(events, kinds, users, items, times, counts, ends, timed, categories, context or {}).take(
            labelled
        )

    def __len__(self) -> int:
        return len(self.users)

    @cached_property
    def clicks(self) -> Histories:
        return self.seeing(self.outcomes != Outcome.PASSED_OVER).events

    @property
    def history_lengths(self) -> NDArray[np.int64]:
        return self.ends - self.events.starts[self.users]

    def seeing(self, kept: NDArray[np.bool_]) -> "Impressions":
        """The same impressions, with only some of the events in their histories."""
        old, before = self.events, np.concatenate(([0], np.cumsum(kept)))
        events = replace(
            old,
            items=old.items[kept],
            times=old.times[kept],
            starts=before[old.starts],
            ends=before[old.ends],
        )
        return replace(self, events=events, outcomes=self.outcomes[kept], ends=before[self.ends])

    def take(self, chosen: NDArray[np.bool_] | NDArray[np.intp]) -> "Impressions":
        """Some of the impressions, with their histories whole."""
        columns = ("users", "items", "times", "clicked", "ends")
        context = {name: Labels(values, numbers[chosen]) for name, (values, numbers) in self.context.items()}
        return replace(self, context=context, **{name: getattr(self, name)[chosen] for name in columns})

    def without_history(self) -> "Impressions":
        return replace(self, ends=self.events.starts[self.users])

    def in_lists(self, size: int) -> tuple["Impressions", NDArray[np.int64]]:
        """Each user's impressions as lists of `size`, each with the history that its first one had.

        Also gives each impression's list.
        """
        places = np.arange(len(self))
        firsts = places - (places - np.searchsorted(self.users, self.users)) % size
        return replace(self, ends=self.ends[firsts]), firsts

    def known_to(self, item_index: dict[str, int]) -> "Impressions":
        """The same impressions in a model's numbering. Their histories lose the items it does not know."""
        numbering = np.array([item_index.get(item, -1) for item in self.events.item_ids], np.int32)
        events = replace(self.events, item_ids=list(item_index), items=numbering[self.events.items])
        return replace(self, events=events, items=numbering[self.items]).seeing(events.items >= 0)

    def fingerprint(self) -> str:
        names = sorted(self.categories.items()), [(name, c.values) for name, c in self.context.items()]
        digest = hashlib.sha256(f"{self.events.fingerprint()}{names}".encode())
        context = (column.numbers for column in self.context.values())
        for array in (self.outcomes, self.users, self.items, self.times, self.clicked, self.ends, *context):
            digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()[:16]
