"""Cached equals recomputed, and a code depends on nothing but the events in its receptive field."""

import random

import pytest
import torch

from ckv_kernels import ops
from ckv_models.cache_layout import SPARE_EVENTS, CacheLayout
from ckv_models.config import ModelConfig, choose_codes
from ckv_models.errors import InputError
from ckv_models.pool import Pool
from ckv_server.engine import cpu_forward
from ckv_server.engine.core import MAX_STEP_EVENTS, Update
from ckv_server.engine.footprint import pool_bytes
from engine_harness import ITEMS, Harness, bundle_of, in_float64, recompute

SECOND = 1_000_000
MODELS = [(kind, code) for kind in ("sasrec", "hstu") for code in ("default", "mixed", "wide", "full")]
MODELS += [("sasrec", "shared"), ("hstu", "shared")]


def random_traffic(rng, rounds, users=5):
    """Appends, ties, shallow and deep late events, bursts, and requests with nothing new."""
    now = 10**6 * SECOND
    for _ in range(rounds):
        batch = {}
        for user in rng.sample(range(users), rng.randint(1, users)):
            steps = []
            for _ in range(rng.choice([0, 1, 1, 1, 2, 5, 20, 40])):
                now += rng.choice([0, 1, 50, 400]) * SECOND
                lateness = rng.choices([0, 300, 3000, 10**5], [80, 14, 5, 1])[0] * SECOND
                steps.append((now - lateness, rng.randrange(ITEMS)))
            batch[str(user)] = steps
        yield batch, now + rng.choice([-500, 0, 10**4]) * SECOND


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("kind", "code"), MODELS)
def test_codes_are_exact_in_float64_whatever_the_batch_pages_evictions_and_restarts(kind, code, seed):
    rng = random.Random(f"{kind} {code} {seed}")
    bundle = bundle_of(kind, code, window=[1, 6, 23][seed])
    model = in_float64(bundle)
    room = (
        pool_bytes(model)
        + (bundle.config.window + 80) * CacheLayout(bundle.config).event_bytes
        + [10**6, 4000, 2000][seed]
    )
    harness = Harness(bundle, dtype=torch.float64, page_size=rng.choice([1, 4, 7, 16]), cache_bytes=room)
    answers = evictions = 0
    for batch, now in random_traffic(rng, 14):
        for user, (vector, seen) in harness.request(batch, now).items():
            history = harness.history(user)
            assert seen == sorted({item for _, item in history})
            if not history:
                assert vector is None
                continue
            answers += 1
            expected, codes = recompute(model, history, now)
            torch.testing.assert_close(vector, expected, rtol=0, atol=1e-9)
            if harness.engine.cache.peek(user):
                for stored, computed in zip(harness.stored_codes(user), codes, strict=True):
                    assert all(torch.equal(a, b[-len(a) :]) for a, b in zip(stored, computed, strict=True))
        cache = harness.engine.cache
        pages = [page for _, state in cache.residents() for page in state.pages]
        assert len(pages) == len(set(pages)) == harness.engine.kv_cache.allocator.used
        assert cache.nbytes <= room
        if rng.random() < 0.1:
            evictions += cache.evictions
            harness.restart()
    assert 0 < harness.rebuilds < answers
    assert bool(evictions + harness.engine.cache.evictions) == (seed > 0)


PIPELINES = [{}, {"backend": "numba"}, {"attention": "expand", "search": "faiss"}]


@pytest.mark.parametrize("options", PIPELINES, ids=["fused", "operators", "paper"])
@pytest.mark.parametrize(("kind", "code"), MODELS)
def test_served_scores_match_given_the_same_codes_and_rankings_match_recomputation(kind, code, options):
    bundle = bundle_of(kind, code, window=150, width=36)  # So that every event's codes stay resident.
    model, harness = bundle.model, Harness(bundle, **options)

    def expand(codec, codes):
        if not isinstance(codec, Pool):
            return codes.float()[None]
        return ops.expand(codes, torch.arange(len(codes)), codec.codebook(2), "torch")[None]

    overlaps = []
    for batch, now in random_traffic(random.Random(0), 8):
        for user, (vector, _) in harness.request(batch, now).items():
            if vector is None:
                continue
            stored = [
                (expand(block.keys, values if block.shares_code else keys), expand(block.values, values))
                for block, (keys, values) in zip(model.blocks, harness.stored_codes(user), strict=True)
            ]
            given, _ = recompute(model, harness.history(user), now, lambda layer, *_, s=stored: s[layer])
            scores = model.item_vectors @ vector
            torch.testing.assert_close(scores, model.item_vectors @ given, rtol=0, atol=1e-4)
            fresh = model.item_vectors @ recompute(model, harness.history(user), now)[0]
            overlaps.append(torch.isin(scores.topk(10).indices, fresh.topk(10).indices).float().mean())
    assert sum(overlaps) / len(overlaps) >= 0.99


@pytest.mark.parametrize("tabled", [ITEMS + 1, 0], ids=["first codes looked up", "computed"])
@pytest.mark.parametrize(("kind", "code"), [("sasrec", "default"), ("hstu", "default"), ("sasrec", "wide")])
def test_the_fused_step_slides_its_window(kind, code, tabled, monkeypatch):
    monkeypatch.setattr(cpu_forward, "_MOST_TABLED", tabled)
    bundle = bundle_of(kind, code, window=9)
    harness, rng, matches = Harness(bundle), random.Random(0), 0
    for second in range(120):
        vector, _ = harness.request({"u": [(second**2 * SECOND, rng.randrange(ITEMS))]}, 10**5 * SECOND)["u"]
        matches += torch.allclose(
            vector, recompute(bundle.model, harness.history("u"), 10**5 * SECOND)[0], atol=1e-4
        )
    assert matches >= 110  # A near-tie in the router may flip a code.
    assert harness.rebuilds == 0
    assert harness.engine.kv_cache.allocator.used <= 3
    harness.engine.warm_up()


@pytest.mark.parametrize("options", [{}, {"backend": "numba"}], ids=["fused", "operators"])
@pytest.mark.parametrize("windows", [(9, 2, 4), (3, 5, 9)])
@pytest.mark.parametrize(("kind", "code"), [("sasrec", "default"), ("hstu", "wide"), ("sasrec", "full")])
def test_layers_keep_their_own_windows_and_read_event_types(kind, code, windows, options):
    bundle = bundle_of(kind, code, window=9, windows=windows, types=("buy", "cart"))
    harness, rng, matches = Harness(bundle, **options), random.Random(0), 0
    harness.engine.warm_up()
    for second in range(80):
        if second == 60:
            harness.restart()
        event, now = (second**2 * SECOND, rng.randrange(3 * ITEMS)), 10**5 * SECOND
        vector, _ = harness.request({"u": [event]}, now)["u"]
        matches += torch.allclose(vector, recompute(bundle.model, harness.history("u"), now)[0], atol=2e-3)
    assert matches >= 72  # A near-tie in the router may flip a code.
    assert harness.rebuilds == 1
    plain = [(time, number % ITEMS) for time, number in harness.history("u")]
    assert not torch.allclose(vector, recompute(bundle.model, plain, now)[0], atol=0.02)


@pytest.mark.parametrize("windows", [None, (3, 2, 3)])
@pytest.mark.parametrize("kind", ["sasrec", "hstu"])
def test_only_the_receptive_field_matters_and_all_of_it_does(kind, windows):
    model, rng = in_float64(bundle_of(kind, "full", window=3, windows=windows)), random.Random(0)
    history = [(second * 40 * SECOND, rng.randrange(ITEMS)) for second in range(30)]
    field, now = model.config.receptive_field, 10**4 * SECOND
    whole, codes = recompute(model, history, now)
    torch.testing.assert_close(recompute(model, history[-field:], now)[0], whole, rtol=0, atol=1e-12)
    assert not torch.allclose(recompute(model, history[-field + 1 :], now)[0], whole, rtol=0, atol=1e-9)
    for early, late in zip(recompute(model, history[:20], 10 * now)[1], codes, strict=True):
        assert torch.equal(early[0], late[0][:20]) and torch.equal(early[1], late[1][:20])


def test_hstu_answers_depend_on_the_request_time():
    harness = Harness(bundle_of("hstu", "default"))
    soon = harness.request({"u": [(0, 1), (SECOND, 2)]}, 2 * SECOND)["u"][0]
    assert not torch.allclose(soon, harness.request({"u": []}, 1000 * SECOND)["u"][0], atol=1e-3)
    torch.testing.assert_close(soon, harness.request({"u": []}, 2 * SECOND)["u"][0])


@pytest.mark.parametrize(("depth", "rebuilds"), [(1, 0), (SPARE_EVENTS, 0), (SPARE_EVENTS + 1, 1)])
def test_a_late_event_needs_a_rebuild_only_past_the_spare_events(depth, rebuilds):
    harness = Harness(bundle_of("sasrec", "default"))
    for second in range(50):
        harness.request({"u": [(second * SECOND, second)]}, 0)
    harness.request({"u": [((49 - depth) * SECOND, 55)]}, 0)
    assert harness.rebuilds == rebuilds


def test_a_state_is_never_used_for_another_head():
    harness = Harness(bundle_of("sasrec", "default"))
    harness.request({"u": [(0, 1)]}, 0)
    assert harness.engine.advance([Update("u", "another history", [(1, 2)], "next", 0)])[1] == [None]


def test_a_failed_step_leaks_no_pages_and_keeps_no_half_updated_user():
    harness = Harness(bundle_of("sasrec", "default"))
    harness.request({"a": [(0, 1)], "b": [(0, 2)]}, 0)
    with pytest.raises(IndexError):
        harness.request({"a": [(1, ITEMS)], "c": [(1, 3)] * MAX_STEP_EVENTS}, 0)
    assert [user for user, _ in harness.engine.cache.residents()] == ["b"]
    assert harness.engine.kv_cache.allocator.used == 1


def test_the_least_recently_used_user_is_evicted():
    bundle = bundle_of("sasrec", "default")
    harness = Harness(bundle, cache_bytes=pool_bytes(bundle.model) + 3700)
    for user in "abcad":
        harness.request({user: [(0, 1)]}, 0)
    assert [user for user, _ in harness.engine.cache.residents()] == ["c", "a", "d"]


def test_a_cache_too_small_for_one_user_is_refused():
    with pytest.raises(InputError, match=r"--cache-bytes must be at least \d+"):
        Harness(bundle_of("sasrec", "default"), cache_bytes=1000)


@pytest.mark.parametrize(
    ("items", "window", "rows"),
    [(256, 200, 256), (3706, 200, 3706), (12101, 200, 12101), (10**6, 200, 4096), (3706, 2048, 256)],
)
def test_the_default_code_has_four_bytes_a_private_part_and_a_wide_first_pool_where_it_pays(
    items, window, rows
):
    first, second = choose_codes(ModelConfig(items, window=window), "default")
    assert (first.nbytes, second.nbytes, second.keys.private, first.keys.pool_size) == (4, 4, 1, rows)
