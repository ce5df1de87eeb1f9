"""The top k items for a user's vector, under filters."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ckv_kernels.cpu.select import first_eligible
from ckv_models.cache_layout import CacheRows
from ckv_models.content import Candidates, ContentModel
from ckv_models.faiss_search import GPU_MAX_K, ApproximateIndex, FlatIndex, Found, SearchPlan, faiss_serves
from ckv_models.transfers import download
from ckv_server.engine.batch import Forward
from ckv_server.engine.paged_cache import PagedKVCache
from ckv_server.engine.self_check import SelfCheck

Items = NDArray[np.int32]
NO_ITEMS: Items = np.empty(0, np.int32)
NO_TRAIL: NDArray[np.uint32] = np.empty(0, np.uint32)

_SHORT_LIST = 2048  # An allow list up to this long is scored item by item.
_MARGIN = 32  # A user's best-scoring items are more often seen ones than chance would have it.


class NewItems(NamedTuple):
    """A catalogue's items that the bundle lacks. Their numbers follow the bundle's."""

    first: int
    candidates: Candidates
    model: ContentModel


class Filter(NamedTuple):
    """Each array is sorted, without repeats. `allowed` None allows everything."""

    k: int
    seen: Items = NO_ITEMS
    excluded: Items = NO_ITEMS
    allowed: Items | None = None
    context: Mapping[str, str] | None = None  # The request's, for a click model.
    # The rest filters nothing, and is what scoring needs beside the user's vector.
    trail: NDArray[np.uint32] = NO_TRAIL
    unknown: Items = NO_ITEMS  # Today's number for each of the user's items that the encoder lacks.
    new: NewItems | None = None
    recent: Items = NO_ITEMS  # The user's newest known items, with which to compare new ones.


class Ranking(NamedTuple):
    """Best first. It is shorter than k only when too few items pass the filter."""

    items: NDArray[np.int64]
    scores: NDArray[np.float32]


class ItemSearch:
    """FAISS fetches more than k, and the filter is applied afterwards: its own filters are slow on a CPU
    and ignored on a GPU. A matrix product stands in for narrow filters, which would need too deep a fetch.
    """

    def __init__(self, vectors: Tensor, popularity: Tensor, plan: SearchPlan | None = None) -> None:
        self._vectors, self._items = vectors, len(vectors)
        self._top: Callable[[Tensor, int], Found] = self._product_top
        self._exact = not (plan and vectors.is_cpu and faiss_serves(vectors))
        if plan and not self._exact:
            self._top = partial(ApproximateIndex(vectors, plan.lists).search, plan=plan)
        elif faiss_serves(vectors):
            self._top = FlatIndex(vectors, inner_product=True).search
        self._shares = (popularity / popularity.sum().clamp(min=1)).numpy()
        self._by_popularity = _rank(np.arange(len(popularity)), self._shares)

    def reading(self, forward: Forward, kv_cache: PagedKVCache) -> Forward:
        """The forward pass whose rows are this search's queries."""
        return forward

    def verify(self, check: SelfCheck, records: CacheRows, query: Tensor) -> None:
        check.verify(records, query)

    def is_finite(self, queries: Tensor, wanted: Filter) -> bool:
        return bool((queries @ self._vectors.T).isfinite().all())

    def search(self, queries: Tensor, filters: Sequence[Filter]) -> list[Ranking]:
        found: dict[int, Ranking] = {}
        filters = [*map(self._own, filters)]
        depths = {row: self._likely_depth(wanted) for row, wanted in enumerate(filters)}
        for _ in range(2):
            if not (rows := [row for row, depth in depths.items() if depth <= GPU_MAX_K]):
                break
            fetched = min(max(depths[row] for row in rows), self._items)
            scores, items = self._top(queries if len(rows) == len(filters) else queries[rows], fetched)
            depths = {}
            for position, row in enumerate(rows):
                ranking = keep(items[position], scores[position], filters[row])
                if len(ranking.items) == filters[row].k or (self._exact and fetched == self._items):
                    found[row] = ranking
                elif filters[row].allowed is None:
                    depths[row] = _certain_depth(filters[row])
        return [found.get(row) or self._scan(queries[row], wanted) for row, wanted in enumerate(filters)]

    def popular(self, wanted: Filter) -> Ranking:
        """Scores are each item's share of the training events."""
        if (allowed := self._own(wanted).allowed) is not None and len(allowed) <= _SHORT_LIST:
            return keep(*_rank(allowed, self._shares[allowed]), wanted)
        return keep(*self._by_popularity, wanted)

    def _own(self, wanted: Filter) -> Filter:
        """A filter may allow later items, which another search scores."""
        if wanted.allowed is None:
            return wanted
        return wanted._replace(allowed=within(wanted.allowed, 0, self._items))

    def _likely_depth(self, wanted: Filter) -> int:
        banned = len(wanted.seen) + len(wanted.excluded)
        if wanted.allowed is None:
            return min(wanted.k * self._items // max(1, self._items - banned) + _MARGIN, wanted.k + banned)
        if len(wanted.allowed) <= _SHORT_LIST:
            return GPU_MAX_K + 1
        return (2 * wanted.k + _MARGIN) * self._items // max(1, len(wanted.allowed) - banned)

    def _product_top(self, queries: Tensor, depth: int) -> Found:
        scores, items = download(*(queries @ self._vectors.T).topk(depth))
        return scores.float().numpy(), items.numpy()

    def _scan(self, query: Tensor, wanted: Filter) -> Ranking:
        if wanted.allowed is None:
            items, scores = None, self._vectors @ query
        else:
            items = torch.tensor(wanted.allowed, dtype=torch.long, device=query.device)
            few = len(items) < self._items // 4  # Copying out many rows would cost more than scoring all.
            scores = self._vectors[items] @ query if few else (self._vectors @ query)[items]
        return best_of(scores, items, wanted)


def best_of(scores: Tensor, items: Tensor | None, wanted: Filter) -> Ranking:
    """`scores` are those of `items`, or else of every item."""
    narrows = items is None and wanted.allowed is not None
    scores, best = scores.topk(len(scores) if narrows else min(_certain_depth(wanted), len(scores)))
    return keep((best if items is None else items[best]).cpu().numpy(), scores.float().cpu().numpy(), wanted)


def within(items: Items, first: int, stop: int) -> Items:
    return items[slice(*np.searchsorted(items, (first, stop)))]


def merged(first: Ranking, second: Ranking, k: int) -> Ranking:
    """An item that both list keeps its higher score."""
    items, scores = np.concatenate((first.items, second.items)), np.concatenate((first.scores, second.scores))
    order = np.argsort(-scores, kind="stable")
    best = order[np.sort(np.unique(items[order], return_index=True)[1])[:k]]
    return Ranking(items[best], scores[best])


def _certain_depth(wanted: Filter) -> int:
    return wanted.k + len(wanted.seen) + len(wanted.excluded)


def _rank(items: NDArray[np.integer], scores: NDArray[np.float32]) -> Ranking:
    order = np.argsort(-scores, kind="stable")
    return Ranking(items[order].astype(np.int64), scores[order])


def keep(items: NDArray[np.int64], scores: NDArray[np.float32], wanted: Filter) -> Ranking:
    k, seen, excluded, allowed = wanted[:4]
    restricted = allowed is not None
    return Ranking(
        *first_eligible(items, scores, k, seen, excluded, restricted, allowed if restricted else NO_ITEMS)
    )
