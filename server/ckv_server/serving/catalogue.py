"""The store's catalogue, in one model's item numbers."""

import threading
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache, reduce

import numpy as np

from ckv_server.engine.retrieval import NO_ITEMS, Items
from ckv_server.serving.params import Tags
from ckv_store.base import Store
from ckv_store.events import Listing

_UNLISTED = Listing()
_CACHED_FILTERS = 128


def union(first: Items, second: Items) -> Items:
    """Of sorted arrays without repeats, as are the results here."""
    if len(first) < len(second):
        first, second = second, first
    if not len(second):
        return first
    extra = second[~_within(second, first)]
    return np.insert(first, np.searchsorted(first, extra), extra)


def intersection(first: Items, second: Items) -> Items:
    fewer, more = sorted((first, second), key=len)
    return fewer[_within(fewer, more)]


def _within(items: Items, others: Items) -> np.ndarray:
    if not len(others):
        return np.zeros(len(items), bool)
    return others.take(np.searchsorted(others, items), mode="clip") == items


class Masks:
    """The known items that are hidden, and that have each tag. It never changes."""

    def __init__(self, members: dict[str | None, Items]) -> None:
        self.members = members  # None stands for the hidden ones.
        self.hidden = members.get(None, NO_ITEMS)

    def under(self, tags: Tags) -> tuple[Items, Items | None]:
        """The items excluded, and those allowed, or None if all the rest are."""

        def having(names: Iterable[str]) -> list[Items]:
            return [self.members.get(name, NO_ITEMS) for name in names]

        needed = having(tags.all_of) + ([reduce(union, having(tags.any_of))] if tags.any_of else [])
        return reduce(union, having(tags.none_of), self.hidden), reduce(
            intersection, needed
        ) if needed else None


class Catalogue:
    """Any thread may read it while another refreshes it."""

    def __init__(self, store: Store, item_index: dict[str, int]) -> None:
        self._store, self._index = store, item_index
        self._listings: dict[str, Listing] = {}
        self._version = 0
        self._refreshing = threading.Lock()
        self._publish(Masks({}))
        self.refresh()

    def listing(self, item_id: str) -> Listing:
        return self._listings.get(item_id, _UNLISTED)

    def passes(self, item_id: str, tags: Tags | None) -> bool:
        """Holds for items that the model does not know, too."""
        own, hidden, *_ = self.listing(item_id)
        if hidden or tags is None:
            return not hidden
        has_any = not tags.any_of or not tags.any_of.isdisjoint(own)
        return has_any and tags.all_of.issubset(own) and tags.none_of.isdisjoint(own)

    def refresh(self) -> None:
        """Applies every change that the store had when this was called."""
        with self._refreshing:
            version = self._version
            changes: dict[str, Listing] = {}
            while (page := self._store.item_changes(version))[1]:
                version = page[0]
                changes |= page[1]
            if changes:
                self._publish(self._changed(changes))
                self._listings |= changes
                self._version = version

    def _changed(self, changes: dict[str, Listing]) -> Masks:
        joined: dict[str | None, list[int]] = defaultdict(list)
        left: dict[str | None, list[int]] = defaultdict(list)
        for item_id, listing in changes.items():
            if (number := self._index.get(item_id)) is not None:
                old, new = _groups(self.listing(item_id)), _groups(listing)
                for group in old ^ new:
                    (joined if group in new else left)[group].append(number)
        members = dict(self._masks.members)
        for group in joined.keys() | left.keys():
            gained, lost = (np.array(sorted(side[group]), np.int32) for side in (joined, left))
            held = members.pop(group, NO_ITEMS)
            if len(held := union(np.delete(held, np.searchsorted(held, lost)), gained)):
                members[group] = held
        return Masks(members)

    def _publish(self, masks: Masks) -> None:
        self._masks, self.hidden = masks, masks.hidden
        self.under = lru_cache(_CACHED_FILTERS)(masks.under)


def _groups(listing: Listing) -> set[str | None]:
    return {*listing.tags, None} if listing.hidden else {*listing.tags}
