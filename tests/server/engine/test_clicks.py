"""Cached equals recomputed, for click models."""

import random

import numpy as np
import pytest
import torch

from ckv_models.cache_layout import COLUMNS
from ckv_models.errors import InputError
from ckv_server.engine import click_search
from ckv_server.engine.core import Engine
from ckv_server.engine.options import EngineOptions
from ckv_server.engine.retrieval import Filter
from click_harness import ITEMS, VARIANTS, chances, click_bundle
from engine_harness import Harness, in_float64


@pytest.mark.parametrize(
    ("variant", "code", "options"),
    [
        *((variant, "default", {}) for variant in VARIANTS),
        ("sim-hard", "full", {}),
        ("sdim", "full", {}),
        ("hstu", "full", {}),
        ("hstu", "paper", {"attention": "codes"}),
        ("hstu", "default", {"attention": "codes"}),
    ],
)
def test_cached_equals_recomputed_through_late_events_and_restarts(variant, code, options):
    bundle, rng = click_bundle(variant, code, categories=300 if code == "full" else 4), random.Random(0)
    harness, model = Harness(bundle, dtype=torch.float64, page_size=4, **options), in_float64(bundle)
    harness.engine.warm_up()
    for turn in range(9):
        if turn == 6:
            harness.restart()
        counts = {"light": 1, "heavy": rng.choice([0, 3, 12]) if turn else 35}
        events = {
            user: [(10 * turn + rng.randrange(-15, 10), rng.randrange(ITEMS)) for _ in range(count)]
            for user, count in counts.items()
        }
        for user, (window, _) in harness.request(events, 1000).items():
            [ranking] = harness.engine.search.search(window[None], [Filter(ITEMS)])
            expected = chances(model, [item for _, item in harness.history(user)], ranking.items.tolist())
            assert sorted(ranking.items) == [*range(ITEMS)] and (np.diff(ranking.scores) <= 0).all()
            np.testing.assert_allclose(ranking.scores, expected, atol=1e-6)
    assert harness.rebuilds


def test_only_the_most_clicked_eligible_items_are_scored_unless_more_are_wanted(monkeypatch):
    monkeypatch.setattr(click_search, "SHORTLIST", 10)
    bundle = click_bundle("twin")
    search = Engine(bundle, EngineOptions(1 << 20, backend="torch")).search
    cold = chances(bundle.model, [], range(ITEMS))
    best = sorted(range(2, 12), key=lambda item: -cold[item])[:3]
    ranking = search.popular(Filter(3, excluded=np.arange(2, dtype=np.int32)))
    assert ranking.items.tolist() == best
    np.testing.assert_allclose(ranking.scores, cold[best], atol=1e-6)
    assert len(search.popular(Filter(ITEMS)).items) == ITEMS
    assert not len(search.popular(Filter(1, allowed=np.empty(0, np.int32))).items)


def test_the_start_up_check_catches_a_wrong_window(monkeypatch):
    engine = Engine(click_bundle("sim-hard"), EngineOptions(1 << 20, backend="torch"))
    wrong = COLUMNS["category"]._replace(values=lambda model, items, ticks: torch.ones_like(items))
    monkeypatch.setitem(COLUMNS, "category", wrong)
    with pytest.raises(InputError, match="refusing to serve"):
        engine.warm_up()
