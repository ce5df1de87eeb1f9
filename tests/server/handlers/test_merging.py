"""`MergeUsers` on real servers. tests/store/test_merging.py has the stores' rules."""

import pytest

from ckv_store.events import RESERVED_PREFIX
from collectivekv import MergeResult
from service_harness import ADMIN, Server, ckv, events_of, eventually, model_scores, refused, scored

START = 1_600_000_000


def scores_of(bundle, items, reply):
    scores = model_scores(bundle.model, items)
    return pytest.approx({i: scores[bundle.item_index[i]].item() for i in reply.item_ids}, abs=1e-4)


@pytest.mark.parametrize("guest_began", [100, -20], ids=["later", "interleaved"])
def test_every_server_answers_from_the_joined_history(
    bundle, bundle_path, store_path, server, client, user, guest_began
):
    guest, theirs, own = f"guest-{user}", [*range(50, 80)], [*range(40)]
    times = [(n, item) for n, item in enumerate(own)] + [(guest_began + n, i) for n, i in enumerate(theirs)]
    joined = [item for _, item in sorted(times, key=lambda pair: pair[0])]
    client.ingest(events_of(own, user, START) + events_of(theirs, guest, START + guest_began))
    with Server(bundle_path, store_path) as other:
        for each in (client, other.client()):
            each.recommend(user), each.recommend(guest)
        rebuilds = server.metric("ckv_cache_rebuilds_total")
        assert client.merge_users(guest, user) == MergeResult(30, 0, 0)
        eventually(lambda: other.metric("ckv_cache_users") == 1)
        for each in (client, other.client()):
            reply = each.recommend(user, 200)
            assert len(reply.items) == 200 - 70 and scored(reply) == scores_of(bundle, joined, reply)
            assert each.recommend(guest).source == "popular"
        assert server.metric("ckv_cache_rebuilds_total") - rebuilds == (guest_began < 0)
    assert ckv("user", "merge", guest, user, "--target", server.target)["merged"] == 0


def test_bad_requests_are_refused(client, user):
    for guest, account, match in (
        ("", user, "from_user_id is empty"),
        (user, "é" * 200, "to_user_id has 400 bytes"),
        (user, user, "the same"),
        (f"{RESERVED_PREFIX}1", user, "load-test"),
    ):
        refused("INVALID_ARGUMENT", client.merge_users, guest, account, match=match)


def test_it_needs_the_token_that_a_deletion_does(bundle_path, tmp_path):
    with Server(bundle_path, tmp_path, "--admin-token", ADMIN, "--app-token", "app") as server:
        app, load_test = server.client(token="app"), f"{RESERVED_PREFIX}1"
        app.ingest(events_of([1], "guest") + events_of([1], load_test))
        refused("UNAUTHENTICATED", server.client().merge_users, "guest", "ann")
        for users in (("guest", "ann"), ("guest", load_test), (load_test, "ann")):
            refused("PERMISSION_DENIED", app.merge_users, *users)
        assert app.merge_users(load_test, f"{RESERVED_PREFIX}2").merged == 1
        assert server.client(token=ADMIN).merge_users("guest", "ann").merged == 1
