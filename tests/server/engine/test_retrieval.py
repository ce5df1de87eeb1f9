from dataclasses import replace

import numpy as np
import pytest
import torch

from ckv_loadtest.bench.search import synthetic_catalogue
from ckv_loadtest.bench.servers import full_window_histories
from ckv_models.approximate import SearchPlan
from ckv_models.bundle import Bundle
from ckv_models.config import ModelConfig
from ckv_models.errors import InputError
from ckv_models.synthetic import random_bundle
from ckv_offline.tasks.next_item import search_plan
from ckv_offline.tasks.next_item.search_plan import TARGET_RECALL, calibrate, exact_top
from ckv_server.engine import retrieval
from ckv_server.engine.core import Engine
from ckv_server.engine.filters import Filter
from ckv_server.engine.options import EngineOptions
from ckv_server.engine.retrieval import ItemSearch

ITEMS = 6000


@pytest.fixture(scope="module")
def catalogue():
    return synthetic_catalogue(ITEMS, 32, queries=120)


def random_filters(rng, scores):
    """Narrow and wide, and some that ban exactly the best items."""

    def some(count):
        return np.sort(rng.choice(ITEMS, count, replace=False)).astype(np.int32)

    return [
        Filter(
            int(rng.choice([1, 10, 500])),
            np.sort(np.argsort(-row)[: rng.choice([0, 30, 900, 3000])]).astype(np.int32),
            some(rng.choice([0, 0, 50, ITEMS - 5, ITEMS])),
            some(rng.choice([0, 3, 700, 2500, ITEMS])) if rng.random() < 0.5 else None,
            boosts=[
                (some(rng.choice([1, 60, 3000])), rng.choice([-9, -0.25, 0.5])) for _ in range(rng.choice(3))
            ],
        )
        for row in scores
    ]


def expected_items(scores, wanted):
    """It boosts `scores`."""
    for members, amount in wanted.boosts:
        scores[members] += amount
    eligible = np.arange(ITEMS) if wanted.allowed is None else wanted.allowed
    eligible = np.setdiff1d(eligible, np.union1d(wanted.seen, wanted.excluded))
    return eligible, eligible[np.argsort(-scores[eligible], kind="stable")][: wanted.k]


@pytest.mark.parametrize(
    ("dtype", "faiss"),
    [(torch.float32, False), (torch.float32, True), (torch.float64, False)],
    ids=["screen", "faiss", "product"],
)
@pytest.mark.parametrize("batch", [1, 40])
def test_exact_search_equals_brute_force_under_any_filter(catalogue, dtype, faiss, batch):
    vectors, queries = (tensor.to(dtype) for tensor in catalogue)
    search, scores = ItemSearch(vectors, torch.ones(ITEMS), faiss=faiss), (queries @ vectors.T).numpy()
    filters = random_filters(np.random.default_rng(0), scores)
    for first in range(0, len(queries), batch):
        part = slice(first, first + batch)
        for row, wanted, found in zip(
            scores[part], filters[part], search.search(queries[part], filters[part]), strict=True
        ):
            eligible, best = expected_items(row, wanted)
            assert np.isin(found.items, eligible).all() and len(set(found.items)) == len(best)
            np.testing.assert_allclose(row[found.items], row[best], atol=1e-5)
            np.testing.assert_allclose(found.scores, row[best], atol=1e-5)


def test_popular_items_obey_the_same_filters(catalogue):
    popularity = torch.randint(50, (ITEMS,), generator=torch.Generator().manual_seed(0)).float()
    search = ItemSearch(catalogue[0], popularity)
    for wanted in random_filters(np.random.default_rng(1), np.tile(popularity.numpy(), (60, 1))):
        shares, found = (popularity / popularity.sum()).numpy(), search.popular(wanted)
        eligible, best = expected_items(shares, wanted)
        assert np.isin(found.items, eligible).all() and len(set(found.items)) == len(best)
        np.testing.assert_allclose([found.scores, shares[found.items]], [shares[best]] * 2, atol=1e-6)
        assert wanted.boosts or found.items.tolist() == best.tolist()


def test_even_a_poor_approximate_index_keeps_filters_lengths_and_scores_right(catalogue):
    vectors, queries = catalogue
    search, scores = (
        ItemSearch(vectors, torch.ones(ITEMS), SearchPlan(64, 1, 1, 0.0)),
        (queries @ vectors.T).numpy(),
    )
    filters = random_filters(np.random.default_rng(2), scores)
    for row, wanted, found in zip(scores, filters, search.search(queries, filters), strict=True):
        eligible, best = expected_items(row, wanted)
        assert np.isin(found.items, eligible).all() and len(set(found.items)) == len(best)
        np.testing.assert_allclose(found.scores, -np.sort(-row[found.items]), atol=1e-5)


def test_a_calibrated_plan_keeps_its_recall_on_other_queries(catalogue):
    vectors, queries = catalogue
    plan = calibrate(vectors, queries[:60])
    assert plan.recall >= TARGET_RECALL and plan.probes < plan.lists
    found = ItemSearch(vectors, torch.ones(ITEMS), plan).search(queries[60:], [Filter(100)] * 60)
    truth = exact_top(vectors, queries[60:], 100)
    assert np.mean([len(exact & set(r.items.tolist())) for exact, r in zip(truth, found, strict=True)]) >= 95


def test_a_large_catalogues_bundle_carries_its_plan_to_the_engine(tmp_path, monkeypatch):
    config = ModelConfig(items=3000, width=32, window=8)
    bundle, histories = random_bundle(config), full_window_histories(config, 40)
    assert search_plan.with_search_plan(bundle, histories).search is None
    monkeypatch.setattr(search_plan, "MIN_ITEMS", 3000)
    planned = search_plan.with_search_plan(bundle, histories)
    planned.save(tmp_path / "model")
    loaded = Bundle.load(tmp_path / "model")
    assert loaded.search == planned.search and loaded.search.recall >= TARGET_RECALL
    assert loaded.version == planned.version != bundle.version
    users, nearest = torch.randn(9, 32), [Filter(50)] * 9
    rebuilt = ItemSearch(loaded.model.item_vectors, loaded.popularity, replace(loaded.search, data=None))
    monkeypatch.setattr(retrieval, "train_index", None)  # The bundle has it.
    found = Engine(loaded, EngineOptions(1 << 20)).search.search(users, nearest)
    assert [r.items.tolist() for r in found] == [r.items.tolist() for r in rebuilt.search(users, nearest)]
    planned.search.data.lists[7] = planned.search.lists
    planned.save(tmp_path / "damaged")
    with pytest.raises(InputError, match="item index has the wrong"):
        Bundle.load(tmp_path / "damaged")
    for search, exact in (("auto", False), ("faiss", True)):
        assert Engine(loaded, EngineOptions(1 << 20, search=search)).search._exact == exact
