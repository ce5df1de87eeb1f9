"""`max_per_tag`: going down a ranking, an item is skipped once one of its tags has had its share."""

from collections.abc import Callable, Sequence

import numpy as np

from ckv_kernels.cpu.select import within_limits
from ckv_server.engine.filters import NO_ITEMS, Filter, Ranking
from ckv_server.serving.catalogue import Masks
from ckv_server.serving.params import TagLimits

Search = Callable[[list[int] | None, Sequence[Filter]], list[Ranking]]
"""Given which of a batch's requests, or None for all, and their filters."""

_DEEPER = 4


class Walk:
    """One request's. If a fetch runs out, the next leaves out all that was met and every tag that is full."""

    def __init__(
        self, masks: Masks, rules: TagLimits, wanted: Filter, ids: Callable[[list[int]], list[str]]
    ) -> None:
        self._masks, self._left, self._ids = masks, masks.tags.limits(rules).copy(), ids
        self._owed = wanted.k
        self.fetch = Filter(wanted.k * 5 // 4 + 16, *wanted[1:])
        self.found: Ranking | None = None

    def take(self, fetched: Ranking) -> bool:
        """Whether the reply is complete."""
        table, rows = self._masks.tags, fetched.items
        if (self.fetch.new or len(self.fetch.unknown)) and (later := rows >= table.own).any():
            rows = rows.copy()
            rows[later] = [*map(table.row, self._ids(rows[later].tolist()))]
        kept = Ranking(*within_limits(*fetched, rows, self._owed, *table.arrays, self._left))
        self._owed -= len(kept.items)
        if self.found:
            kept = Ranking(np.append(self.found.items, kept.items), np.append(self.found.scores, kept.scores))
        self.found = kept
        if not self._owed or len(rows) < self.fetch.k:
            return True
        full = (
            self._masks.members.get(table.names[tag], NO_ITEMS) for tag in np.flatnonzero(self._left == 0)
        )
        excluded = np.unique(np.concatenate((self.fetch.excluded, fetched.items.astype(np.int32), *full)))
        self.fetch = self.fetch._replace(k=self.fetch.k * _DEEPER, excluded=excluded)
        return False


def walk_down(search: Search, filters: Sequence[Filter], walks: dict[int, Walk]) -> list[Ranking]:
    rankings = search(None, [walks[row].fetch if row in walks else each for row, each in enumerate(filters)])
    rows = [*walks]
    while rows := [row for row in rows if not walks[row].take(rankings[row])]:
        for row, fetched in zip(rows, search(rows, [walks[row].fetch for row in rows]), strict=True):
            rankings[row] = fetched
    for row, walk in walks.items():
        assert walk.found
        rankings[row] = walk.found
    return rankings
