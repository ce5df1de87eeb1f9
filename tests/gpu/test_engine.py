"""The engine gives the CPU's answers on a GPU, real or pretend."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import device_cases
from ckv_models import faiss_search
from ckv_models.heads import history
from ckv_server.engine import graph_forward
from ckv_server.engine.filters import Filter
from ckv_server.engine.retrieval import ItemSearch
from click_harness import BATCHED, LATEST, VARIANTS, chances, check_batch, click_bundle, mixed_batch
from engine_harness import ITEMS, Harness, bundle_of, history_batch, in_float64, recompute


@pytest.mark.parametrize(("kind", "code"), [*device_cases.MODELS, ("sasrec", "shared"), ("sasrec", "wide")])
def test_graph_steps_match_recomputation(cuda, kind, code):
    device_cases.check_step(kind, code, cuda, rounds=12)


def test_a_batch_larger_than_the_last_graph_is_split_even_within_a_user(cuda, monkeypatch):
    monkeypatch.setattr(graph_forward, "BUCKETS", (1, 2, 4))
    bundle, rng = bundle_of("hstu", "full"), random.Random(0)
    harness = Harness(bundle, device=cuda)
    batch = {
        user: [(n * n * 10**6, rng.randrange(ITEMS)) for n in range(events)]
        for user, events in zip("abcde", (3, 10, 1, 2, 1), strict=True)
    }
    for user, (vector, _) in harness.request(batch, 10**9).items():
        expected, _ = recompute(bundle.model, harness.history(user), 10**9)
        torch.testing.assert_close(vector.cpu(), expected, atol=2e-3, rtol=0)


def test_the_papers_pipeline_passes_the_start_up_check(cuda):
    engine = Harness(bundle_of("sasrec", "paper"), device=cuda, attention="expand", search="faiss").engine
    engine.warm_up()
    assert engine.kv_cache.allocator.used == 0


@pytest.mark.parametrize(("variant", "more"), [*((name, {}) for name in VARIANTS), ("hstu", LATEST)])
def test_click_models_give_their_own_chances(cuda, variant, more):
    bundle, events = click_bundle(variant, **more), [7, 3, 41, 3, 18]
    harness = Harness(bundle, device=cuda)
    harness.engine.warm_up()
    [(window, _)] = harness.request({"a": list(enumerate(events))}, 10).values()
    [found] = harness.engine.search.search(window[None], [Filter(ITEMS)])
    errors = np.abs(found.scores - chances(bundle.model, events, found.items.tolist()).numpy())
    assert len(errors) == ITEMS and np.median(errors) < 1e-3  # Rounding may change what a search picks.


@pytest.mark.parametrize(("variant", "code", "more", "options"), BATCHED)
def test_a_batch_of_clicks_gives_each_request_its_own_chances(cuda, variant, code, more, options):
    bundle = click_bundle(variant, code, **more)
    harness = Harness(bundle, device=cuda, dtype=torch.float64, **options)  # So that no search's pick flips.
    rows, filters = mixed_batch(harness, 11)
    check_batch(harness, in_float64(bundle), filters, harness.engine.search.search(rows, filters))


@pytest.mark.parametrize("more", [{}, {"types": ("buy",), "own_new_items": True, "outputs": ITEMS + 2}])
def test_the_history_head_matches_the_cpus(cuda, more, monkeypatch):
    monkeypatch.setattr(history, "_GATHERED_AT_ONCE", 24 * 50)
    on_cpu, on_gpu = (
        search.search(queries, filters)
        for device in (torch.device("cpu"), cuda)
        for search, queries, filters in [history_batch(device, 9, **more)]
    )
    for expected, found in zip(on_cpu, on_gpu, strict=True):
        assert found.items.tolist() == expected.items.tolist()
        np.testing.assert_allclose(found.scores, expected.scores, atol=1e-4)


@pytest.mark.parametrize("faiss", [True, False])
def test_item_search_matches_the_cpus(cuda, faiss):
    generator = torch.Generator().manual_seed(0)
    vectors, queries = torch.randn(5000, 32, generator=generator), torch.randn(3, 32, generator=generator)
    filters = [Filter(20, torch.arange(0, seen, 2).int().numpy()) for seen in (0, 400, 5000)]
    odd = torch.arange(1, 6000, 2).int().numpy()
    filters[1] = filters[1]._replace(allowed=odd[::3], boosts=[(odd[::2], 4.0), (odd[::5], -1.0)])
    on_cpu, on_gpu = (
        ItemSearch(vectors.to(device), torch.ones(5000), faiss=faiss).search(queries.to(device), filters)
        for device in ("cpu", cuda)
    )
    assert [r.items.tolist() for r in on_gpu] == [r.items.tolist() for r in on_cpu]


def test_two_threads_may_search_one_index(cuda):
    rows = torch.eye(16, device=cuda)
    if not faiss_search.faiss_serves(rows):
        pytest.skip("needs faiss-gpu")
    index = faiss_search.FlatIndex(rows, inner_product=False)
    with ThreadPoolExecutor(2) as threads:
        found = list(threads.map(lambda _: index.nearest(rows).tolist(), range(40)))
    assert found == [list(range(16))] * 40


def test_codes_read_late_are_those_from_before_their_pages_were_reused(cuda):
    harness, rng = Harness(bundle_of("hstu", "mixed"), device=cuda, page_size=4), random.Random(0)
    engine = harness.engine

    def add(*users):
        harness.request({user: [(n, rng.randrange(ITEMS)) for n in range(7)] for user in users}, 10)

    add("a", "b", "c")
    before = {user: engine.snapshot(engine.cache.peek(user)) for user in "abc"}
    later = {}
    for users, overwrite in (("ab", lambda: add("d", "e")), ("c", lambda: engine.install("f", before["a"]))):
        for user in users:
            later[user] = engine.snapshot_later(engine.cache.peek(user))
            engine.cache.drop(user)
        overwrite()
    for user, snapshot in later.items():
        assert all(map(torch.equal, snapshot().records.tensors, before[user].records.tensors))
