"""A second model for a share of users, on real servers."""

import random
from contextlib import closing

import pytest

from ckv_models.errors import InputError
from ckv_server.control.budget import divide
from ckv_server.engine.footprint import pool_bytes
from ckv_store.base import open_store
from collectivekv import ItemUpdate, RecommendRequest
from service_harness import (
    ADMIN,
    Server,
    ckv,
    events_of,
    eventually,
    grows,
    in_threads,
    model_scores,
    refreshed,
    refused,
    scored,
    small_bundle,
)

HISTORIES = {f"user-{n}": random.Random(n).sample(range(200), 5) for n in range(200)}
CACHE_BYTES = 4 << 20


@pytest.fixture
def bundles(tmp_path):
    made = {
        "old": (old := small_bundle()),
        "retrained": small_bundle(1, window=40),
        "refreshed": refreshed(old),
    }
    for name, bundle in made.items():
        bundle.save(tmp_path / name)
    return made


@pytest.fixture
def start(tmp_path, bundles):
    def started(*flags, cache_bytes=CACHE_BYTES):
        flags = "--admin-token", ADMIN, "--cache-bytes", cache_bytes, *flags
        return Server(tmp_path / "old", tmp_path / "store", *flags)

    return started


def ingest(client):
    client.ingest([event for user, items in HISTORIES.items() for event in events_of(items, user)])


def replies(server):
    requests = [RecommendRequest(user_id=user, k=3) for user in HISTORIES]
    return dict(zip(HISTORIES, server.client().batch_recommend(requests), strict=True))


def users_of(server, bundle):
    return {user for user, reply in replies(server).items() if reply.model_version == bundle.version}


def check_scores(server, bundles):
    models = {bundle.version: bundle for bundle in bundles.values()}
    for user, reply in list(replies(server).items())[:20]:
        bundle = models[reply.model_version]
        scores = model_scores(bundle.model, HISTORIES[user])
        expected = {item: scores[bundle.output_index[item]].item() for item in reply.item_ids}
        assert scored(reply) == pytest.approx(expected, abs=1e-4)


def has_its_whole_cache(server):
    return 0.999 * CACHE_BYTES < server.metric("ckv_cache_capacity_bytes") <= CACHE_BYTES


@pytest.mark.parametrize("name", ["retrained", "refreshed"])
def test_the_same_users_get_it_everywhere_until_it_is_promoted(start, bundles, name):
    old, canary = bundles["old"], bundles[name]
    with start() as a, start() as b:
        ingest(admin := a.client(token=ADMIN))
        replies(a)
        misses = a.metric("ckv_cache_misses_total")
        status = admin.load_model(name, traffic_share=0.2)
        assert (status.model_version, status.canary_version) == (old.version, canary.version)
        few = users_of(a, canary)
        assert 20 < len(few) < 60
        assert a.client().recommend(events=events_of([1])).model_version == old.version
        ckv("model", "load", name, "--traffic-share", 0.5, "--target", a.target, "--token", ADMIN)
        half = users_of(a, canary)
        assert few < half and 75 < len(half) < 125
        assert a.metric("ckv_cache_misses_total") == misses  # Everybody stayed warm.
        assert a.metric("ckv_cache_users") == len(HISTORIES) and has_its_whole_cache(a)
        eventually(lambda: users_of(b, canary) == half)
        b.kill()
        with start() as restarted:
            assert users_of(restarted, canary) == half  # From its first call.
            check_scores(restarted, bundles)
            refused("FAILED_PRECONDITION", admin.promote_canary, model_version="other", match=canary.version)
            for _ in range(2):
                status = ckv("model", "promote", canary.version, "--target", a.target, "--token", ADMIN)
            assert (status["previous_model_version"], status["canary_version"]) == (old.version, "")
            eventually(lambda: users_of(restarted, canary) == set(HISTORIES))
        check_scores(a, bundles)
        assert a.metric("ckv_cache_misses_total") == misses and has_its_whole_cache(a)
        assert admin.rollback_model().model_version == old.version


def test_each_way_to_end_it_under_load_and_what_is_refused(start, bundles, tmp_path):
    old, canary, answered = bundles["old"], bundles["retrained"], []
    with start() as server, closing(open_store(tmp_path / "store")) as store:
        ingest(admin := server.client(token=ADMIN))
        ends = (
            lambda: ckv("model", "drop", "--target", server.target, "--token", ADMIN),
            admin.rollback_model,
            lambda: admin.load_model("retrained", traffic_share=0),
            lambda: admin.load_model("old"),
        )
        with in_threads(1, lambda _, n: answered.append(admin.recommend(f"user-{n % 200}"))):
            for end in ends:
                admin.load_model("retrained", traffic_share=0.5)
                grows(answered, 10)
                end()
                assert (users_of(server, canary), admin.get_model().previous_model_version) == (set(), "")
        eventually(lambda: has_its_whole_cache(server))
        assert store.bundle_versions() == [old.version] and admin.drop_canary().canary_share == 0
        check_scores(server, bundles)
        for share in (-0.1, 1.5, float("nan")):
            refused("INVALID_ARGUMENT", admin.load_model, "retrained", traffic_share=share, match="share")
        refused("FAILED_PRECONDITION", admin.load_model, "old", traffic_share=0.5, match="current model")
        refused("FAILED_PRECONDITION", admin.promote_canary, match="no canary")
        for call in (server.client().promote_canary, server.client().drop_canary):
            refused("UNAUTHENTICATED", call)


@pytest.mark.parametrize("name", ["retrained", "refreshed"])
def test_both_models_fit_the_budget_and_follow_deletions_and_the_catalogue(start, bundles, name):
    budget = sum(pool_bytes(bundles[each].model) for each in {"old", name} - {"refreshed"}) + 60_000
    with start(cache_bytes=budget) as a, start() as b:
        ingest(admin := a.client(token=ADMIN))
        replies(a)
        admin.load_model(name, traffic_share=0.5)
        theirs = users_of(a, bundles[name])
        assert a.metric("ckv_cache_users") < 60
        assert 0.9 * budget < a.metric("ckv_cache_bytes") <= a.metric("ckv_cache_capacity_bytes") <= budget
        eventually(lambda: users_of(b, bundles[name]) == theirs)
        users = [min(theirs), min(set(HISTORIES) - theirs)]
        best = [admin.recommend(user, 1).item_ids[0] for user in users]
        admin.update_items([ItemUpdate(item, hidden=True) for item in best])
        assert not {item for user in users for item in admin.recommend(user).item_ids} & set(best)
        here, there = a.metric("ckv_cache_users"), b.metric("ckv_cache_users")
        for user in users:
            admin.delete_user(user)
        assert a.metric("ckv_cache_users") == here - 2
        eventually(lambda: b.metric("ckv_cache_users") == there - 2)


def test_a_canary_that_does_not_fit_is_refused_with_the_bytes_that_would_do(bundles):
    old, canary = bundles["old"], bundles["retrained"]
    small = pool_bytes(old.model) + 10_000
    with pytest.raises(InputError, match=r"--cache-bytes of at least (\d+)") as caught:
        divide(small, old, canary, 0.5)
    enough = int(caught.value.args[0].split("least ")[1].split()[0])
    assert sum(divide(enough, old, canary, 0.5)) == enough
