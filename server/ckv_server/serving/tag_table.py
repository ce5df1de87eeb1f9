"""The items' tags as arrays, for holding a reply to so many items with each tag."""

from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache

import numpy as np
from numpy.typing import NDArray

from ckv_kernels.cpu.select import UNLIMITED, within_limits
from ckv_server.engine.filters import union
from ckv_server.serving.params import TagLimits

_CACHED_LIMITS = 16


class TagTable:
    """Each item's tags, by number. What it says of an item never changes: `after` makes another.

    The bundle's items have their own numbers as rows, and any other item with a tag has a later one.
    """

    def __init__(self, index: Mapping[str, int], own: int) -> None:
        self._index, self.own = index, own
        # Successors share these two, which only grow.
        self._others: dict[str, int] = {}
        self._numbers: dict[str, int] = {}
        self._pairs: NDArray[np.int64] = np.empty(0, np.int64)  # Sorted: row << 32 | tag.
        self._rows, self.names = own, list(self._numbers)
        self.limits = lru_cache(_CACHED_LIMITS)(self._limits)

    def after(self, changes: Mapping[str, tuple[Sequence[str], Sequence[str]]]) -> "TagTable":
        """Given the tags that items had, and those that they have now."""
        lost: list[int] = []
        gained: list[int] = []
        for item_id, (old, new) in changes.items():
            if (row := self._index.get(item_id, self.own)) >= self.own:
                row = self._others.setdefault(item_id, self.own + len(self._others))
            for tag in set(old).symmetric_difference(new):
                pair = row << 32 | self._numbers.setdefault(tag, len(self._numbers))
                (gained if tag in new else lost).append(pair)
        table = TagTable(self._index, self.own)
        table._others, table._numbers = self._others, self._numbers
        table._rows, table.names = self.own + len(self._others), list(self._numbers)
        table._pairs = union(
            np.delete(self._pairs, np.searchsorted(self._pairs, lost)), np.sort(np.array(gained, np.int64))
        )
        return table

    @cached_property
    def arrays(self) -> tuple[NDArray[np.int64], NDArray[np.int32]]:
        """Where each row's tags start, and the tags. A last row has none."""
        counts = np.bincount(self._pairs >> 32, minlength=self._rows + 1)
        return np.concatenate(([0], np.cumsum(counts))), self._pairs.astype(np.int32)

    def row(self, item_id: str) -> int:
        row = self._index.get(item_id, self.own)
        return row if row < self.own else min(self._others.get(item_id, self._rows), self._rows)

    def within(self, rules: TagLimits, item_ids: Sequence[str]) -> list[str]:
        """Those that the limits leave, taken in order."""
        rows = np.array([*map(self.row, item_ids)], np.int64)
        places = np.arange(len(rows)), np.zeros(len(rows), np.float32)
        kept, _ = within_limits(*places, rows, len(rows), *self.arrays, self.limits(rules).copy())
        return [item_ids[place] for place in kept]

    def _limits(self, rules: TagLimits) -> NDArray[np.int32]:
        """Each tag's."""
        limits = np.full(len(self.names), UNLIMITED, np.int32)
        for prefix, limit in sorted(rules, key=lambda rule: -rule[1]):
            limits[[number for number, name in enumerate(self.names) if name.startswith(prefix)]] = limit
        return limits
