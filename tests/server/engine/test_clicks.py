"""Cached equals recomputed, for click models."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch

from ckv_models.cache_layout import COLUMNS
from ckv_models.click_hold import Hold
from ckv_models.config import ClickConfig, ModelConfig, choose_codes
from ckv_models.errors import InputError
from ckv_models.synthetic import random_bundle
from ckv_server.engine import click_search
from ckv_server.engine.core import Engine
from ckv_server.engine.filters import Filter
from ckv_server.engine.options import EngineOptions
from click_harness import (
    BATCHED,
    ITEMS,
    LATEST,
    VARIANTS,
    chances,
    check_batch,
    click_bundle,
    held_chances,
    mixed_batch,
)
from engine_harness import Harness, in_float64


@pytest.mark.parametrize("more", [{}, LATEST], ids=["clicks", "outcomes"])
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
def test_cached_equals_recomputed_through_late_events_and_restarts(variant, code, options, more):
    bundle, rng = (
        click_bundle(variant, code, categories=300 if code == "full" else 4, **more),
        random.Random(0),
    )
    numbers = ITEMS * (3 if more else 1)
    harness, model = Harness(bundle, dtype=torch.float64, page_size=4, **options), in_float64(bundle)
    harness.engine.warm_up()
    for turn in range(9):
        if turn == 6:
            harness.restart()
        counts = {"light": 1, "heavy": rng.choice([0, 3, 12]) if turn else 35}
        events = {
            user: [(10 * turn + rng.randrange(-15, 10), rng.randrange(numbers)) for _ in range(count)]
            for user, count in counts.items()
        }
        for user, (window, _) in harness.request(events, 1000).items():
            context = {"page": rng.choice(["home", "search", "new"]), "phone": "old"} if turn % 4 else None
            [ranking] = harness.engine.search.search(window[None], [Filter(ITEMS, context=context)])
            expected = chances(
                model, [item for _, item in harness.history(user)], ranking.items.tolist(), context
            )
            assert sorted(ranking.items) == [*range(ITEMS)] and (np.diff(ranking.scores) <= 0).all()
            np.testing.assert_allclose(ranking.scores, expected, atol=1e-6)
    assert harness.rebuilds


@pytest.mark.parametrize(
    ("variant", "more", "options"),
    [("twin", LATEST, {}), ("hstu", LATEST, {}), ("hstu", {}, {"attention": "codes"})],
)
def test_a_held_level_is_that_of_the_events_before_the_requests_period(variant, more, options):
    bundle, rng = click_bundle(variant, window=13, hold=Hold(70, 40, (3, 8, 8)), **more), random.Random(0)
    harness, model = Harness(bundle, dtype=torch.float64, page_size=4, **options), in_float64(bundle)
    harness.engine.warm_up()
    for turn in range(14):
        if turn == 9:
            harness.restart()
        counts = {"light": 1, "heavy": rng.choice([0, 3, 12]) if turn else 35}
        events = {
            user: [
                (10 * turn + rng.randrange(-5, 10), rng.randrange(ITEMS * (3 if more else 1)))
                for _ in range(n)
            ]
            for user, n in counts.items()
        }
        now = 10 * turn + rng.choice([0, 1, 11])
        for user, (window, _) in harness.request(events, now).items():
            [ranking] = harness.engine.search.search(window[None], [Filter(9, context={"page": "home"})])
            expected = held_chances(model, harness.history(user), now, ranking.items, {"page": "home"})
            np.testing.assert_allclose(ranking.scores, expected, atol=1e-6)


@pytest.mark.parametrize(("variant", "code", "more", "options"), BATCHED)
def test_a_requests_scores_do_not_depend_on_its_batch_or_how_that_is_cut(
    variant, code, more, options, monkeypatch
):
    bundle = click_bundle(variant, code, **more)
    for limits in [(1 << 30,) * 3, (1 << 30, 8000, 1000), (1, 1, 0)]:
        monkeypatch.setitem(click_search._LIMITS, "cpu", click_search._Limits(*limits))
        harness = Harness(bundle, dtype=torch.float64, page_size=4, **options)
        rows, filters = mixed_batch(harness, 11)
        check_batch(harness, in_float64(bundle), filters, harness.engine.search.search(rows, filters))


def test_numbas_attention_on_codes_reads_each_users_own():
    bundle = click_bundle("hstu", hold=Hold(70, 40, (3, 8, 8)))
    harness = Harness(bundle, attention="codes")
    rows, filters = mixed_batch(harness, 11)
    check_batch(harness, bundle.model, filters, harness.engine.search.search(rows, filters), tolerance=1e-5)


@pytest.mark.parametrize(("items", "size"), [(21_845, 2), (21_846, 4)])
def test_the_largest_event_numbers_survive_the_cache(items, size):
    config = ModelConfig(items, "hstu", 8, 2, 2, 5, click=ClickConfig(), non_clicks=True)
    bundle = random_bundle(replace(config, codes=choose_codes(config, "default")))
    harness, history = Harness(bundle, dtype=torch.float64), [3 * items - 1, 2**15, 2 * items - 1, 0]
    [(window, seen)] = harness.request({"ann": list(enumerate(history))}, 9).values()
    [ranking] = harness.engine.search.search(window[None], [Filter(5)])
    np.testing.assert_allclose(ranking.scores, chances(in_float64(bundle), history, ranking.items), atol=1e-6)
    assert seen == [0, 2**15 - items, items - 1] and config.number_bytes == size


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
