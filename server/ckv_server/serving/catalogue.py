"""The store's catalogue, in one model's item numbers."""

import logging
import threading
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache, partial, reduce

import numpy as np
import torch

from ckv_models.bundle import Bundle
from ckv_models.content import Candidates, with_rows
from ckv_server.engine.filters import NO_ITEMS, Boosts, Items, NewItems, intersection, union
from ckv_server.serving.params import TagBoosts, Tags
from ckv_server.serving.tag_table import TagTable
from ckv_store.base import Store
from ckv_store.events import Listing

log = logging.getLogger(__name__)

_UNLISTED = Listing()
_CACHED_FILTERS = 128


class Masks:
    """The items with a score that are hidden, and that have each tag, and the new ones. It never changes."""

    def __init__(self, members: dict[str | None, Items], tags: TagTable, new: NewItems | None = None) -> None:
        self.members, self.tags, self.new = members, tags, new  # None stands for the hidden ones.
        self.hidden = members.get(None, NO_ITEMS)
        self.under = lru_cache(_CACHED_FILTERS)(partial(_under, members))
        self.boosts = lru_cache(_CACHED_FILTERS)(partial(_boosts, members))


def _boosts(members: dict[str | None, Items], boosts: TagBoosts) -> Boosts:
    return tuple((members[tag], amount) for tag, amount in boosts if tag in members)


def _under(members: dict[str | None, Items], tags: Tags) -> tuple[Items, Items | None]:
    """The items excluded, and those allowed, or None if all the rest are."""

    def having(names: Iterable[str | None]) -> list[Items]:
        return [members.get(name, NO_ITEMS) for name in names]

    needed = having(tags.all_of) + ([reduce(union, having(tags.any_of))] if tags.any_of else [])
    return reduce(union, having([None, *tags.none_of])), reduce(intersection, needed) if needed else None


class Catalogue:
    """Any thread may read it while another refreshes it."""

    def __init__(self, store: Store, bundle: Bundle) -> None:
        self._store, self._content, self._own = store, bundle.content, len(bundle.item_ids)
        # Both only grow, by the new items. A reader may find numbers that its masks do not have yet.
        self.index = dict(bundle.output_index) if bundle.content else bundle.output_index
        self.item_ids = list(bundle.item_ids) if bundle.content else bundle.item_ids
        self.longest_id = max(len(item_id.encode()) for item_id in self.item_ids)
        self.most_tag_bytes = 0  # That one item has had, with what a reply adds to each.
        self._listings: dict[str, Listing] = {}
        self._version = 0
        self._refreshing = threading.Lock()
        self.masks = Masks({}, TagTable(bundle.output_index, self._own))
        self.masks.tags.within((), ())  # Compiles its kernel now, so that no request waits.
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
                new = self._new_items(changes)
                sizes = (sum(len(tag.encode()) + 3 for tag in each.tags) for each in changes.values())
                self.most_tag_bytes = max(self.most_tag_bytes, *sizes)
                tags = {i: (self.listing(i).tags, each.tags) for i, each in changes.items()}
                self.masks = Masks(self._members(changes), self.masks.tags.after(tags), new)
                self._listings |= changes
                self._version = version

    def _new_items(self, changes: dict[str, Listing]) -> NewItems | None:
        content, held = self._content, self.masks.new
        changed = {
            item_id: each
            for item_id, each in changes.items()
            if self.index.get(item_id, self._own) >= self._own
        }
        if not (content and changed):
            return held
        for item_id in changed:
            if item_id not in self.index:
                self.item_ids.append(item_id)
                self.index[item_id] = len(self.item_ids) - 1
                self.longest_id = max(self.longest_id, len(item_id.encode()))
        lengths = (0, 4 * content.vector_length)
        if content.vector_length and (
            odd := [i for i, each in changed.items() if len(each.vector) not in lengths]
        ):
            log.warning(
                f"the vectors of {len(odd):,} new items, such as {odd[0]!r}, are not used: "
                f"the model's have {content.vector_length} numbers"
            )
        rows = torch.tensor([self.index[item_id] - self._own for item_id in changed])
        found = content.candidates(content.vocabulary.describe(list(changed.values())))
        parts = zip(held.candidates if held else [each[:0] for each in found], found, strict=True)
        count = len(self.item_ids) - self._own
        return NewItems(
            self._own, Candidates(*(with_rows(old, count, rows, new) for old, new in parts)), content
        )

    def _members(self, changes: dict[str, Listing]) -> dict[str | None, Items]:
        joined: dict[str | None, list[int]] = defaultdict(list)
        left: dict[str | None, list[int]] = defaultdict(list)
        for item_id, listing in changes.items():
            if (number := self.index.get(item_id)) is not None:
                old, new = _groups(self.listing(item_id)), _groups(listing)
                for group in old ^ new:
                    (joined if group in new else left)[group].append(number)
        members = dict(self.masks.members)
        for group in joined.keys() | left.keys():
            gained, lost = (np.array(sorted(side[group]), np.int32) for side in (joined, left))
            held = members.pop(group, NO_ITEMS)
            if len(held := union(np.delete(held, np.searchsorted(held, lost)), gained)):
                members[group] = held
        return members


def _groups(listing: Listing) -> set[str | None]:
    return {*listing.tags, None} if listing.hidden else {*listing.tags}
