"""The top k items for a user's vector, under filters."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ckv_kernels.cpu.decode import first_eligible
from ckv_models.faiss_search import GPU_MAX_K, FlatIndex, faiss_serves

Items = NDArray[np.int32]
NO_ITEMS: Items = np.empty(0, np.int32)

_MARGIN = 40  # A user's best-scoring items are more often seen ones than chance would have it.


class Filter(NamedTuple):
    """Each array is sorted, without repeats. `allowed` None allows everything."""

    k: int
    seen: Items = NO_ITEMS
    excluded: Items = NO_ITEMS
    allowed: Items | None = None


class Ranking(NamedTuple):
    """Best first. It is shorter than k only when too few items pass the filter."""

    items: NDArray[np.int64]
    scores: NDArray[np.float32]


class ItemSearch:
    """FAISS fetches more than k and the filter is applied afterwards, since its own filters are slow on
    a CPU and ignored on a GPU. A matrix product stands in for allow lists and very long seen lists."""

    def __init__(self, vectors: Tensor, popularity: Tensor) -> None:
        self._vectors = vectors
        self._index = FlatIndex(vectors, inner_product=True) if faiss_serves(vectors) else None
        self._shares = (popularity / popularity.sum().clamp(min=1)).numpy()
        self._by_popularity = _rank(np.arange(len(popularity)), self._shares)

    def search(self, queries: Tensor, filters: Sequence[Filter]) -> list[Ranking]:
        found: dict[int, Ranking] = {}
        for depth in (self._likely_depth, self._certain_depth):
            depths = {
                row: depth(f) for row, f in enumerate(filters) if row not in found and f.allowed is None
            }
            rows = [row for row, needed in depths.items() if needed <= GPU_MAX_K]
            if rows:
                fetched = max(depths[row] for row in rows)
                scores, items = self._top(queries if len(rows) == len(filters) else queries[rows], fetched)
                for row, row_items, row_scores in zip(rows, items, scores, strict=True):
                    ranking = _keep(Ranking(row_items, row_scores), filters[row])
                    if len(ranking.items) == filters[row].k or fetched == len(self._vectors):
                        found[row] = ranking
        return [found.get(row) or self._scan(queries[row], f) for row, f in enumerate(filters)]

    def popular(self, wanted: Filter) -> Ranking:
        """Scores are each item's share of the training events."""
        allowed = wanted.allowed
        return _keep(
            self._by_popularity if allowed is None else _rank(allowed, self._shares[allowed]), wanted
        )

    def _certain_depth(self, wanted: Filter) -> int:
        return min(wanted.k + len(wanted.seen) + len(wanted.excluded), len(self._vectors))

    def _likely_depth(self, wanted: Filter) -> int:
        eligible = max(1, len(self._vectors) - len(wanted.seen) - len(wanted.excluded))
        return min(wanted.k * len(self._vectors) // eligible + _MARGIN, self._certain_depth(wanted))

    def _top(self, queries: Tensor, depth: int) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
        if self._index:
            scores, items = self._index.search(queries, depth)
        else:
            scores, items = (queries @ self._vectors.T).topk(depth)
        return scores.float().cpu().numpy(), items.cpu().numpy()

    def _scan(self, query: Tensor, wanted: Filter) -> Ranking:
        items: Items
        if wanted.allowed is None:
            items, vectors = np.arange(len(self._vectors), dtype=np.int32), self._vectors
        else:
            items, vectors = wanted.allowed, self._vectors[torch.from_numpy(wanted.allowed).to(query.device)]
        scores, rows = (vectors @ query).topk(min(self._certain_depth(wanted), len(items)))
        return _keep(
            Ranking(items[rows.cpu().numpy()].astype(np.int64), scores.float().cpu().numpy()), wanted
        )


def _rank(items: NDArray[np.integer], scores: NDArray[np.float32]) -> Ranking:
    order = np.argsort(-scores, kind="stable")
    return Ranking(items[order].astype(np.int64), scores[order])


def _keep(ranking: Ranking, wanted: Filter) -> Ranking:
    return Ranking(*first_eligible(*ranking, wanted.seen, wanted.excluded, wanted.k))
