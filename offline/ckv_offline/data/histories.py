"""Users' histories as flat arrays, and cases to predict from them."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from ckv_models.bundle import Bundle, id_order
from ckv_models.rules import Rules
from ckv_offline.data.lengths import counting_up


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
    visits: bool = False  # Whether a user's events at one time are one visit. If not, each event is.

    @property
    def lengths(self) -> NDArray[np.int64]:
        return self.ends - self.starts

    def positions(self) -> NDArray[np.int64]:
        """Where every event is in `items`, user by user."""
        return np.repeat(self.starts, self.lengths) + counting_up(self.lengths)

    @cached_property
    def visit_starts(self) -> NDArray[np.int64]:
        """Where each visit begins in `items`, and then where the last one ends."""
        begins = np.ones(len(self.items) + 1, bool)
        if self.visits:
            begins[1:-1] = self.times[1:] != self.times[:-1]
            begins[self.starts] = begins[self.ends] = True
        return np.flatnonzero(begins)

    def visit_numbers(self, positions: NDArray[np.int64]) -> NDArray[np.int64]:
        """How many visits begin before each position."""
        return np.searchsorted(self.visit_starts, positions) if self.visits else positions

    @property
    def visit_counts(self) -> NDArray[np.int64]:
        return self.visit_numbers(self.ends) - self.visit_numbers(self.starts)

    def in_visits(self) -> "Histories":
        """A visit's events go in the order of their item ids, so that the rows' order is forgotten."""
        if self.visits:
            return self
        grouped = replace(self, visits=True)
        return replace(grouped, items=self.items[grouped.visit_order()])

    def visit_order(self) -> NDArray[np.intp]:
        """The positions, with each visit's sorted by item id."""
        visit = np.repeat(np.arange(len(self.visit_starts) - 1), np.diff(self.visit_starts))
        return np.lexsort((id_order(self.item_ids)[self.items], visit))

    def cases(self, users: NDArray[np.int64], visits: NDArray[np.int64]) -> "Cases":
        """The prediction of each of these visits' distinct items."""
        begins = self.visit_starts[visits]
        sizes = self.visit_starts[visits + 1] - begins
        case, targets = (
            np.repeat(np.arange(len(visits)), sizes),
            np.repeat(begins, sizes) + counting_up(sizes),
        )
        distinct = np.sort(np.unique(case * len(self.item_ids) + self.items[targets], return_index=True)[1])
        return Cases(self, users[case[distinct]], targets[distinct])

    def read_by(self, bundle: Bundle) -> "Histories":
        """As a server of `bundle` would encode them."""
        return (self.in_visits() if bundle.config.visits else self).known_to(bundle.item_index)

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
            self.visits,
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
    """Predictions to score: the event at `targets[t]`, from the events between `starts[t]` and `ends[t]`.

    The targets of one visit lie together, and are one case. The length is the number of targets.
    """

    histories: Histories
    users: NDArray[np.int64]
    targets: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.users)

    @cached_property
    def starts(self) -> NDArray[np.int64]:
        return self.histories.starts[self.users]

    @cached_property
    def ends(self) -> NDArray[np.int64]:
        log = self.histories
        return log.visit_starts[log.visit_numbers(self.targets + 1) - 1] if log.visits else self.targets

    @cached_property
    def firsts(self) -> NDArray[np.intp]:
        """Each case's first target."""
        return np.flatnonzero(np.diff(self.ends, prepend=-1))

    @cached_property
    def groups(self) -> NDArray[np.int64]:
        """Each target's case."""
        return np.cumsum(np.diff(self.ends, prepend=-1) != 0) - 1

    def take(self, chosen: slice | NDArray[np.bool_]) -> "Cases":
        return Cases(self.histories, self.users[chosen], self.targets[chosen])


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
