"""The top k items for a user's vector, under filters."""

from collections.abc import Callable, Sequence
from functools import partial, reduce

import numpy as np
import torch
from torch import Tensor

from ckv_models.approximate import ApproximateIndex, SearchPlan, train_index
from ckv_models.cache_layout import CacheRows
from ckv_models.faiss_search import GPU_MAX_K, FlatIndex, Found, faiss_serves
from ckv_server.engine.batch import Forward
from ckv_server.engine.exact import ScreenedItems, scan
from ckv_server.engine.filters import Filter, Items, Ranking, best_of, keep, merged, rank, union, within
from ckv_server.engine.paged_cache import PagedKVCache
from ckv_server.engine.self_check import SelfCheck

_SHORT_LIST = 2048  # An allow list up to this long is scored item by item.
_MARGIN = 32  # A user's best-scoring items are more often seen ones than chance would have it.


class ItemSearch:
    """Our own exact search, or with a `plan` or `faiss`, an index of FAISS's.

    FAISS fetches more than k, and the filter is applied afterwards: its own filters are slow on a CPU and
    ignored on a GPU. A matrix product stands in for narrow filters, which would need too deep a fetch.
    """

    def __init__(
        self,
        vectors: Tensor,
        popularity: Tensor,
        plan: SearchPlan | None = None,
        *,
        faiss: bool = False,
        biased: bool = False,
    ) -> None:
        """`biased` is as in `ScreenedItems`."""
        self._vectors, self._items = vectors, len(vectors)
        self._top: Callable[[Tensor, int], Found] | None = None
        self._screened: ScreenedItems | None = None
        self._exact = faiss or not (plan and vectors.is_cpu and faiss_serves(vectors))
        if plan and not self._exact:
            index = ApproximateIndex(vectors, plan.data or train_index(vectors, plan.lists))
            self._top = partial(index.search, plan=plan)
        elif faiss and faiss_serves(vectors):
            self._top = FlatIndex(vectors, inner_product=True).search
        elif vectors.is_cpu and vectors.dtype == torch.float32 and vectors.shape[1]:
            self._screened = ScreenedItems(vectors, biased)
        self._shares = (popularity / popularity.sum().clamp(min=1)).numpy()
        self._by_popularity = rank(np.arange(len(popularity)), self._shares)

    def reading(self, forward: Forward, kv_cache: PagedKVCache) -> Forward:
        """The forward pass whose rows are this search's queries."""
        return forward

    def verify(self, check: SelfCheck, records: CacheRows, query: Tensor) -> None:
        check.verify(records, query)

    def is_finite(self, queries: Tensor, wanted: Filter) -> bool:
        return bool((queries @ self._vectors.T).isfinite().all())

    def search(self, queries: Tensor, filters: Sequence[Filter]) -> list[Ranking]:
        if not filters:
            return []
        if self._screened:
            return self._screened.search(queries, filters)
        if not self._top:
            return scan(self._vectors, queries, filters)
        filters = [*map(self._own, filters)]
        parts = [*map(self._apart, filters)]
        fetched = self._fetch(self._top, queries, [plain for plain, _ in parts])
        return [
            merged(found, self._score(query, items, wanted), wanted.k) if len(items) else found
            for found, query, wanted, (_, items) in zip(fetched, queries, filters, parts, strict=True)
        ]

    def popular(self, wanted: Filter) -> Ranking:
        """Scores are each item's share of the training events."""
        if (allowed := self._own(wanted).allowed) is not None and len(allowed) <= _SHORT_LIST:
            return best_of(allowed, self._shares[allowed], wanted)
        plain, items = self._apart(wanted)
        found = keep(*self._by_popularity, plain)
        return merged(found, best_of(items, self._shares[items], wanted), wanted.k) if len(items) else found

    def _own(self, wanted: Filter) -> Filter:
        """A filter may allow later items, which another search scores."""
        if wanted.allowed is None:
            return wanted
        return wanted._replace(allowed=within(wanted.allowed, 0, self._items))

    def _apart(self, wanted: Filter) -> tuple[Filter, Items]:
        """The filter without its boosted items, and those."""
        if not wanted.boosts:
            return wanted, wanted.seen[:0]
        items = within(reduce(union, (members for members, _ in wanted.boosts)), 0, self._items)
        return wanted._replace(excluded=union(wanted.excluded, items), boosts=()), items

    def _fetch(
        self, top: Callable[[Tensor, int], Found], queries: Tensor, filters: list[Filter]
    ) -> list[Ranking]:
        found: dict[int, Ranking] = {}
        depths = {row: self._likely_depth(wanted) for row, wanted in enumerate(filters)}
        for _ in range(2):
            if not (rows := [row for row, depth in depths.items() if depth <= GPU_MAX_K]):
                break
            fetched = min(max(depths[row] for row in rows), self._items)
            scores, items = top(queries if len(rows) == len(filters) else queries[rows], fetched)
            depths = {}
            for position, row in enumerate(rows):
                wanted = filters[row]
                ranking = keep(items[position], scores[position], wanted)
                if len(ranking.items) == wanted.k or (self._exact and fetched == self._items):
                    found[row] = ranking
                elif wanted.allowed is None:
                    depths[row] = wanted.k + len(wanted.seen) + len(wanted.excluded)
        return [
            found.get(row) or self._score(queries[row], each.allowed, each)
            for row, each in enumerate(filters)
        ]

    def _likely_depth(self, wanted: Filter) -> int:
        banned = len(wanted.seen) + len(wanted.excluded)
        if wanted.allowed is None:
            return min(wanted.k * self._items // max(1, self._items - banned) + _MARGIN, wanted.k + banned)
        if len(wanted.allowed) <= _SHORT_LIST:
            return GPU_MAX_K + 1
        return (2 * wanted.k + _MARGIN) * self._items // max(1, len(wanted.allowed) - banned)

    def _score(self, query: Tensor, items: Items | None, wanted: Filter) -> Ranking:
        """The best of `items`, or else of all."""
        if items is None:
            return scan(self._vectors, query[None], [wanted])[0]
        rows = torch.tensor(items, dtype=torch.long, device=query.device)
        few = len(rows) < self._items // 4  # Copying out many rows would cost more than scoring all.
        scores = self._vectors[rows] @ query if few else (self._vectors @ query)[rows]
        return best_of(items, scores.float().cpu().numpy(), wanted)
