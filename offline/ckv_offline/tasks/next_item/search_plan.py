"""Choosing how a large catalogue is searched, by measuring recall on real users' vectors."""

import logging
from dataclasses import replace

import numpy as np
from torch import Tensor

from ckv_models.approximate import ApproximateIndex, IndexData, SearchPlan, train_index
from ckv_models.bundle import Bundle
from ckv_offline.data.histories import Histories
from ckv_offline.tasks.next_item.ranking import user_vectors

log = logging.getLogger(__name__)

MIN_ITEMS = 100_000  # Smaller catalogues are always searched exactly.
TARGET_RECALL = 0.97  # Leaves room for other users, and for filters, above the 0.95 that we aim for.

_K, _USERS = 100, 512
_REFINES = (2, 4, 8, 16)
_RESCORE_COST = 60  # Items that a probe scans in the time that one candidate takes: 50 to 110, by batch.


def with_search_plan(bundle: Bundle, histories: Histories) -> Bundle:
    """Gives a bundle with a large catalogue an approximate index, if one reaches the target recall."""
    if len(bundle.item_ids) < MIN_ITEMS:
        return bundle
    log.info("search: calibrating an approximate index of %d items", len(bundle.item_ids))
    known, model = histories.read_by(bundle), bundle.model.cpu()
    users = np.random.default_rng(0).permutation(np.flatnonzero(known.lengths))[:_USERS]
    queries = user_vectors(
        model, known, known.starts[users], known.ends[users], known.times[known.ends[users] - 1]
    )
    plan = calibrate(model.output_head.search_vectors().detach(), model.output_head.search_queries(queries))
    log.info("search: %s", plan or "no approximate index is both accurate and fast, so search stays exact")
    return replace(bundle, search=plan)


def lists_for(items: int) -> int:
    """More lists give more recall for each item scanned, but take longer to train."""
    return round(2 * items**0.5)


def exact_top(vectors: Tensor, queries: Tensor, k: int) -> list[set[int]]:
    return [set(row) for part in queries.split(64) for row in (part @ vectors.T).topk(k).indices.tolist()]


def calibrate(vectors: Tensor, queries: Tensor, data: IndexData | None = None) -> SearchPlan | None:
    """The cheapest plan that reaches the target."""
    items, lists = len(vectors), lists_for(len(vectors))
    data = data or train_index(vectors, lists)
    index, truth = ApproximateIndex(vectors, data), exact_top(vectors, queries, _K)

    def cost(plan: SearchPlan) -> float:
        return plan.probes * items / lists + plan.refine * _K * _RESCORE_COST

    def measured(plan: SearchPlan) -> SearchPlan:
        found = index.search(queries, _K, plan)[1].tolist()
        hits = sum(len(exact.intersection(row)) for exact, row in zip(truth, found, strict=True))
        return replace(plan, recall=hits / (_K * len(truth)))

    probes = sorted({round(count) for count in np.geomspace(1, lists, 16)})
    plans = sorted(
        (SearchPlan(lists, count, refine, 0.0, data) for count in probes for refine in _REFINES), key=cost
    )
    # Refining cannot recover what the probes miss, so the largest refinement rules most plans out.
    enough = next(
        (p for p in probes if measured(SearchPlan(lists, p, _REFINES[-1], 0.0)).recall >= TARGET_RECALL), None
    )
    if enough is None:
        return None
    return next(
        plan for plan in (measured(p) for p in plans if p.probes >= enough) if plan.recall >= TARGET_RECALL
    )
