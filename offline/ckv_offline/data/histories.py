"""Users' histories as flat arrays, and cases to predict from them."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ckv_models.rules import Rules
from ckv_offline.data.lengths import counting_up
from ckv_store.events import ItemUpdate

if TYPE_CHECKING:  # Reading a log needs no torch.
    from ckv_models.bundle import Bundle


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
    types: NDArray[np.uint8] | None = None  # Each event's place in `type_names`, if the log has types.
    type_names: tuple[str, ...] = ()  # In lower case.
    inputs: tuple[str, ...] = ()  # The types that a model tells apart. Any other is plain.
    targets: tuple[str, ...] = ()  # The types to predict, or none for all. Others make no visit.
    catalogue: Sequence[ItemUpdate] = ()  # What is known of items, which need not be among these.

    @property
    def lengths(self) -> NDArray[np.int64]:
        return self.ends - self.starts

    def positions(self) -> NDArray[np.int64]:
        """Where every event is in `items`, user by user."""
        return np.repeat(self.starts, self.lengths) + counting_up(self.lengths)

    @cached_property
    def input_types(self) -> NDArray[np.uint8]:
        if self.types is None or not self.inputs:
            return np.zeros(len(self.items), np.uint8)
        numbers = [self.inputs.index(name) + 1 if name in self.inputs else 0 for name in self.type_names]
        return np.array(numbers, np.uint8)[self.types]

    def input_type(self, position: int) -> str:
        """The type that tells a server what this event is to the model. A plain event needs none."""
        return ("", *self.inputs)[self.input_types[position]] if self.inputs else ""

    @cached_property
    def numbers(self) -> NDArray[np.integer]:
        """Each event as a model of just these items reads it."""
        return (
            self.items + len(self.item_ids) * self.input_types.astype(np.int64) if self.inputs else self.items
        )

    @cached_property
    def wanted(self) -> NDArray[np.bool_] | None:
        """Which events are to be predicted. None if all are."""
        if self.types is None or not self.targets:
            return None
        return np.array([name in self.targets for name in self.type_names])[self.types]

    @cached_property
    def _all_visit_starts(self) -> NDArray[np.int64]:
        begins = np.ones(len(self.items) + 1, bool)
        if self.visits:
            begins[1:-1] = self.times[1:] != self.times[:-1]
            begins[self.starts] = begins[self.ends] = True
        return np.flatnonzero(begins)

    @cached_property
    def visit_starts(self) -> NDArray[np.int64]:
        """Where each visit with something to predict begins in `items`, and then where `items` ends."""
        starts = self._all_visit_starts
        if self.wanted is None:
            return starts
        return starts[np.append(np.logical_or.reduceat(self.wanted, starts[:-1]), True)]

    def visit_numbers(self, positions: NDArray[np.int64]) -> NDArray[np.int64]:
        """How many of those begin before each position."""
        each_event = not self.visits and self.wanted is None
        return positions if each_event else np.searchsorted(self.visit_starts, positions)

    def visit_start(self, positions: NDArray[np.int64]) -> NDArray[np.int64]:
        """Of each of these events, which are to be predicted."""
        return self.visit_starts[self.visit_numbers(positions + 1) - 1] if self.visits else positions

    @property
    def visit_counts(self) -> NDArray[np.int64]:
        return self.visit_numbers(self.ends) - self.visit_numbers(self.starts)

    def in_visits(self) -> "Histories":
        """A visit's events go in the order of their item ids, so that the rows' order is forgotten."""
        return self if self.visits else replace(self, visits=True)._sorted()

    def typed(self, inputs: Sequence[str] | None, targets: Sequence[str] | None) -> "Histories":
        typed = replace(self, inputs=tuple(inputs or ()), targets=tuple(targets or ()))
        return typed._sorted() if self.visits and inputs else typed

    def _sorted(self) -> "Histories":
        order = self.visit_order()
        return replace(self, items=self.items[order], types=None if self.types is None else self.types[order])

    def visit_order(self) -> NDArray[np.intp]:
        """The positions, with each visit's sorted by item id and then by type."""
        from ckv_models.bundle import id_order

        sizes = np.diff(self._all_visit_starts)
        visit = np.repeat(np.arange(len(sizes)), sizes)
        return np.lexsort((self.input_types, id_order(self.item_ids)[self.items], visit))

    def cases(self, users: NDArray[np.int64], visits: NDArray[np.int64]) -> "Cases":
        """The prediction of each of these visits' distinct items."""
        begins = self.visit_starts[visits]
        sizes = self.visit_starts[visits + 1] - begins
        case, targets = (
            np.repeat(np.arange(len(visits)), sizes),
            np.repeat(begins, sizes) + counting_up(sizes),
        )
        if self.wanted is not None:
            case, targets = case[self.wanted[targets]], targets[self.wanted[targets]]
        distinct = np.sort(np.unique(case * len(self.item_ids) + self.items[targets], return_index=True)[1])
        return Cases(self, users[case[distinct]], targets[distinct])

    def read_by(self, bundle: "Bundle") -> "Histories":
        """As a server of `bundle` would encode them."""
        return self._for(bundle).known_to(bundle.item_index)

    def numbered_by(self, bundle: "Bundle", then: Sequence[str] = ()) -> "Histories":
        """The same with every event kept, for an output head. The bundle's items come first."""
        every_id = dict.fromkeys((*bundle.item_ids, *then, *self.item_ids))
        return self._for(bundle).known_to({item_id: number for number, item_id in enumerate(every_id)})

    def _for(self, bundle: "Bundle") -> "Histories":
        ordered = self.in_visits() if bundle.config.visits else self
        return ordered.typed(bundle.config.types, bundle.training.get("target_types"))

    def first_items(self, count: int) -> tuple["Histories", Callable[[NDArray[np.int64]], NDArray[np.int64]]]:
        """Without the events on later items, and a function that says where positions then lie."""
        if len(self.item_ids) <= count:
            return self, lambda positions: positions
        if count not in self._narrowed:
            log, before = self._keeping(self.item_ids[:count], np.where(self.items < count, self.items, -1))
            self._narrowed[count] = log, before.take
        return self._narrowed[count]

    @cached_property
    def _narrowed(self) -> dict[int, Any]:
        return {}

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

    def without(self, users: ArrayLike) -> "Histories":
        """The other users, numbered afresh. Positions in `items` stay as they are."""
        kept = np.setdiff1d(np.arange(len(self.starts)), users)
        user_ids = [self.user_ids[user] for user in kept]
        return replace(self, user_ids=user_ids, starts=self.starts[kept], ends=self.ends[kept])

    def known_to(self, item_index: dict[str, int]) -> "Histories":
        """The same histories in a model's item numbering, without the events it does not know."""
        numbering = np.array([item_index.get(item, -1) for item in self.item_ids], dtype=np.int32)
        return self._keeping(list(item_index), numbering[self.items])[0]

    def keeping(self, events: NDArray[np.bool_]) -> tuple["Histories", NDArray[np.int64]]:
        """Only those events, and how many of them precede each position."""
        return self._keeping(self.item_ids, np.where(events, self.items, -1))

    def _keeping(
        self, item_ids: list[str], items: NDArray[np.int32]
    ) -> tuple["Histories", NDArray[np.int64]]:
        known = items >= 0
        before = np.concatenate(([0], np.cumsum(known)))
        kept: dict[str, Any] = {"items": items[known], "times": self.times[known], "item_ids": item_ids}
        kept |= {"starts": before[self.starts], "ends": before[self.ends]}
        return replace(self, **kept, types=None if self.types is None else self.types[known]), before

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
        return self.histories.visit_start(self.targets)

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
