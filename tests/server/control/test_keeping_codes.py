"""What a refresh, a retrain and a prefetch do to users' codes, in real servers."""

import asyncio
import itertools
from contextlib import ExitStack, closing

import pytest
import torch

from ckv_store.base import open_store
from ckv_store.events import Event as Stored
from collectivekv import AsyncClient, Recommendations, RecommendRequest
from service_harness import (
    ADMIN,
    ITEMS,
    Server,
    ckv,
    events_of,
    eventually,
    grows,
    in_threads,
    refreshed,
    refused,
    scored,
    small_bundle,
)
from valkey_harness import Valkey

USERS = [f"user-{n}" for n in range(6)]


def history(user):
    return [(n * 3 + 11 * int(user[5:])) % ITEMS for n in range(60)]


def fill(location, users):
    with closing(open_store(location)) as store:
        store.append([Stored(user, f"item-{item}") for user in users for item in history(user)])


@torch.no_grad()
def is_from(reply, bundle, items):
    scores = bundle.model.output_head.scores(bundle.model(torch.tensor([items]))[:, -1])[0]
    expected = {item_id: scores[int(item_id[5:])].item() for item_id in reply.item_ids}
    return reply.model_version == bundle.version and scored(reply) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("kind", "workers"), [("sqlite", 2), ("valkey", 1)])
def test_a_swap_to_a_refresh_and_back_keeps_every_resident_and_saved_code(bundle, tmp_path, kind, workers):
    bundle.save(tmp_path / "first")
    (newer := refreshed(bundle)).save(tmp_path / "newer")
    with ExitStack() as stack:
        store = stack.enter_context(Valkey()).url if kind == "valkey" else tmp_path / "store"
        fill(store, [*USERS, "user-9"])
        with Server(tmp_path / "first", store) as earlier:
            earlier.client().recommend("user-9")
        server = stack.enter_context(
            Server(tmp_path / "first", store, "--admin-token", ADMIN, "--workers", workers)
        )
        clients, replies = [server.client(token=ADMIN) for _ in range(2)], []
        histories = {user: history(user) for user in USERS}

        def ask(thread, number):
            user = USERS[thread + 2 * (number % 3)]
            histories[user].append(number % ITEMS)
            reply = clients[thread].recommend(user, events=events_of(histories[user][-1:]))
            replies.append((reply, histories[user][-60:]))

        with in_threads(2, ask):
            eventually(lambda: server.metric("ckv_cache_users") == len(USERS))
            for swap, wanted in (
                (lambda c: c.load_model("newer"), newer),
                (lambda c: c.rollback_model(), bundle),
            ):
                assert swap(clients[0]).encoder_version == bundle.encoder_version
                eventually(lambda w=wanted: server.metric("ckv_model_info", version=w.version) == workers)
                grows(replies, 12)
                assert is_from(clients[1].recommend("user-9"), wanted, history("user-9"))
        counts = [server.metric(f"ckv_cache_{name}") for name in ("rebuilds_total", "loads_total", "users")]
        assert counts == [len(USERS), 1, len(USERS) + 1]
        assert server.metric("ckv_warmed_users_total") == 0
    bundles = {each.version: each for each in (bundle, newer)}
    right = [is_from(reply, bundles[reply.model_version], items) for reply, items in replies[::5]]
    assert sum(right) >= 0.9 * len(right)  # A near-tie may flip a code, which then stays in the window.
    assert {reply.model_version for reply, _ in replies} == bundles.keys()


def test_after_a_retrain_the_users_who_were_resident_are_rebuilt_unasked(bundle, tmp_path):
    bundle.save(tmp_path / "first")
    (newer := small_bundle(1)).save(tmp_path / "newer")
    fill(tmp_path / "store", [*USERS, "user-9"])
    flags = "--admin-token", ADMIN, "--swap-warm-seconds", 0
    with Server(tmp_path / "first", tmp_path / "store", *flags) as server:
        client = server.client(token=ADMIN)
        client.batch_recommend(map(RecommendRequest, USERS))
        status = ckv("model", "load", "newer", "--target", server.target, "--token", ADMIN)
        assert status["encoder_version"] == newer.encoder_version != bundle.encoder_version
        eventually(lambda: server.metric("ckv_warmed_users_total", reason="recent") == len(USERS))
        assert all(is_from(client.recommend(user), newer, history(user)) for user in USERS)
        assert server.metric("ckv_cache_hits_total") == server.metric("ckv_cache_users") == len(USERS)


def test_a_new_deployments_first_server_rebuilds_those_who_had_saved_codes(bundle_path, tmp_path):
    (newer := small_bundle(1)).save(tmp_path / "newer")
    fill(store := tmp_path / "store", [*USERS, "user-9"])
    with Server(bundle_path, store) as server:
        server.client().batch_recommend(map(RecommendRequest, USERS))
    with Server(tmp_path / "newer", store) as first, Server(tmp_path / "newer", store) as second:
        eventually(lambda: first.metric("ckv_saved_codes_total") >= len(USERS))
        assert all(is_from(second.client().recommend(user), newer, history(user)) for user in USERS)
        assert [server.metric("ckv_cache_rebuilds_total") for server in (first, second)] == [len(USERS), 0]
        assert second.metric("ckv_cache_loads_total") == len(USERS)


def test_a_prefetch_makes_the_next_request_a_hit(bundle, bundle_path, tmp_path):
    async def prefetch(users):
        async with AsyncClient(server.target) as client:
            await client.prefetch(users)

    fill(tmp_path, USERS)
    for rebuilds in (len(USERS), 0):  # The second server finds saved codes.
        with Server(bundle_path, tmp_path) as server:
            client = server.client()
            client.prefetch([*USERS[:2], "nobody"])
            asyncio.run(prefetch(USERS))
            eventually(lambda s=server: s.metric("ckv_cache_users") == len(USERS))
            assert all(is_from(client.recommend(user), bundle, history(user)) for user in USERS)
            counts = [server.metric(f"ckv_cache_{name}_total") for name in ("hits", "misses", "rebuilds")]
            assert counts == [len(USERS), 0, rebuilds]
            refused("INVALID_ARGUMENT", client.prefetch, [""], match="user_ids is empty")
            refused("INVALID_ARGUMENT", client.prefetch, ["u"] * 257, match="the limit is 256")


def test_a_crowd_of_cold_users_gets_partial_replies_and_is_then_warmed(bundle, bundle_path, tmp_path):
    flags = "--max-queue", 64, "--saved-codes-bytes", 0, "--partial-events", 20
    with Server(bundle_path, tmp_path, *flags) as server:
        client, numbers = server.client(), itertools.count()

        def crowd():
            fill(tmp_path, users := [f"user-{next(numbers)}" for _ in range(30)])
            replies = zip(users, client.batch_recommend(map(RecommendRequest, users)), strict=True)
            return {
                user: reply for user, reply in replies if isinstance(reply, Recommendations) and reply.partial
            }

        partial = eventually(crowd)
        assert all(is_from(reply, bundle, history(user)[-20:]) for user, reply in partial.items())
        assert server.metric("ckv_partial_replies_total") == len(partial)
        eventually(lambda: server.metric("ckv_warmed_users_total", reason="partial") == len(partial))
        assert not any(client.recommend(user).partial for user in partial)
